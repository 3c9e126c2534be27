const LABELLED_BLOCKS = 28; // With more blocks, a heat map's cells are too narrow for figures.

function table(headings, rows) {
  return html("table", { class: "rows" },
    html("thead", {}, html("tr", {}, headings.map((heading) => html("th", { scope: "col" }, heading)))),
    html("tbody", {}, rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell))))));
}

// There is one value for each site. The colour runs from `least` to the highest of them.
function heatMap(values, least, format, describe) {
  const blocks = [...new Set(atlas.sites.map((site) => site.block))].sort((a, b) => a - b);
  const kinds = new Map(atlas.sites.map((site) => [site.kind, new Map()]));
  atlas.sites.forEach((site, i) => kinds.get(site.kind).set(site.block, i));
  const most = Math.max(...values);
  const dense = blocks.length > LABELLED_BLOCKS;
  const cell = (i) => {
    if (i === undefined) return html("td");
    const level = most > least ? Math.max(0, (values[i] - least) / (most - least)) : 0;
    const classes = level === 1 ? "lit best" : "lit";
    return html("td", { class: classes, level, title: `${atlas.sites[i].name}: ${describe(i)}` }, format(values[i]));
  };
  return html("div", { class: "scroll" }, html("table", { class: dense ? "heat dense" : "heat" },
    html("thead", {}, html("tr", {}, html("th", {}, "layer"),
      blocks.map((block) => html("th", { scope: "col", level: 0.9 / blocks.length }, dense && block % 4 ? "" : String(block))))),
    html("tbody", {}, [...kinds].map(([kind, sites]) =>
      html("tr", {}, html("th", { scope: "row" }, kind), blocks.map((block) => cell(sites.get(block))))))));
}

// Draws positives above the axis and negatives below it, each as a share of its class.
function distributions(unit) {
  const [width, middle, maxHeight] = [290, 50, 46];
  const shares = (counts) => {
    const total = counts.reduce((a, b) => a + b);
    return counts.map((count) => count / total);
  };
  const [on, off] = [shares(unit.on), shares(unit.off)];
  const [step, tallest] = [width / on.length, Math.max(...on, ...off)];
  const bars = (own, counts, side, noun) => own.map((share, i) => {
    const height = Math.max(1.5, (maxHeight * share) / tallest);
    const y = side === "on" ? middle - 0.5 - height : middle + 0.5;
    return share > 0 && svg("rect", { class: side, x: i * step, y, width: step - 1, height, rx: 1 },
      svg("title", {}, counted(counts[i], noun)));
  });
  const label = `Responses: positives average ${short(unit.on_mean)}, negatives ${short(unit.off_mean)}`;
  return svg("svg", { viewBox: `0 0 ${width} 112`, role: "img", "aria-label": label },
    svg("line", { class: "axis", x2: width, y1: middle, y2: middle }),
    bars(on, unit.on, "on", "positive"), bars(off, unit.off, "off", "negative"),
    svg("text", { class: "on", y: 12 }, "positives"),
    svg("text", { class: "off", x: width, y: 92, "text-anchor": "end" }, "negatives"),
    svg("text", { y: 110 }, short(unit.range[0])),
    svg("text", { x: width / 2, y: 110, "text-anchor": "middle" }, "response"),
    svg("text", { x: width, y: 110, "text-anchor": "end" }, short(unit.range[1])));
}

// Draws a line from AP on the training sentences (a ring) to AP on the held-out ones (a dot), on a scale from 0 to 1.
function drop(trained, held, bound) {
  const at = (ap) => `${100 * ap}%`;
  return svg("svg", { height: 20, "aria-hidden": "true" },
    svg("line", { class: "axis", x2: "100%", y1: 10, y2: 10 }),
    svg("rect", { class: "band", width: at(bound), y: -2, height: 24 }),
    held !== null && svg("line", { class: "link", x1: at(trained), x2: at(held), y1: 10, y2: 10 }),
    svg("circle", { class: "ring", cx: at(trained), cy: 10, r: 3.5 }),
    held !== null && svg("circle", { class: held > bound ? "on" : "off", cx: at(held), cy: 10, r: 4 }));
}

function scatter(concepts) {
  const x = (ap) => 44 + 366 * ap;
  const y = (ap) => 258 - 250 * ap;
  const label = "Each concept's best unit: AP on training sentences against AP on held-out ones";
  return svg("svg", { class: "plot", viewBox: "0 0 420 292", role: "img", "aria-label": label },
    [0, 0.25, 0.5, 0.75, 1].map((tick) => [
      svg("line", { class: "axis", x1: x(0), x2: x(1), y1: y(tick), y2: y(tick) }),
      svg("text", { x: x(0) - 6, y: y(tick) + 4, "text-anchor": "end" }, String(tick)),
      svg("text", { x: x(tick), y: y(0) + 15, "text-anchor": "middle" }, String(tick)),
    ]),
    svg("line", { class: "dashed", x1: x(0), y1: y(0), x2: x(1), y2: y(1) }),
    svg("text", { x: x(0.5), y: 290, "text-anchor": "middle" }, "AP on training sentences"),
    svg("text", { transform: `translate(9 ${y(0.5)}) rotate(-90)`, "text-anchor": "middle" }, "held-out AP"),
    concepts.map((concept) => svg("circle", {
      class: atChance(concept) ? "dot off" : "dot on",
      cx: x(concept.held_out.train_ap[0]), cy: y(heldOutAp(concept)), r: concepts.length > 100 ? 3 : 5,
      onclick: () => (location.hash = address(concept)),
    }, svg("title", {}, concept.name))));
}
