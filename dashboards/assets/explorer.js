// The threshold explorer. The store has counted each threshold's decisions; this only weights them to a share out of scope.

const MOST_OUT_OF_SCOPE = 90;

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
  const refresh = () => {
    input.value = values.indexOf(state[name]);
    input.ariaValueText = shown.textContent = describe(state[name]);
  };
  return { label: element("label", {}, element("span", {}, `${title} `, shown), input), refresh };
}

// `state` outlives a redraw, so that turning the phone keeps the sliders where they were.
async function drawExplorer(holder, spec, rows, state) {
  const byThreshold = Map.groupBy(rows, (row) => row.accept_at);
  const certified = rows.filter((row) => row.decision === "accept" && row.certified_error != null).reverse();
  const statedRate = rows[0].oos_rate;
  const wholePercents = Array.from({ length: MOST_OUT_OF_SCOPE + 1 }, (_, i) => i / 100);
  const canVary = rows.some((row) => row.n_out_of_scope);
  const rates = [...new Set([statedRate, ...(canVary ? wholePercents : [])])].sort((a, b) => a - b);
  state.accept_at ??= certified[0]?.accept_at ?? 0.9;
  state.oos_rate ??= statedRate;

  const promiseAt = (threshold) => (state.oos_rate === statedRate ? byThreshold.get(threshold)[0].certified_error : null);
  const curve = () => [...byThreshold].flatMap(([threshold, counts]) => {
    const { share, right } = outcomesAt(counts, state.oos_rate).accept;
    const bound = promiseAt(threshold);
    return share ? [{
      accept_at: threshold, accepted: share, error: 1 - right, is_current: threshold === state.accept_at,
      promise: bound && `≤ ${+percent(bound)}%`, standing: bound ? "Certified" : "Not certified",
    }] : [];
  });

  const sliders = [
    slider("Accept from a confidence of", "accept_at", [...byThreshold.keys()], state, (value) => `${+value.toFixed(6)}`, update),
    slider("Share out of scope", "oos_rate", rates, state, (value) => `${percent(value)}%`, update),
  ];
  const shortcuts = certified.map((row) => element("button", {
    type: "button",
    onclick: () => { Object.assign(state, { accept_at: row.accept_at, oos_rate: statedRate }); update(); },
  }, `◆ Certified at ${+percent(row.certified_error)}%`));
  const standing = element("p", { role: "status" });
  const [outcomes, picture] = [element("div"), element("div")];
  const controls = element("div", {}, ...sliders.map(({ label }) => label), ...shortcuts, standing, outcomes);
  holder.replaceChildren(element("div", { className: "explorer" }, controls, picture));
  const view = await drawChart(picture, spec, curve());
  await update();
  return view;

  function update() {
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
