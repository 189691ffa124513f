// One block, under the values of the filters.

const rowsOf = ({ fields, values }) => values.map((row) => Object.fromEntries(fields.map((name, i) => [name, row[i]])));

// On one line, so that no name can end the shell's quotation below.
const sqlText = (text) => `'${text.replaceAll("'", "''").replace(/\p{Cc}/gu, (c) => `' || chr(${c.codePointAt(0)}) || '`)}'`;
const shellText = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// Under a chosen slice, no figure or certificate of the whole may pass for the slice's.
function sliceOf({ by, name }, { slice }) {
  if (!by.includes("suite") || !slice || slice === "all rows" || ["everyone", "slices"].includes(name)) return "";
  return by.includes("slice") ? `For the slice ${slice}.` : "For all rows, and not for the chosen slice.";
}

function commandFor(block, chosen, store) {
  const conditions = block.by.map((name) => `${name} = ${sqlText(chosen[name])}`).join(" AND ");
  return `calibrant sql - --store ${shellText(store)} <<'SQL'\nFROM (\n${block.sql}\n) WHERE ${conditions}\nSQL\n`;
}

function drawTwoRuns(holder, columns, rows, state) {
  const names = new Map(rows.map((row) => [row.run_id, `${row.run} (${row.run_id.split("-").at(-1)})`]));
  const runs = [...names.keys()];
  const shown = Math.max(1, runs.indexOf(rows.find((row) => row.is_shown)?.run_id));
  state.pair ??= [runs[shown - 1], runs[shown]];
  const figures = element("div");
  const fill = () => {
    const lines = [...new Set(rows.map((row) => row.series))].map((series) => {
      const [a, b] = state.pair.map((run) => rows.find((row) => row.run_id === run && row.series === series) ?? {});
      const both = columns.filter((column) => a[column] != null || b[column] != null);
      return { Method: series, ...Object.fromEntries(both.map((c) => [c, `${percent(a[c])} → ${percent(b[c])}`])) };
    });
    figures.replaceChildren(table(["Method", ...columns], lines));
    fitTables(figures);
  };
  const pickers = ["From", "To"].map((title, i) =>
    select(title, title.toLowerCase(), runs, state.pair[i], (run) => names.get(run), (event) => { state.pair[i] = event.target.value; fill(); }));
  holder.replaceChildren(...pickers, figures);
  fill();
}

// Which shift and seeds a block shows. `seeds` has a row for each model with several.
function scopeOf(block, chosen, seeds, describe) {
  const several = seeds.find((row) => block.by.every((key) => !(key in row) || row[key] === chosen[key]));
  const ofSeeds = several && { lowest: `For ${several.lowest} alone, of ${several.count} seeds.`, mean: `The mean over ${several.count} seeds.` };
  return [block.by.includes("eval_set") && `For the chosen shift: ${describe(chosen.eval_set)}.`, ofSeeds?.[block.seeds]].filter(Boolean).join(" ");
}

class Article {
  #block; #store; #scope; #content; #command; #view; #drawnAs;

  constructor(block, store) {
    this.#block = block;
    this.#store = store;
    this.#scope = element("p", { className: "scope" });
    this.#content = element("div", { className: "content" });
    this.#command = element("div");
    const explanation = block.explanation && element("p", { className: "explanation" }, block.explanation);
    const isNarrow = block.kind === "chart" && !block.groups[0].spec.facet;
    this.node = element("article", { id: block.name, className: isNarrow ? "half" : block.kind },
      block.title && element("h3", {}, block.title),
      this.#scope,
      element("p", { className: "scope slice" }),
      ...(block.kind === "words" ? [this.#content, explanation] : [explanation, this.#content]),
      element("details", {}, element("summary", {}, "SQL"), this.#command));
  }

  // A block that nothing in the suite fills is left out. So is one with no rows here, and no reason to give for that.
  isWanted(chosen) {
    const { by, groups, why_empty: whyEmpty } = this.#block;
    const keys = whyEmpty ? by.filter((name) => name === "suite") : by;
    return groups.some(({ key }) => keys.every((name) => key[by.indexOf(name)] === chosen[name]));
  }

  // Does nothing unless its rows, its point or its width have changed.
  async draw(chosen, seeds, describe, keep) {
    const block = this.#block;
    this.node.querySelector(".slice").textContent = sliceOf(block, chosen);
    const key = block.by.map((name) => chosen[name]);
    const drawnAs = JSON.stringify([key, block.kind === "explorer" && POINT.map((name) => chosen[name]), this.node.clientWidth]);
    if (drawnAs === this.#drawnAs) return;
    this.#drawnAs = drawnAs;
    this.#view?.finalize();
    this.#scope.textContent = scopeOf(block, chosen, seeds, describe);
    this.#command.replaceChildren(copyable(commandFor(block, chosen, this.#store), "the command"));
    const group = block.groups.find((each) => key.every((value, i) => each.key[i] === value));
    this.#view = await this.#fill(group, chosen, (point) => { keep(point); this.#drawnAs = undefined; });
    fitTables(this.#content);
  }

  #fill(group, chosen, keep) {
    const [block, holder] = [this.#block, this.#content];
    if (!group) return holder.replaceChildren(element("p", { className: "empty" }, block.why_empty || "There is nothing to show."));
    const rows = rowsOf(group);
    group.state ??= {};
    switch (block.kind) {
      case "words":
        return holder.replaceChildren(...rows.map(({ text, style }) =>
          (style === "command" ? copyable(text, "it") : element("p", { className: style }, text))));
      case "table":
        return holder.replaceChildren(table(block.columns, rows, ["overview", "leaderboard", "classifiers"].includes(block.name)),
          ...[...new Set(rows.flatMap((row) => row.notes ?? []))].map((note) => element("p", {}, note)));
      case "two_runs":
        return drawTwoRuns(holder, block.columns, rows, group.state);
      case "explorer":
        return drawExplorer(holder, group.spec, rows, chosen, keep);
      default:
        return drawChart(holder, group.spec, rows);
    }
  }
}
