// Charts, whose values the mouse, a finger and the keyboard read alike.

const AXIS_WIDTH = 70;
const LABELS_WIDTH = 110;
const ERRORS_ONLY = 1;
const DIAMOND_RADIUS = 9;
const MOST_NAMED = 4;

// `onpick` is given the row of a point that is clicked, or that Enter is pressed on.
async function drawChart(holder, given, values, onpick) {
  const spec = structuredClone(given);
  const room = holder.clientWidth;
  const panel = spec.spec ?? spec;
  const margin = panel.height.step ? LABELS_WIDTH : AXIS_WIDTH;
  panel.width = Math.max(Math.min(panel.width, room - margin), AXIS_WIDTH);
  if (spec.facet) spec.columns = Math.max(1, Math.floor(room / (panel.width + margin)));
  if (room < 420) spec.config.legend.layout = { bottom: { direction: "vertical" } };
  const picture = element("div");
  const frame = element("div", { className: "plot", tabIndex: 0, role: "group" }, picture);
  frame.ariaLabel = `Chart: ${holder.closest("article").id}. The arrow keys read its points.`;
  holder.replaceChildren(frame);
  // Vega warns of a layer without rows, such as that of the certified points when there are none.
  const options = { actions: false, renderer: "svg", tooltip: () => {}, logLevel: ERRORS_ONLY };
  const { view } = await vegaEmbed(picture, { ...spec, data: { name: "rows", values } }, options);
  addReadout(frame, onpick);
  for (const names of hiddenSeries(marksOf(frame))) {
    holder.append(element("p", { className: "explanation" }, `${listed(names)} have the same figures here, and are drawn on one another.`));
  }
  return view;
}

const listed = (names) => new Intl.ListFormat("en-GB").format(names);
const spotOf = ({ x, y }) => `${Math.round(x)},${Math.round(y)}`;

function marksOf(frame) {
  const origin = frame.getBoundingClientRect();
  return [...frame.querySelectorAll("svg .role-mark > *")].filter((mark) => mark.__data__?.tooltip).map((mark) => {
    const box = mark.getBoundingClientRect();
    // A bar is read at its top.
    const y = mark.__data__.mark.marktype === "rect" ? box.top : box.top + box.height / 2;
    return { x: box.left + box.width / 2 - origin.left, y: y - origin.top, values: mark.__data__.tooltip, row: mark.__data__.datum, item: mark.__data__ };
  });
}

// The groups of series that have all of their points in common.
function hiddenSeries(marks) {
  const bySeries = Map.groupBy(marks.filter(({ values }) => values.series), ({ values }) => values.series);
  const course = (name) => bySeries.get(name).map(({ item }) => `${item.mark.group.x},${item.mark.group.y},${spotOf(item)}`).sort().join(" ");
  return [...Map.groupBy(bySeries.keys(), course).values()].filter((names) => names.length > 1);
}

// Marks at one spot are read together, and series with equal figures share their lines.
function inWords(marks) {
  const unnamed = ["standing", "period", "status"];
  const figures = ({ values }) => Object.entries(values).filter(([name]) => name !== "series")
    .map(([name, value]) => (unnamed.includes(name) ? value : `${name}: ${value}`)).join("\n");
  const parts = [...Map.groupBy(marks, figures)].map(([text, alike]) =>
    `${listed(new Set(alike.flatMap(({ values }) => values.series ?? [])))}\n${text}`.trim());
  const rest = parts.length - MOST_NAMED;
  return [...parts.slice(0, MOST_NAMED), ...(rest > 0 ? [`and ${rest} more here`] : [])].join("\n\n");
}

function addReadout(frame, onpick) {
  const ring = element("div", { className: "ring", hidden: true });
  const readout = element("div", { className: "readout", role: "status", hidden: true });
  frame.append(ring, readout);
  let place = -1;

  // A mark's box depends on its shape, so the spot is where the chart put its centre. A certified point stands alone.
  function points() {
    const spot = ({ item, row }) => [item.mark.group.x, item.mark.group.y, spotOf(item), row.promise && row.accept_at].join();
    return [...Map.groupBy(marksOf(frame), spot).values()].map((marks) => ({ ...marks[0], text: inWords(marks) }));
  }

  function show({ x, y, text }) {
    readout.textContent = text;
    ring.hidden = readout.hidden = false;
    Object.assign(ring.style, { left: `${x}px`, top: `${y}px` });
    const left = Math.max(0, Math.min(x + 12, frame.clientWidth - readout.offsetWidth));
    const above = y - readout.offsetHeight - 12;
    Object.assign(readout.style, { left: `${left}px`, top: `${above < 0 ? y + 12 : above}px` });
  }

  const hide = () => { ring.hidden = readout.hidden = true; };

  frame.onpointermove = frame.onpointerdown = (event) => {
    const origin = frame.getBoundingClientRect();
    const all = points();
    const gaps = all.map(({ x, y }) => Math.hypot(x + origin.left - event.clientX, y + origin.top - event.clientY));
    const onDiamond = gaps.map((gap, i) => (all[i].row.promise && gap <= DIAMOND_RADIUS ? gap : Infinity));
    const rivals = onDiamond.some(Number.isFinite) ? onDiamond : gaps;
    place = rivals.indexOf(Math.min(...rivals));
    if (place >= 0) show(all[place]);
  };
  frame.classList.toggle("pickable", Boolean(onpick));
  frame.onclick = () => { if (place >= 0) onpick?.(points()[place].row); };
  // A finger leaves as soon as it has tapped.
  frame.onpointerleave = (event) => { if (event.pointerType === "mouse") hide(); };
  frame.onblur = hide;
  frame.onkeydown = (event) => {
    const all = points();
    const step = { ArrowRight: 1, ArrowLeft: -1, PageDown: 10, PageUp: -10 }[event.key];
    if (event.key === "Escape") hide();
    if (event.key === "Enter") frame.onclick();
    if (!step || !all.length) return;
    event.preventDefault();
    place = Math.max(0, Math.min(all.length - 1, place + step));
    show(all[place]);
  };
}
