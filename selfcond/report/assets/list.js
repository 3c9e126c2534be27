// The list of concepts and the address. A concept's view is built only when it is chosen.

const [search, sort, list, view] = ["search", "sort", "list", "view"].map((id) => document.getElementById(id));
const descending = (key) => (a, b) => (key(b) ?? -2) - (key(a) ?? -2);
const ORDERS = {
  "held-out AP": descending(heldOutAp),
  AP: descending(bestAp),
  "drop when held out": descending((c) => (heldOutAp(c) === null ? null : c.held_out.train_ap[0] - heldOutAp(c))),
  name: (a, b) => (a.name < b.name ? -1 : 1),
};
const folded = (text) => text.normalize("NFKC").toLowerCase().replaceAll("_", " ");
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
let isStepping = false; // through the list by the arrow keys, which leaves one entry for the Back button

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
  // First the very name, then those with a word that begins so.
  const words = (concept) => folded(concept.name).split(/[^\p{L}\p{N}]+/u);
  const query = search.value.trim();
  const closeness = (concept) => query === "" ? 0 : [
    concept.name === query,
    folded(concept.name) === folded(query),
    terms.every((term) => !term || words(concept).includes(term)),
    terms.every((term) => words(concept).some((word) => word.startsWith(term))),
    true,
  ].indexOf(true);
  listed = atlas.concepts
    .filter((concept) => terms.every((term) => folded(`${concept.name} ${concept.group}`).includes(term)))
    .sort(ORDERS[sort.value])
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
    history.replaceState(null, "", address(named));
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

function move(event) {
  // A new search starts at its best match, wherever the concept on show is in the list.
  const at = event.currentTarget === search && search.value.trim() && !isStepping ? -1 : listed.indexOf(chosen);
  const ends = event.currentTarget === list ? { Home: 0, End: listed.length - 1 } : {};
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + 10, PageUp: at - 10, Enter: at, ...ends }[event.key];
  if (to === undefined || !listed.length || event.altKey || event.isComposing) return;
  event.preventDefault();
  const next = address(listed[Math.max(0, Math.min(to, listed.length - 1))]);
  history[isStepping || next === location.hash ? "replaceState" : "pushState"](null, "", next);
  isStepping = event.key !== "Enter";
  showView();
  if (event.key === "Enter") view.focus();
}

fill(sort, {}, Object.keys(ORDERS).map((name) => html("option", {}, name)));
document.getElementById("model").textContent = atlas.model;
search.addEventListener("input", showList);
sort.addEventListener("change", showList);
for (const owner of [search, list]) owner.addEventListener("keydown", move);
window.addEventListener("hashchange", () => {
  isStepping = false;
  showView();
});
window.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  search.focus();
  search.select();
});
showList();
showView();
