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
  for (const section of page.sections) {
    section.name = section.title.toLowerCase().replace(/\W+/g, "-").replace(/-$/, "");
    section.articles = section.blocks.map((block) => new Article(block, report.store));
    section.node = element("section", { id: `section-${section.name}` },
      element("h2", { tabIndex: -1 }, section.title), element("div", { className: "blocks" }, ...section.articles.map(({ node }) => node)));
  }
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

// Fills in the filters that the address leaves open. Returns those on offer, up to the first whose value is unknown.
function settle(page, isStrict) {
  const keys = Object.keys(page.choices[0]);
  const offers = [];
  let choices = page.choices;
  for (const key of keys) {
    const values = [...new Set(choices.map((choice) => choice[key]))];
    const isUnknown = !values.includes(chosen[key]);
    if (isUnknown && isStrict && chosen[key]) return [...offers, { key, values, isUnknown }];
    if (isUnknown) {
      // An address may name a model alone, which then chooses the suite.
      const named = (choice) => keys.every((each) => !chosen[each] || choice[each] === chosen[each]);
      chosen[key] = ((isStrict && choices.find(named)) || choices[0])[key];
    }
    offers.push({ key, values });
    choices = choices.filter((choice) => choice[key] === chosen[key]);
  }
  return offers;
}

function drawFilters(page, offers) {
  filters.replaceChildren(...offers.filter(({ values, isUnknown }) => isUnknown || values.some(Boolean)).map(({ key, values, isUnknown }) => {
    const describe = (value) => (isUnknown && value === chosen[key] ? "Choose…" : (key === "eval_set" ? shiftName(value) : value) || "none");
    return select(FILTERS[key], key, isUnknown ? [chosen[key], ...values] : values, chosen[key], describe, (event) => {
      chosen[key] = event.target.value;
      // A point in the explorer belongs to one model.
      if (["suite", "dataset", "model"].includes(key)) for (const each of POINT) delete chosen[each];
      settle(page, false);
      draw();
    });
  }));
}

function drawLinks(page, sections) {
  const tabs = report.pages.map((each) => Object.assign(link(each.title, { page: each.title, section: "" }, draw), {
    name: each.title, ariaCurrent: each === page ? "page" : null,
  }));
  document.getElementById("pages").replaceChildren(...(tabs.length > 1 || !page ? tabs : []));
  document.getElementById("sections").replaceChildren(...sections.filter(({ name }) => name !== "notice")
    .map(({ title, name }) => link(title, { section: name }, goToSection)));
}

// What the address names and this report lacks, in words. Nothing else is shown in its place.
function whatIsMissing(page, offers) {
  if (!page) return `This report has no page “${chosen.page}”. Choose one above.`;
  const { key, isUnknown } = offers.at(-1);
  const named = (each) => `${FILTERS[each].toLowerCase()} “${chosen[each]}”`;
  const within = offers.slice(0, -1).map((offer) => named(offer.key)).join(", ");
  return isUnknown && `This report has no ${named(key)}${within && ` for ${within}`}. Choose one above.`;
}

function wantedSections(page) {
  return page.sections.filter(({ title, articles, needless_for: needlessFor }) => {
    for (const article of articles) article.node.hidden = title !== "Answers" && !article.isWanted(chosen);
    return !needlessFor.includes(chosen.suite) && articles.some(({ node }) => !node.hidden);
  });
}

async function redraw() {
  const page = chosen.page ? report.pages.find(({ title }) => title === chosen.page) : report.pages[0];
  const focused = document.activeElement?.closest("#filters select, #pages a");
  // What the reader is looking at stays where it is, however the blocks above it change.
  const edge = filters.getBoundingClientRect().bottom;
  const inView = [...main.querySelectorAll("article")].find((node) => node.getBoundingClientRect().bottom > edge + 40);
  const top = inView?.getBoundingClientRect().top;
  main.style.minHeight = `${scrollY + innerHeight}px`;
  const offers = page ? settle(page, true) : [];
  const missing = whatIsMissing(page, offers);
  const sections = missing ? [] : wantedSections(page);
  const nodes = missing ? [element("p", { id: "missing", className: "trouble", role: "alert" }, missing)] : sections.map(({ node }) => node);
  if (nodes.length !== main.children.length || nodes.some((node, i) => node !== main.children[i])) main.replaceChildren(...nodes);
  drawFilters(page, offers);
  drawLinks(page, sections);
  if (focused) document.getElementsByName(focused.name)[0]?.focus({ preventScroll: true });
  document.documentElement.style.scrollPaddingTop = `${filters.offsetHeight}px`;
  keepInAddress();
  const keep = (point) => { Object.assign(chosen, point); keepInAddress(); };
  const articles = sections.flatMap((section) => section.articles).filter(({ node }) => !node.hidden);
  await Promise.all(articles.map((article) => article.draw(chosen, page.seeds, shiftName, keep)));
  if (inView?.isConnected && !inView.hidden && scrollY) {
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
