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
const byAddress = new Map(atlas.concepts.map((concept) => [address(concept), concept]));
const rows = new Map(atlas.concepts.map((concept, i) => [concept,
  html("div", { id: `option-${i}`, role: "option", "aria-selected": false, onclick: () => (location.hash = address(concept)) },
    html("bdi", { title: concept.name }, concept.name),
    html("span", { class: "soft" }, fixed(bestAp(concept))),
    atChance(concept)
      ? html("span", { class: "chance", title: "no better than chance" }, `≈ ${fixed(heldOutAp(concept))}`)
      : html("span", {}, fixed(heldOutAp(concept))))]));
let listed = [];
let chosen;

function showList() {
  const terms = folded(search.value).split(/\s+/);
  listed = atlas.concepts
    .filter((concept) => terms.every((term) => folded(`${concept.name} ${concept.group}`).includes(term)))
    .sort(ORDERS[sort.value]);
  list.replaceChildren(...listed.map((concept) => rows.get(concept)));
  list.scrollTop = 0;
  document.getElementById("count").textContent = `${whole(listed.length)} of ${whole(atlas.concepts.length)}`;
}

function showView() {
  rows.get(chosen)?.setAttribute("aria-selected", false);
  chosen = byAddress.get(location.hash) ?? (atlas.concepts.length === 1 ? atlas.concepts[0] : undefined);
  const row = rows.get(chosen);
  row?.setAttribute("aria-selected", true);
  row?.scrollIntoView({ block: "nearest" });
  for (const owner of [search, list]) owner.setAttribute("aria-activedescendant", row?.id ?? "");
  const focused = view.contains(document.activeElement);
  view.replaceChildren();
  fill(view, {}, chosen ? conceptView(chosen) : overview());
  view.scrollTop = 0;
  if (focused) view.focus();
  document.title = `${chosen ? chosen.name : "Atlas of experts"} · ${atlas.model}`;
}

function move(event) {
  const at = listed.indexOf(chosen);
  const ends = event.currentTarget === list ? { Home: 0, End: listed.length - 1 } : {};
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + 10, PageUp: at - 10, Enter: at, ...ends }[event.key];
  if (to === undefined || !listed.length || event.altKey || event.isComposing) return;
  event.preventDefault();
  // Stepping through the list leaves no trail for the Back button.
  history.replaceState(null, "", address(listed[Math.max(0, Math.min(to, listed.length - 1))]));
  showView();
  if (event.key === "Enter") view.focus();
}

fill(sort, {}, Object.keys(ORDERS).map((name) => html("option", {}, name)));
document.getElementById("model").textContent = atlas.model;
search.addEventListener("input", showList);
sort.addEventListener("change", showList);
for (const owner of [search, list]) owner.addEventListener("keydown", move);
window.addEventListener("hashchange", showView);
window.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  search.focus();
  search.select();
});
showList();
showView();
