// Charts, whose values the mouse, a finger and the keyboard read alike.

const AXIS_WIDTH = 70;
const LABELS_WIDTH = 110;
const ERRORS_ONLY = 1;

async function drawChart(holder, given, values) {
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
  addReadout(frame);
  return view;
}

function addReadout(frame) {
  const ring = element("div", { className: "ring", hidden: true });
  const readout = element("div", { className: "readout", role: "status", hidden: true });
  frame.append(ring, readout);
  let place = -1;

  function points() {
    const origin = frame.getBoundingClientRect();
    return [...frame.querySelectorAll("svg .role-mark > *")].filter((mark) => mark.__data__?.tooltip).map((mark) => {
      const box = mark.getBoundingClientRect();
      // A bar is read at its top.
      const y = mark.__data__.mark.marktype === "rect" ? box.top : box.top + box.height / 2;
      return { x: box.left + box.width / 2 - origin.left, y: y - origin.top, values: mark.__data__.tooltip };
    });
  }

  function show({ x, y, values }) {
    const unnamed = ["series", "standing", "period", "status"];
    const lines = Object.entries(values).map(([name, value]) => (unnamed.includes(name) ? value : `${name}: ${value}`));
    readout.textContent = lines.join("\n");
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
    place = gaps.indexOf(Math.min(...gaps));
    if (place >= 0) show(all[place]);
  };
  // A finger leaves as soon as it has tapped.
  frame.onpointerleave = (event) => { if (event.pointerType === "mouse") hide(); };
  frame.onblur = hide;
  frame.onkeydown = (event) => {
    const all = points();
    const step = { ArrowRight: 1, ArrowLeft: -1, PageDown: 10, PageUp: -10 }[event.key];
    if (event.key === "Escape") hide();
    if (!step || !all.length) return;
    event.preventDefault();
    place = Math.max(0, Math.min(all.length - 1, place + step));
    show(all[place]);
  };
}
