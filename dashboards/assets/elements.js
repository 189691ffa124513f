// Plain elements. Everything from the data reaches the page as text, never as markup.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function select(title, name, values, value, describe, onchange) {
  const options = values.map((each) => element("option", { value: each, selected: each === value }, describe(each)));
  return element("label", {}, title, element("select", { name, onchange }, ...options));
}

const percent = (value) => (value == null || Number.isNaN(value) ? "–" : (value * 100).toFixed(1));

function table(columns, rows, marksLeaders = false) {
  const shown = columns.filter((column) => rows.some((row) => row[column]));
  const cell = (text, heading) => {
    const isFigure = /^[-–\d., ()→±]*( best| tie)?$/.test(text);
    // A long intent's name breaks after an underscore.
    const pieces = text.split(/(?<=_)/).flatMap((piece, i) => (i && text.length > 20 ? [element("wbr"), piece] : [piece]));
    const made = element("td", { className: isFigure || text.length < 21 ? "short" : "long" }, ...pieces);
    made.classList.toggle("leading", marksLeaders && isFigure && / (best|tie)$/.test(text));
    made.dataset.heading = heading;
    return made;
  };
  return element("table", {},
    element("thead", {}, element("tr", {}, ...shown.map((column) => element("th", { scope: "col" }, column)))),
    element("tbody", {}, ...rows.map((row) => element("tr", { className: row.style ?? "" }, ...shown.map((column) => cell(row[column] ?? "", column))))));
}

// A table that is too wide becomes a card for each row, so that no column is ever out of sight.
function fitTables(root) {
  for (const each of root.querySelectorAll("table")) {
    each.className = "";
    const holder = each.parentElement;
    each.classList.toggle("cards", Boolean(each.closest("#mistakes")) || each.offsetWidth > holder.clientWidth + 1);
    // The keyboard must be able to scroll a long one.
    if (holder.scrollHeight > holder.clientHeight + 1) holder.tabIndex = 0;
  }
}

function copyable(text, what) {
  // A command on one line wraps between its words, and never after the dashes of a flag.
  const words = text.includes("\n") ? [text] : text.split(" ").flatMap((word) => [" ", element("span", {}, word)]).slice(1);
  const shown = element("pre", {}, ...words);
  const button = element("button", { type: "button", ariaLive: "polite" }, `Copy ${what}`);
  button.onclick = async () => {
    getSelection().selectAllChildren(shown);
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected: press Ctrl+C";
    }
  };
  return element("div", { className: "copyable" }, shown, button);
}
