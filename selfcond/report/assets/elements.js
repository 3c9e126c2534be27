// This script holds the data and the two functions that make every element. Strings become text nodes, never markup.

const atlas = JSON.parse(document.getElementById("atlas").textContent);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "level") element.style.setProperty("--level", `${(100 * value).toFixed(1)}%`);
    else if (name === "onclick") element.addEventListener("click", value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child !== null && child !== false) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const fixed = (value, digits = 2) => (value === null ? "–" : value.toFixed(digits));
const short = (value) => (value === null ? "–" : String(Number(value.toPrecision(3))));
const whole = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function median(values) {
  const sorted = values.filter((value) => value !== null).sort((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return sorted.length ? (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2 : null;
}

const bestAp = (concept) => concept.units[0]?.ap ?? null;
const heldOutAp = (concept) => concept.held_out?.ap[0] ?? null;
const atChance = (concept) => heldOutAp(concept) !== null && heldOutAp(concept) <= concept.held_out.bound;
// A browser would jump to an element whose id is in the address, so such names get a slash before them.
const isTaken = (name) => /^(top|sites|held-out|overlap|option-\d+)$/i.test(name) || document.getElementById(name);
const address = (concept) => `#${isTaken(concept.name) ? "/" : ""}${encodeURIComponent(concept.name)}`;
// A long name wraps after its dots, slashes and underscores rather than within a word.
const wrappable = (name, breaks = /(?<=[./_])/) => name.split(breaks).map((part, i) => [i > 0 && html("wbr"), part]);
const unitName = (site, unit, attributes = {}) => html("code", attributes, wrappable(site, /(?<=\.)/), ` ${unit}`);
const link = (concept) => html("a", { href: address(concept) }, html("bdi", {}, wrappable(concept.name)));
