// The pages and their filters, which the address keeps.

const report = JSON.parse(document.getElementById("data").textContent);
const FILTERS = { suite: "Suite", dataset: "Dataset", model: "Model", eval_set: "Shift", slice: "Slice", monitored: "Export", period: "Window" };
const SHIFTS = new Map([
  ["test", "clean test rows"],
  ["noise_mean", "mean over the noises"],
  ["out_of_scope", "out-of-scope rows"],
  ["traffic", "traffic, with out-of-scope rows"],
]);
const shiftName = (name) => SHIFTS.get(name) ?? name;
const [main, filters] = [document.querySelector("main"), document.getElementById("filters")];
const fromAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const addressOf = (changes) => `#${new URLSearchParams({ ...chosen, ...changes })}`;
let chosen = fromAddress();
let drawing = Promise.resolve();
let waiting = 0;

for (const page of report.pages) {
  page.articles = [];
  page.nodes = page.sections.map(({ title, blocks }) => {
    const articles = blocks.map((block) => new Article(block, report.store));
    page.articles.push(...articles);
    return element("section", { id: `section-${title.toLowerCase().replace(/\W+/g, "-")}` },
      element("h2", { tabIndex: -1 }, title), element("div", { className: "blocks" }, ...articles.map(({ node }) => node)));
  });
}

function keepInAddress(method = "replaceState") {
  try {
    history[method](null, "", location.href.split("#")[0] + addressOf({}));
  } catch {
    // A sandboxed frame, such as MLflow's, has no address of its own.
  }
}

// A real link, to copy or open elsewhere. A plain click is handled here, since a frame would not follow it.
function link(text, changes, follow) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    Object.assign(chosen, changes);
    keepInAddress("pushState");
    follow();
  };
  return element("a", { href: addressOf(changes), onclick }, text);
}

function goToSection() {
  const section = document.getElementById(`section-${chosen.section}`);
  section?.scrollIntoView();
  section?.firstChild.focus({ preventScroll: true });
  keepInAddress();
}

function drawControls(page) {
  const focused = document.activeElement?.closest("#filters select, #pages a");
  let choices = page.choices;
  filters.replaceChildren(...Object.keys(choices[0]).flatMap((key) => {
    const values = [...new Set(choices.map((choice) => choice[key]))];
    if (!values.includes(chosen[key])) chosen[key] = values[0];
    choices = choices.filter((choice) => choice[key] === chosen[key]);
    if (values.length === 1 && values[0] === "") return [];
    return select(FILTERS[key], key, values, chosen[key], key === "eval_set" ? shiftName : String, (event) => {
      chosen[key] = event.target.value;
      draw();
    });
  }));
  const tabs = report.pages.map((each) => Object.assign(link(each.title, { page: each.title, section: "" }, draw), {
    name: each.title, ariaCurrent: each === page ? "page" : null,
  }));
  document.getElementById("pages").replaceChildren(...(tabs.length > 1 ? tabs : []));
  document.getElementById("sections").replaceChildren(...page.nodes.map((node) =>
    link(node.firstChild.textContent, { section: node.id.replace("section-", "") }, goToSection)));
  if (focused) document.getElementsByName(focused.name)[0].focus({ preventScroll: true });
  document.documentElement.style.scrollPaddingTop = `${filters.offsetHeight}px`;
}

async function redraw() {
  const page = report.pages.find(({ title }) => title === chosen.page) ?? report.pages[0];
  // What the reader is looking at stays where it is, however the blocks above it change.
  const edge = filters.getBoundingClientRect().bottom;
  const inView = [...main.querySelectorAll("article")].find((node) => node.getBoundingClientRect().bottom > edge + 40);
  const top = inView?.getBoundingClientRect().top;
  main.style.minHeight = `${scrollY + innerHeight}px`;
  if (main.firstChild !== page.nodes[0]) main.replaceChildren(...page.nodes);
  drawControls(page);
  keepInAddress();
  await Promise.all(page.articles.map((article) => article.draw(chosen, shiftName)));
  if (inView?.isConnected && scrollY) {
    const to = scrollY + inView.getBoundingClientRect().top - top;
    main.style.minHeight = `${to + innerHeight - main.offsetTop}px`;
    scrollTo(0, to);
  } else {
    main.style.minHeight = "";
  }
}

// One at a time, since charts are drawn in the background.
function draw(then = () => {}) {
  main.ariaBusy = "true";
  waiting += 1;
  drawing = drawing.then(redraw).then(then).catch(reportError).finally(() => { main.ariaBusy = String(--waiting > 0); });
}

let width = innerWidth;
addEventListener("resize", () => {
  // A phone's bars change the height at every scroll.
  if (innerWidth !== width && waiting < 2) draw();
  width = innerWidth;
});
addEventListener("hashchange", () => { chosen = fromAddress(); draw(goToSection); });
draw(goToSection);
