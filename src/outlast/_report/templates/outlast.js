// Filtering, moving about by keyboard, and opening what a link points to. The pages can be read without any of it.
"use strict";

const all = (selector, within = document) => Array.from(within.querySelectorAll(selector));

function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  const fold = target?.closest("details");
  if (fold) fold.open = true;
}
addEventListener("hashchange", openTarget);
openTarget();

// On a phone a row is a list, in which each value needs its heading.
for (const table of all(".labelled")) {
  const headings = all("thead th", table).map((heading) => heading.textContent);
  for (const row of table.tBodies[0].rows) {
    for (const cell of Array.from(row.cells).slice(1)) cell.dataset.label = headings[cell.cellIndex];
  }
  table.classList.add("stacked");
}

// A table of many links is one stop for Tab, and the arrow keys move within it.
const grids = all("table, .tiles").filter((grid) => grid.querySelectorAll("a").length > 3);
const wanted = (link) => !link.closest(".unwanted");

function chooseStop(grid, chosen) {
  const links = all("a", grid);
  chosen ??= links.find(wanted);
  for (const link of links) link.tabIndex = link === chosen ? 0 : -1;
}

function neighbour(grid, from, key) {
  const links = all("a", grid).filter(wanted);
  const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  const onward = step < 0 ? links.slice(0, links.indexOf(from)).reverse() : links.slice(links.indexOf(from) + 1);
  const row = (link) => link.closest("tr") ?? link;
  if (key === "ArrowLeft" || key === "ArrowRight") return onward[0];
  const next = onward.find((link) => row(link) !== row(from));
  const column = (link) => link.closest("td, th")?.cellIndex;
  return next && (onward.find((link) => row(link) === row(next) && column(link) === column(from)) ?? next);
}

for (const grid of grids) {
  chooseStop(grid);
  grid.addEventListener("keydown", (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
    const next = neighbour(grid, event.target, event.key);
    if (!next) return;
    event.preventDefault();
    chooseStop(grid, next);
    next.focus();
  });
}
if (grids.length) document.querySelector("footer").append(" In a table, the arrow keys move between links.");
for (const box of all(".scroll")) {
  if (box.scrollWidth > box.clientWidth && !box.querySelector("a")) box.tabIndex = 0;
}

// A word matches anywhere, but `threads=1` is a whole value, and so not `threads=16`.
function matcher(word) {
  const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  if (!word.includes("=")) return new RegExp(literal);
  return new RegExp(`${/^\w/.test(word) ? "(?<!\\w)" : ""}${literal}${/\w$/.test(word) ? "(?![\\w-]|\\.\\w)" : ""}`);
}

const form = document.querySelector("form.filter");
const found = document.getElementById("found");
const MOST_FOUND = 200;
let tests = null; // every test of the latest run, once tests.js has come
let items = null;

function takeTests(rows) {
  tests = rows;
  filter();
}

function listTests(filtering, matches) {
  if (filtering && !tests) {
    tests = [];
    document.head.append(Object.assign(document.createElement("script"), { src: "tests.js" }));
  }
  const rows = filtering ? tests.filter(([test, state, , , note = ""]) => matches([state], `${test} ${state} ${note}`.toLowerCase())) : [];
  const body = found.querySelector("tbody");
  body.replaceChildren();
  for (const [test, state, seconds, page, note] of rows.slice(0, MOST_FOUND)) {
    const row = body.insertRow();
    const add = (className, tag, properties) =>
      Object.assign(row.insertCell(), { className }).append(Object.assign(document.createElement(tag), properties));
    add("narrow", "span", { className: `badge ${state}`, textContent: state });
    add("name", page ? "a" : "span", { textContent: test, href: page });
    if (note) row.lastChild.append(Object.assign(document.createElement("small"), { textContent: note }));
    add("number", "span", { textContent: `${seconds}s` });
  }
  found.querySelector("small").textContent = `${rows.length > MOST_FOUND ? `${MOST_FOUND} of ` : ""}${rows.length}`;
  found.hidden = !rows.length;
  return rows.length;
}

function filter() {
  const chosen = all("select", form).map((select) => select.selectedOptions[0].dataset);
  const typed = form.elements.q.value.toLowerCase().split(/\s+/);
  const words = [...typed, ...chosen.map((option) => option.word)].filter(Boolean).map(matcher);
  const tags = chosen.map((option) => option.tag).filter(Boolean);
  const filtering = words.length + tags.length > 0;
  carryFilter();
  if (!filtering && !items) return;
  items ??= all("[data-tags]").map((element) => ({
    element,
    tags: element.dataset.tags.split(" "),
    text: `${element.dataset.name ?? ""} ${element.dataset.tags.replace(/\bv\d+\b/g, "")} ${element.title} ${all("td, th", element).map((cell) => cell.textContent).join(" ") || element.textContent}`.toLowerCase(),
  }));
  const matches = (own, text) => tags.every((tag) => own.includes(tag)) && words.every((word) => word.test(text));
  let count = found ? listTests(filtering, matches) : 0;
  for (const item of items) count += !item.element.classList.toggle("unwanted", !matches(item.tags, item.text));
  for (const group of all("[data-group]")) {
    group.classList.toggle("unwanted", !group.querySelector("[data-tags]:not(.unwanted)"));
  }
  if (filtering) for (const fold of all("details[data-group]:not(.unwanted)")) fold.open = true;
  for (const figure of all("figure[data-group]")) {
    const hidden = all("[data-tags]", figure).map((series, index) => (series.matches(".unwanted") ? index : "")).join("");
    const image = figure.querySelector("img");
    image.src = image.getAttribute("src").split("#")[0] + (hidden && `#hide-${hidden}`);
  }
  for (const grid of grids) chooseStop(grid);
  const missing = all("option.missing:checked", form).map((option) => option.dataset.words);
  const why = missing.length ? `: it has no ${missing.join(" and no ")}` : "";
  form.querySelector("output").textContent = filtering && !count ? `Nothing on this page matches${why}.` : "";
}

// Links to other pages take the filter along, so that it is still there when a breadcrumb leads back.
function carryFilter() {
  for (const link of all("body > nav a")) link.search = location.search;
}
for (const kind of ["pointerdown", "click"]) {
  addEventListener(kind, (event) => {
    const link = event.target.closest("a[href]");
    if (link && link.pathname !== location.pathname) link.search = location.search;
  });
}

// An address may ask for what this page does not offer. That stays a choice, which matches nothing.
function offer(name, value) {
  const axis = name.replace(/^axis\./, "");
  let select = all("select", form).find((each) => each.name === name);
  if (!select) {
    select = Object.assign(document.createElement("select"), { name, ariaLabel: axis });
    select.add(new Option(`any ${axis}`, ""));
    form.querySelector("output").before(select);
  }
  if (Array.from(select.options).slice(1).some((option) => option.value === value)) return;
  const words = name === "state" ? `state ${value}` : `${axis}=${value}`;
  const option = new Option(words, value);
  // A page has no list for an axis with one value, or very many, but its rows still name them.
  const unlisted = name !== "state" && !select.querySelector("[data-tag]");
  Object.assign(option.dataset, unlisted ? { words, word: words.toLowerCase() } : { words, tag: "none" });
  option.className = "missing";
  select.add(option);
}

function readAddress() {
  const query = new URLSearchParams(location.search);
  form.elements.q.value = query.get("q") ?? "";
  for (const [name, value] of query) if (value && /^(state$|axis\.)/.test(name)) offer(name, value);
  for (const select of all("select", form)) {
    const index = Array.from(select.options).findLastIndex((option) => option.value === query.get(select.name));
    select.selectedIndex = Math.max(index, 0);
  }
  filter();
}

function writeAddress() {
  const chosen = all("input, select", form).filter((field) => field.selectedIndex ?? field.value);
  const address = new URL(location);
  address.search = new URLSearchParams(chosen.map((field) => [field.name, field.value]));
  history.replaceState(null, "", address);
  filter();
}

carryFilter();
if (form) {
  form.addEventListener("input", writeAddress);
  form.addEventListener("change", writeAddress);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", readAddress);
  addEventListener("popstate", readAddress);
  form.hidden = false;
}
