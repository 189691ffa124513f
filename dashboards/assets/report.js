// Everything from the data reaches the page as text, never as markup.
(() => {
  "use strict";
  const report = JSON.parse(document.getElementById("data").textContent);
  const FILTERS = { suite: "Suite", dataset: "Dataset", model: "Model", eval_set: "Shift" };
  const SHIFTS = new Map([
    ["test", "clean test rows"],
    ["noise_mean", "mean over the noises"],
    ["out_of_scope", "out-of-scope rows"],
    ["traffic", "traffic, with out-of-scope rows"],
  ]);
  const AXIS_WIDTH = 70;
  const chosen = {};
  let views = [];

  function element(tag, properties = {}, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function select(title, name, values, value, describe, onchange) {
    const options = values.map((each) => element("option", { value: each, selected: each === value }, describe(each)));
    return element("label", {}, title, element("select", { name, onchange }, ...options));
  }

  const shiftName = (name) => SHIFTS.get(name) ?? name;

  function drawFilters() {
    let choices = report.choices;
    const labels = Object.entries(FILTERS).map(([key, title]) => {
      const values = [...new Set(choices.map((choice) => choice[key]))];
      if (!values.includes(chosen[key])) chosen[key] = values[0];
      choices = choices.filter((choice) => choice[key] === chosen[key]);
      return select(title, key, values, chosen[key], key === "eval_set" ? shiftName : String, (event) => {
        chosen[key] = event.target.value;
        draw();
        document.querySelector(`#filters [name=${key}]`).focus({ preventScroll: true });
      });
    });
    document.getElementById("filters").replaceChildren(...labels);
  }

  const groupOf = (block) => block.groups.find(({ key }) => block.by.every((name, i) => key[i] === chosen[name]));

  const rowsOf = ({ fields, values }) => values.map((row) => Object.fromEntries(fields.map((name, i) => [name, row[i]])));

  function table(columns, rows, marksLeaders) {
    const shown = columns.filter((column) => rows.some((row) => row[column]));
    const cell = (text, title) => {
      const leading = marksLeaders && / (best|tie)$/.test(text) ? " leading" : "";
      const isProse = !marksLeaders && text.length > 20 && /\p{L} /u.test(text);
      return element("td", { className: (isProse || text.length > 32 ? "long" : "short") + leading, title }, text);
    };
    return element("table", {},
      element("thead", {}, element("tr", {}, ...shown.map((column) => element("th", {}, column)))),
      element("tbody", {}, ...rows.map((row) => element("tr", {}, ...shown.map((column) => cell(row[column] ?? "", column))))));
  }

  function twoRuns(block, rows, content) {
    const runs = [...new Set(rows.map((row) => row.run_id))];
    const pair = [runs.at(-2), runs.at(-1)];
    const holder = element("div");
    const percent = (value) => (value == null ? "–" : (value * 100).toFixed(1));
    const fill = () => {
      const lines = [...new Set(rows.map((row) => row.series))].map((series) => {
        const [a, b] = pair.map((run) => rows.find((row) => row.run_id === run && row.series === series) ?? {});
        const both = block.columns.filter((column) => a[column] != null || b[column] != null);
        return { Method: series, ...Object.fromEntries(both.map((c) => [c, `${percent(a[c])} → ${percent(b[c])}`])) };
      });
      holder.replaceChildren(table(["Method", ...block.columns], lines, false));
    };
    const pickers = ["From", "To"].map((title, i) =>
      select(title, title.toLowerCase(), runs, pair[i], String, (event) => { pair[i] = event.target.value; fill(); }));
    content.append(...pickers, holder);
    fill();
  }

  function chart(group, content) {
    const spec = structuredClone(group.spec);
    const room = content.clientWidth;
    const panel = spec.spec ?? spec;
    panel.width = Math.min(panel.width, room - AXIS_WIDTH);
    if (spec.facet) spec.columns = Math.max(1, Math.floor(room / (panel.width + AXIS_WIDTH)));
    if (room < 420) spec.config.legend.layout = { bottom: { direction: "vertical" } };
    return vegaEmbed(content, { ...spec, data: { values: rowsOf(group) } }, { actions: false, renderer: "svg" });
  }

  function article(block, group, charts) {
    const rows = rowsOf(group);
    const content = element("div", { className: "content" });
    if (block.kind === "words") content.append(...rows.map((row) => element("p", {}, row.text)));
    if (block.kind === "table") content.append(table(block.columns, rows, ["overview", "leaderboard"].includes(block.name)));
    if (block.kind === "two_runs") twoRuns(block, rows, content);
    if (block.kind === "chart") charts.push(() => chart(group, content));
    const explanation = element("p", { className: "explanation" }, block.explanation);
    return element("article", { id: block.name, className: block.kind === "chart" && !group.spec.facet ? "half" : "" },
      block.title && element("h3", {}, block.title),
      block.by.includes("eval_set") ? element("p", { className: "scope" }, `For the chosen shift: ${shiftName(chosen.eval_set)}`) : "",
      ...(block.kind === "words" ? [content, explanation] : [explanation, content]),
      element("details", {}, element("summary", {}, "SQL"), element("pre", {}, block.sql)));
  }

  async function draw() {
    const scrolled = scrollY;
    const main = document.querySelector("main");
    const charts = [];
    main.ariaBusy = "true";
    main.style.minHeight = `${main.offsetHeight}px`;
    views.forEach((view) => view.finalize());
    drawFilters();
    const sections = report.sections.flatMap((section, i) => {
      const filled = section.blocks.map((block) => [block, groupOf(block)]).filter(([, group]) => group);
      const blocks = element("div", { className: "blocks" }, ...filled.map(([block, group]) => article(block, group, charts)));
      return filled.length ? [element("section", { id: `section-${i}` }, element("h2", {}, section.title), blocks)] : [];
    });
    main.replaceChildren(...sections);
    const links = sections.map((section) => element("a", { href: `#${section.id}` }, section.firstChild.textContent));
    document.querySelector("nav").replaceChildren(...links);
    views = await Promise.all(charts.map((render) => render()));
    main.style.minHeight = "";
    main.ariaBusy = "false";
    scrollTo(0, scrolled);
  }

  draw();
})();
