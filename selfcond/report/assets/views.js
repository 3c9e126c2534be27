const PAIRS = 12;

const figures = (pairs) =>
  html("dl", {}, pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
const card = (id, title, about, ...content) =>
  html("section", { id, class: id === "sites" ? "card wide" : "card" },
    html("h2", {}, title), html("p", { class: "soft" }, about), content);
const bar = (shared) => html("div", { class: "bar", level: shared / atlas.top });
const aboutOverlap = () =>
  `The table counts the units that are in the top ${whole(atlas.top)} of both concepts. Random picks would share ` +
  `${short(atlas.top ** 2 / atlas.units)} units. Positive sentences that both concepts have also raise the count.`;

function overview() {
  const { concepts } = atlas;
  const tested = concepts.filter((concept) => heldOutAp(concept) !== null);
  const homes = atlas.sites.map(() => 0);
  for (const concept of concepts) if (concept.units.length) homes[concept.units[0].site] += 1;
  const pairs = new Map(); // A pair may be in the list of either concept, or of both.
  concepts.forEach((concept, i) => {
    for (const other of concept.overlap) {
      const both = [i, other.concept].sort((a, b) => a - b);
      pairs.set(both.join(), { ...other, both });
    }
  });
  const closest = [...pairs.values()].sort((a, b) => b.units - a.units).slice(0, PAIRS);
  return [
    html("h1", {}, `${counted(concepts.length, "concept")} in `, html("bdi", {}, wrappable(atlas.model))),
    html("p", { class: "soft" },
      `${counted(atlas.units, "unit")} at ${counted(atlas.sites.length, "site")} · ` +
      `${counted(atlas.sentences, "distinct sentence")} · ${atlas.pool} pooling · seed ${atlas.seed}`),
    figures([
      ["median AP of the best unit", fixed(median(concepts.map(bestAp)))],
      ["median held-out AP", fixed(median(tested.map(heldOutAp)))],
      ["median chance", fixed(median(tested.map((concept) => concept.held_out.chance)))],
      ["no better than chance", `${whole(tested.filter(atChance).length)} of ${whole(tested.length)}`],
    ]),
    html("div", { class: "cards" },
      card("sites", "Where the best units are", "Each cell counts the concepts whose best unit is at that site.",
        heatMap(homes, 0, (count) => (count ? whole(count) : ""), (i) => counted(homes[i], "concept"))),
      card("held-out", "Do they hold up?",
        "Each dot is a concept's best unit on its training sentences, scored on the rest. An orange dot is no better than chance.",
        scatter(tested)),
      card("overlap", "Concepts that share experts", aboutOverlap(),
        closest.length
          ? table(["pair", "units", "positives"], closest.map(({ both: [a, b], units, positives }) =>
            [[link(concepts[a]), " · ", link(concepts[b])], whole(units), whole(positives)]))
          : "No two concepts share an expert.")),
  ];
}

function conceptView(concept) {
  const held = concept.held_out;
  const about = [concept.group, counted(concept.positives, "positive"), counted(concept.negatives, "negative")];
  const share = concept.positives / (concept.positives + concept.negatives);
  const describe = (i) =>
    `best AP ${fixed(concept.site_ap[i], 3)}, ${whole(concept.site_experts[i])} of the top ${whole(atlas.top)}`;
  return [
    html("h1", {}, html("bdi", {}, wrappable(concept.name))),
    html("p", { class: "soft" }, [...about, concept.source].filter(Boolean).join(" · ")),
    figures([
      ["AP of the best unit", fixed(bestAp(concept))],
      ["held-out AP", fixed(heldOutAp(concept))],
      ["chance", fixed(held?.chance ?? null)],
    ]),
    atChance(concept) && html("p", { class: "note" },
      "On held-out sentences the best unit is no better than chance: it was lucky, or they are too few to tell."),
    concept.notes.map((note) => html("p", { class: "note" }, note)),
    html("div", { class: "cards" },
      card("sites", "AP by layer and site", "Each cell shows the AP of the best unit at that site, on all sentences.",
        heatMap(concept.site_ap, share, (ap) => fixed(ap).replace(/^0/, ""), describe)),
      heldOutCard(held),
      card("overlap", "Concepts that share its experts", aboutOverlap(),
        concept.overlap.length
          ? table(["concept", "", "units", "positives"], concept.overlap.map(({ concept: i, units, positives }) =>
            [link(atlas.concepts[i]), bar(units), whole(units), whole(positives)]))
          : "No other concept shares an expert.")),
    html("h2", {}, "Top units"),
    html("p", { class: "soft" },
      "These units are ranked on all sentences. Each comes with the sentences that excite it most, and its highest negative."),
    concept.units.map(unitCard),
  ];
}

function heldOutCard(held) {
  const title = "Held-out AP";
  if (!held) return card("held-out", title, "A class has too few sentences to hold any out.");
  const about = `The units were ranked without ${counted(held.positives, "positive")} and ` +
    `${counted(held.negatives, "negative")} (○), and then scored on those sentences (●). ` +
    `A random unit scores within the band, up to ${fixed(held.bound)}, 19 times in 20.`;
  return card("held-out", title, about,
    table(["unit", "", "train", "held out"], held.units.map(([site, unit], i) => [
      unitName(`${atlas.sites[site].block}.${atlas.sites[site].kind}`, unit, { title: atlas.sites[site].name }),
      drop(held.train_ap[i], held.ap[i], held.bound), fixed(held.train_ap[i]), fixed(held.ap[i]),
    ])));
}

function unitCard(unit, rank) {
  const tokens = unit.examples
    .flatMap((example) => example.tokens.map((text, i) => [text.trim(), example.values[i]]))
    .filter(([, value]) => value !== null)
    .sort((a, b) => b[1] - a[1]);
  // Shading starts at the typical token, and is squared so that the peaks stand out.
  const [typical, highest] = [median(tokens.map(([, value]) => value)), tokens[0]?.[1]];
  const level = (value) => (value !== null && value > typical ? ((value - typical) / (highest - typical)) ** 2 : 0);
  const strongest = [...new Set(tokens.filter(([text, value]) => text && level(value) > 0.4).map(([text]) => text))];
  const sentence = ({ tokens: pieces, values, cut }) => {
    const peak = Math.max(...values.filter((value) => value !== null));
    return html("div", { class: "sentence", dir: "auto" }, cut[0] && "…",
      pieces.map((text, i) => {
        const space = /^ \S/.test(text) ? " " : ""; // A token's leading space is left unshaded.
        const look = { level: level(values[i]), title: short(values[i]), class: values[i] === peak ? "peak" : "" };
        return [space, html("span", look, text.slice(space.length))];
      }),
      cut[1] && "…");
  };
  return html("article", { class: "unit" },
    html("div", {},
      html("h3", {}, `${rank + 1}. `, unitName(atlas.sites[unit.site].name, unit.unit)),
      html("p", { class: "soft" },
        `AP ${fixed(unit.ap, 3)} · AUROC ${fixed(unit.auroc, 3)} · on ${short(unit.on_mean)} · off ${short(unit.off_mean)}`),
      distributions(unit)),
    html("div", {},
      strongest.length > 0 && html("p", { class: "tokens" }, html("span", { class: "soft" }, "strongest tokens"),
        strongest.slice(0, 8).map((text) => html("code", { class: "token", dir: "auto" }, text))),
      html("ol", {}, unit.examples.map((example) => {
        const label = example.positive ? "positive" : "negative";
        return html("li", {}, html("span", { class: label }, `${label} ${short(example.response)}`), sentence(example));
      }))));
}
