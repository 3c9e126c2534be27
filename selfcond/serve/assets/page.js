// The form, which follows the server's model and folder as they change.

const REFRESH_MS = 5000;
const [plain, conditioned] = ["plain", "conditioned"].map(id => new Pane($(id)));
let model, concepts = new Map(), problems = new Map();
let suggested = "";  // what k was last suggested for
let hasRun = false, loads = 0, loading = 0;

const isTable = id => concepts.get(id)?.object === "concept";
const canShade = id => isTable(id) || concepts.get(id)?.has_detector;

// Touches a list only if it differs, since that would close it under the user's hand.
function offer(select, options, value) {
  const described = list => JSON.stringify([...list].map(option => [option.value, option.text]));
  if (described(select.options) !== described(options)) select.replaceChildren(...options);
  if (select.value !== value) select.value = value;
}

function showModel(card) {
  if (card.id !== model?.id || card.chat !== model.chat) $("chat-field").hidden = !($("chat").checked = card.chat);
  if (card.max_tokens !== model?.max_tokens) $("tokens").value = Math.min(+$("tokens").value, card.max_tokens);
  $("model").textContent = card.id;
  $("tokens").max = card.max_tokens;
  model = card;
}

function showConcepts({ data, unusable }) {
  concepts = new Map(data.map(concept => [concept.id, concept]));
  problems = new Map(unusable.map(({ id, problem }) => [id, problem]));
  const before = $("concept").value, chosen = before || (data[0]?.id ?? "");
  const off = (id, why) => Object.assign(new Option(`${id} (${why})`, id), { disabled: true });
  const options = [...data.map(({ id }) => new Option(id, id)), ...unusable.map(({ id }) => off(id, "unusable"))];
  // A chosen file that has gone stays chosen, so that no other takes its place unnoticed.
  if (chosen && !concepts.has(chosen) && !problems.has(chosen)) options.push(off(chosen, "removed"));
  offer($("concept"), options, chosen);
  const detectors = [...concepts.keys()].filter(canShade), shade = before ? $("shade").value : chosen;
  offer($("shade"), [new Option("nothing", ""), ...detectors.map(id => new Option(id, id))], canShade(shade) ? shade : "");
  if ($("unusable").textContent !== [...problems.values()].join("")) {
    const item = textContent => Object.assign(document.createElement("li"), { textContent });
    $("unusable").replaceChildren(...[...problems.values()].map(item));
  }
  suggestK();
}

function suggestK() {
  const concept = concepts.get($("concept").value);
  if (!concept) return;
  const tuned = concept.tuned[$("chat").checked ? "chat" : "completion"];
  const basis = JSON.stringify([concept.id, concept.object, concept.units, tuned]);
  if (basis === suggested) return;  // the user's own k stands
  suggested = basis;
  // A saved condition has its own units.
  if ($("k").disabled = $("slider").disabled = !isTable(concept.id)) return;
  const k = Math.min(tuned ?? +$("k").value, concept.units);
  $("k").max = concept.units;
  $("slider").max = Math.min(Math.max(300, 2 * k), concept.units);
  $("k").value = $("slider").value = k;
}

function conceptProblem() {
  const id = $("concept").value;
  if (concepts.has(id)) return "";
  if (!id) return "The folder holds no usable table yet. Make one with selfcond experts.";
  return problems.get(id) ?? `${id} is no longer in the server's folder. Choose another concept.`;
}

// Resolves to whether the server answered.
async function load() {
  const own = ++loads;
  loading++;
  try {
    const [models, listing] = await Promise.all([ask("v1/models"), ask("v1/concepts")]);
    if (own === loads || !model) {
      showModel(models.data[0]);
      showConcepts(listing);
      tell(conceptProblem());
    }
    return true;
  } catch (error) {
    if (own === loads) tell(error.message);
    return false;
  } finally {
    loading--;
  }
}

function tell(words) {
  if ($("notice").textContent !== words) $("notice").textContent = words;  // a screen reader reads each change
}

function show(afresh) {
  const prompt = $("prompt").value, concept = $("concept").value, strength = +$("strength").value;
  const body = {
    model: model.id,
    ...($("chat").checked ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: +$("tokens").value, temperature: +$("temperature").value, top_k: +$("top-k").value, seed: +$("seed").value,
  };
  if (afresh || plain.asked !== JSON.stringify(body)) plain.write(body);
  const own = Object.entries({ ...(isTable(concept) && { k: +$("k").value }), ...(strength !== 1 && { strength }) });
  const problem = conceptProblem(), title = [concept, ...own.map(pair => pair.join(" = "))].join(", ");
  conditioned.part("h2").textContent = problem ? "Conditioned" : title;
  if (!problem) return conditioned.write({ ...body, condition: { concept, ...Object.fromEntries(own) } });
  conditioned.clear();
  conditioned.say(problem, true);
}

// Once there is text, a change shows its effect at once.
const refresh = () => { if (hasRun && $("form").checkValidity()) show(false); };

$("form").onsubmit = async event => {
  event.preventDefault();
  // The limits may have changed, so the form is checked only after they are read.
  if (!await load() || !$("form").reportValidity()) return;
  hasRun = true;
  show(true);
  conditioned.element.scrollIntoView({ block: "nearest" });
};
$("slider").oninput = () => { $("k").value = $("slider").value; };
$("k").oninput = () => { $("slider").value = $("k").value; };
$("strength").oninput = () => { $("strength-shown").textContent = $("strength").value; };
for (const id of ["slider", "k", "strength", "tokens", "temperature", "top-k", "seed"]) $(id).onchange = refresh;
$("shade").onchange = () => { plain.shade(); conditioned.shade(); };
$("chat").onchange = () => { suggestK(); refresh(); };
$("concept").onchange = () => {
  if (canShade($("concept").value) && $("shade").value) {
    $("shade").value = $("concept").value;
    plain.shade();
  }
  tell(conceptProblem());
  suggestK();
  refresh();
};
$("key").onchange = window.onfocus = load;
// While the key is being typed, each start of it would be sent as a wrong one.
setInterval(() => document.hidden || loading || document.activeElement === $("key") || load(), REFRESH_MS);
load();
