// The threshold explorer. The store has counted each threshold's decisions; this only weights them to a share out of scope.

const MOST_OUT_OF_SCOPE = 90;
// What `export --accept-at` takes, up to but not including 1.
const LOWEST_THRESHOLD = 1e-9;
// The keys of the address that hold the point.
const POINT = ["accept_at", "oos_rate"];
const thresholdInWords = (value) => (value > 1 ? "no answer" : `${+value.toFixed(value > 0.9999 ? 12 : 6)}`);

function outcomesAt(counts, oosRate) {
  const total = (...names) => counts.reduce((sum, row) => names.reduce((part, name) => part + row[name], sum), 0);
  const inside = (1 - oosRate) / total("n_right", "n_wrong");
  const outside = oosRate / (total("n_out_of_scope") || 1);
  return Object.fromEntries(counts.map((row) => {
    const [right, wrong, outOfScope] = [row.n_right * inside, row.n_wrong * inside, row.n_out_of_scope * outside];
    const share = right + wrong + outOfScope;
    return [row.decision, { share, right: right / share, wrong: wrong / share, outOfScope: outOfScope / share }];
  }));
}

function slider(title, name, values, state, describe, onchange) {
  const input = element("input", { type: "range", name, min: 0, max: values.length - 1, disabled: values.length < 2 });
  const shown = element("b");
  input.oninput = () => { state[name] = values[input.value]; onchange(); };
  // Only once the drag ends, since browsers ration changes of the address.
  input.onchange = state.keep;
  const refresh = () => {
    input.value = values.indexOf(state[name]);
    input.ariaValueText = shown.textContent = describe(state[name]);
  };
  return { label: element("label", {}, element("span", {}, `${title} `, shown), input), refresh };
}

// Labels only the diamonds that are far enough from the last label, the strictest first.
function withLabels(points) {
  const highest = Math.max(...points.map(({ error }) => error)) || 1;
  const labelled = [];
  for (const point of points.filter(({ promise }) => promise).reverse()) {
    const isNear = (other) => Math.abs(other.accepted - point.accepted) < 0.16 && Math.abs(other.error - point.error) < 0.08 * highest;
    if (!labelled.some(isNear)) labelled.push(Object.assign(point, { label: point.promise }));
  }
  return points;
}

// `address` has the point's keys, if the reader has picked one, and `keep` writes them there.
async function drawExplorer(holder, spec, rows, address, keep) {
  const byThreshold = Map.groupBy(rows, (row) => row.accept_at);
  const certified = rows.filter((row) => row.command).sort((a, b) => a.certified_error - b.certified_error);
  const { own_command: ownCommand, reason_to_wait: reasonToWait, has_intent_bounds: hasIntentBounds } = rows[0];
  const statedRate = rows[0].oos_rate;
  const wholePercents = Array.from({ length: MOST_OUT_OF_SCOPE + 1 }, (_, i) => i / 100);
  const canVary = rows.some((row) => row.n_out_of_scope);
  const rates = [...new Set([statedRate, ...(canVary ? wholePercents : [])])].sort((a, b) => a - b);
  const state = { accept_at: certified[0]?.accept_at ?? 0.9, oos_rate: statedRate };
  const offered = { accept_at: [...byThreshold.keys()], oos_rate: rates };
  const unknown = POINT.filter((key) => address[key] && !offered[key].includes(+address[key]));
  if (!unknown.length) for (const key of POINT) if (address[key]) state[key] = +address[key];
  const stale = element("p", { className: "empty", hidden: !unknown.length },
    `This model has no point at the address's ${unknown.map((key) => `${key}=${address[key]}`).join(" and ")}, so the explorer starts afresh.`);
  state.keep = () => { stale.hidden = true; keep(Object.fromEntries(POINT.map((key) => [key, String(state[key])]))); };
  const pick = (point) => { Object.assign(state, point); state.keep(); update(); };

  const promiseAt = (threshold) => (state.oos_rate === statedRate ? byThreshold.get(threshold)[0].certified_error : null);
  const curve = () => {
    const points = [...byThreshold].flatMap(([threshold, counts]) => {
      const { share, right } = outcomesAt(counts, state.oos_rate).accept;
      const bound = promiseAt(threshold);
      return share ? [{
        accept_at: threshold, threshold: thresholdInWords(threshold), accepted: share, error: 1 - right,
        is_current: threshold === state.accept_at, promise: bound && `≤ ${+percent(bound)}%`,
        standing: bound ? `Certified: at most ${+percent(bound)}% errors` : "Not certified",
      }] : [];
    });
    // Thresholds that accept the same rows are one point, which is the strictest certified one, or else the highest.
    for (const alike of Map.groupBy(points, ({ accepted }) => accepted).values()) {
      (alike.findLast(({ promise }) => promise) ?? alike.at(-1)).is_readable = true;
    }
    return withLabels(points);
  };

  const sliders = [
    slider("Accept from a confidence of", "accept_at", offered.accept_at, state, thresholdInWords, update),
    slider("Share out of scope", "oos_rate", rates, state, (value) => `${percent(value)}%`, update),
  ];
  const shortcuts = certified.map((row) => element("button", {
    type: "button",
    onclick: () => pick({ accept_at: row.accept_at, oos_rate: statedRate }),
  }, `◆ Certified at ${+percent(row.certified_error)}%`));
  const standing = element("p", { role: "status" });
  const [outcomes, picture, shipping] = [element("div"), element("div"), element("div", { className: "shipping" })];
  const controls = element("div", {}, ...sliders.map(({ label }) => label), ...shortcuts, standing, outcomes);
  holder.replaceChildren(stale, element("div", { className: "explorer" }, controls, picture), shipping);
  const view = await drawChart(picture, spec, curve(), (row) => pick({ accept_at: row.accept_at }));
  await update();
  return view;

  function howToShip() {
    const say = (...sentences) => element("p", {}, sentences.filter(Boolean).join(" "));
    if (reasonToWait) return [say(reasonToWait)];
    if (promiseAt(state.accept_at)) {
      const { command } = certified.find((row) => row.accept_at === state.accept_at);
      return [say("This command exports the point shown, with its certificate:"), copyable(command, "it")];
    }
    if (state.accept_at >= 1) return [say("A threshold of your own must be below 1 to be exported.")];
    const threshold = Math.max(state.accept_at, LOWEST_THRESHOLD);
    return [
      say(state.oos_rate !== statedRate && "The share out of scope changes only these figures, and not the export.",
        hasIntentBounds && "The figures keep the thresholds of the intents with bounds of their own, which this export drops.",
        "This command exports the threshold shown, with no promise:"),
      copyable(`${ownCommand}-at-${threshold} --accept-at=${threshold}`, "it"),
    ];
  }

  function update() {
    shipping.replaceChildren(...howToShip());
    sliders.forEach(({ refresh }) => refresh());
    const bound = promiseAt(state.accept_at);
    standing.className = bound ? "certified" : "uncertified";
    standing.textContent = bound
      ? `◆ Certified: at most ${percent(bound)}% errors among the accepted.`
      : "Not certified: these figures are measured, and nothing is promised.";
    const found = outcomesAt(byThreshold.get(state.accept_at), state.oos_rate);
    const lines = Object.entries(found).map(([decision, each]) => ({
      Decision: decision, "Share %": percent(each.share), "Right %": percent(each.right),
      "Wrong intent %": percent(each.wrong), "Out of scope %": percent(each.outOfScope),
    }));
    const errors = `Errors among the accepted: ${percent(1 - found.accept.right)}%.`;
    outcomes.replaceChildren(table(Object.keys(lines[0]), lines), element("p", {}, found.accept.share ? errors : "Nothing is accepted."));
    return view.data("rows", curve()).resize().runAsync();
  }
}
