// This script runs the list of concepts, the address and the history. A concept's view is built only when it is chosen.

const [search, sort, list, view] = ["search", "sort", "list", "view"].map((id) => document.getElementById(id));
const descending = (key) => (a, b) => (key(b) ?? -2) - (key(a) ?? -2);
const collator = new Intl.Collator("en");
const alphabetically = (a, b) => collator.compare(a.name, b.name);
const ORDERS = {
  "held-out AP": descending(heldOutAp),
  AP: descending(bestAp),
  "drop when held out": descending((c) => (heldOutAp(c) === null ? null : c.held_out.train_ap[0] - heldOutAp(c))),
  name: alphabetically,
};
// These are the accents of Latin, Greek and Cyrillic, and the optional vowel marks of Hebrew and Arabic.
const ACCENTS = /[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u064b-\u065f]/g;
// Unicode does not split these letters into a plain letter and an accent.
const PLAIN_LETTERS = { ø: "o", ł: "l", đ: "d", ð: "d", ħ: "h", ŧ: "t", æ: "ae", œ: "oe", ß: "ss", ı: "i", ς: "σ", _: " " };
const folded = (text) => text.normalize("NFKD").toLowerCase().replace(ACCENTS, "").normalize()
  .replace(/[^a-z]/g, (letter) => PLAIN_LETTERS[letter] ?? letter);
const byName = new Map(atlas.concepts.map((concept) => [concept.name, concept]));
const rows = new Map(atlas.concepts.map((concept, i) => [concept,
  html("div", { id: `option-${i}`, role: "option", "aria-selected": false, onclick: () => (location.hash = address(concept)) },
    html("bdi", { title: concept.name }, concept.name),
    html("span", { class: "soft" }, fixed(bestAp(concept))),
    atChance(concept)
      ? html("span", { class: "chance", title: "no better than chance" }, `≈ ${fixed(heldOutAp(concept))}`)
      : html("span", {}, fixed(heldOutAp(concept))))]));
let listed = [];
let chosen;
let isStepping = false; // A run of arrow keys through the list leaves only one entry for the Back button.
// Each entry of the history has a random id, under which its sort, search and scroll positions are kept.
let places = {};
let shown = null; // This holds the id and the address of the entry on the screen.
const newEntry = () => ({ id: Math.random() });

// Programs that pass a link on escape it more, less or otherwise. A stray % is part of many WordNet keys.
const unescaped = (text) => text.replace(/(%[0-9a-f]{2})+/gi, (run) => {
  try { return decodeURIComponent(run); } catch { return run; }
});

function addressed(fragment) {
  const spellings = [fragment.replace(/^\//, ""), fragment]
    .flatMap((text) => [unescaped(text), text, unescaped(unescaped(text)), unescaped(text.replaceAll("+", " "))]);
  const alike = (concept) => spellings.some((text) => text.normalize() === concept.name.normalize());
  return spellings.map((text) => byName.get(text)).find(Boolean) ?? atlas.concepts.find(alike);
}

function showList() {
  const terms = folded(search.value).split(/\s+/);
  // The exact name comes first, then names with the same words, and then names with words that begin so.
  const words = (concept) => folded(concept.name).split(/[^\p{L}\p{N}]+/u);
  const query = search.value.trim();
  const closeness = (concept) => query === "" ? 0 : [
    concept.name === query,
    concept.name.normalize().toLowerCase() === query.normalize().toLowerCase(),
    folded(concept.name) === folded(query),
    terms.every((term) => !term || words(concept).includes(term)),
    terms.every((term) => words(concept).some((word) => word.startsWith(term))),
    true,
  ].indexOf(true);
  listed = atlas.concepts
    .filter((concept) => terms.every((term) => folded(`${concept.name} ${concept.group}`).includes(term)))
    .sort((a, b) => ORDERS[sort.value](a, b) || alphabetically(a, b))
    .map((concept) => [closeness(concept), concept])
    .sort((a, b) => a[0] - b[0])
    .map(([, concept]) => concept);
  isStepping = false;
  list.replaceChildren(...listed.map((concept) => rows.get(concept)));
  list.scrollTop = 0;
  document.getElementById("count").textContent = `${whole(listed.length)} of ${whole(atlas.concepts.length)}`;
}

function showView() {
  rows.get(chosen)?.setAttribute("aria-selected", false);
  const fragment = location.hash.slice(1);
  const named = fragment ? addressed(fragment) : undefined;
  if (named && location.hash !== address(named)) {
    history.replaceState(history.state, "", address(named));
    if (document.activeElement.id === named.name) view.focus();
  }
  chosen = named ?? (atlas.concepts.length === 1 ? atlas.concepts[0] : undefined);
  const unknown = fragment !== "" && !named && html("p", { class: "note", role: "alert" },
    "This atlas has no concept named “", html("bdi", {}, unescaped(fragment)), "”. Choose one from the list.");
  const row = rows.get(chosen);
  row?.setAttribute("aria-selected", true);
  row?.scrollIntoView({ block: "nearest" });
  for (const owner of [search, list]) owner.setAttribute("aria-activedescendant", row?.id ?? "");
  const focused = view.contains(document.activeElement);
  view.replaceChildren();
  fill(view, {}, [unknown, chosen ? conceptView(chosen) : overview()]);
  view.scrollTop = 0;
  if (focused) view.focus();
  document.title = `${chosen ? chosen.name : "Atlas of experts"} · ${atlas.model}`;
}

const scrollers = () => document.querySelectorAll("nav, #list, #view, .scroll");

function rememberPlace() {
  const scrolls = [...scrollers()].map((element) => [element.scrollLeft, element.scrollTop]);
  if (shown) places[shown.id] = { sort: sort.value, search: search.value, scrolls };
}

// Shows the history's current entry. If the user has been there before, it looks as they left it.
function showEntry() {
  rememberPlace();
  if (!history.state) history.replaceState(newEntry(), "");
  const { id } = history.state;
  const place = places[id];
  if (place) [sort.value, search.value] = [place.sort, place.search];
  if (place || !shown) showList();
  showView();
  if (place) scrollers().forEach((element, i) => element.scrollTo(...(place.scrolls[i] ?? [0, 0])));
  shown = { id, hash: location.hash };
}

function move(event) {
  // A new search starts at its best match, wherever the concept on show is in the list.
  const at = event.currentTarget === search && search.value.trim() && !isStepping ? -1 : listed.indexOf(chosen);
  const ends = event.currentTarget === list ? { Home: 0, End: listed.length - 1 } : {};
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + 10, PageUp: at - 10, Enter: at, ...ends }[event.key];
  if (to === undefined || !listed.length || event.altKey || event.isComposing) return;
  event.preventDefault();
  const next = address(listed[Math.max(0, Math.min(to, listed.length - 1))]);
  history[isStepping || next === location.hash ? "replaceState" : "pushState"](newEntry(), "", next);
  isStepping = event.key !== "Enter";
  showEntry();
  if (event.key === "Enter") view.focus();
}

fill(sort, {}, Object.keys(ORDERS).map((name) => html("option", {}, name)));
document.getElementById("model").textContent = atlas.model;
search.addEventListener("input", showList);
sort.addEventListener("change", showList);
for (const owner of [search, list]) owner.addEventListener("keydown", move);
window.addEventListener("hashchange", () => {
  isStepping = false;
  showEntry();
});
// A link to the current address replaces its entry without a hashchange event.
window.addEventListener("popstate", () => location.hash === shown.hash && showEntry());
window.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  search.focus();
  search.select();
});
try {
  places = JSON.parse(sessionStorage.getItem(location.pathname)) ?? {};
  window.addEventListener("pagehide", () => {
    rememberPlace();
    sessionStorage.setItem(location.pathname, JSON.stringify(places));
  });
} catch {
  // The browser forbids storage, so the places are kept only while the page is open.
}
showEntry();
