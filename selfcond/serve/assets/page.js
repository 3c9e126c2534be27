// This script runs the form, which follows the server's model and folder as they change.

const REFRESH_MS = 5000, DEFAULT_K = 30, SLIDER_MAX = 300;
const NUMBER_FIELDS = ["k", "tokens", "temperature", "top-k", "seed"];
const SAVED_FIELDS = ["prompt", "concept", "strength", "tokens", "temperature", "top-k", "seed"];  // The key is never saved.
const STORAGE_KEY = `selfcond ${location.pathname}`;
const panes = ["plain", "conditioned"].map(id => new Pane($(id))), [plain, conditioned] = panes;

let model, concepts = new Map(), problems = new Map(), serverProblem = "";
// The page suggests the chat mode, the shading and k only until the user has chosen them. Each table has its own k.
let choices = { chat: null, shade: null, lastK: DEFAULT_K, k: new Map() };
let suggestedFor = "", retriedFor = "", sentKey = "";
let hasRun = false, loads = 0, loading = 0;

const isTable = id => concepts.get(id)?.object === "concept";
const isCondition = id => concepts.get(id)?.object === "condition";
const canShade = id => isTable(id) || concepts.get(id)?.has_detector;
const tunedK = id => concepts.get(id)?.tuned[$("chat").checked ? "chat" : "completion"];

// Text is replaced only if it differs, because a screen reader announces each change.
function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

// Options are replaced only if they differ, because replacing them closes an open list.
function offer(select, options, value) {
  const described = list => JSON.stringify([...list].map(option => [option.value, option.text]));
  if (described(select.options) !== described(options)) select.replaceChildren(...options);
  if (select.value !== value) select.value = value;
}

function showModel(card) {
  $("chat").disabled = !card.chat;
  $("chat").checked = card.chat && (choices.chat ?? true);
  $("chat-field").title = card.chat ? "" : "This model has no chat template.";
  if (!model && +$("tokens").value > card.max_tokens) $("tokens").value = card.max_tokens;
  $("tokens").max = card.max_tokens;
  setText("model", $("model").title = card.id);
  model = card;
}

function showConcepts({ data, unusable }) {
  concepts = new Map(data.map(concept => [concept.id, concept]));
  problems = new Map(unusable.map(({ id, problem }) => [id, problem]));
  const chosen = $("concept").value || (data[0]?.id ?? "");
  const off = (id, why) => Object.assign(new Option(`${id} (${why})`, id), { disabled: true });
  const options = [...data.map(({ id }) => new Option(id, id)), ...unusable.map(({ id }) => off(id, "unusable"))];
  // A chosen file that has gone stays chosen, so that no other file takes its place unnoticed.
  if (chosen && !concepts.has(chosen) && !problems.has(chosen)) options.push(off(chosen, "removed"));
  offer($("concept"), options, chosen);
  if ($("unusable").textContent !== [...problems.values()].join("")) {
    const item = textContent => Object.assign(document.createElement("li"), { textContent });
    $("unusable").replaceChildren(...[...problems.values()].map(item));
  }
}

function showShade() {
  const before = $("shade").value, detectors = [...concepts.keys()].filter(canShade);
  const shade = [choices.shade, $("concept").value].find(id => id === "" || canShade(id)) ?? "";
  offer($("shade"), [new Option("nothing", ""), ...detectors.map(id => new Option(id, id))], shade);
  if (shade !== before) for (const pane of panes) pane.shade();
}

function showK() {
  const id = $("concept").value, field = $("k"), slider = $("slider");
  if (!concepts.has(id)) return;
  const basis = JSON.stringify([id, isTable(id), $("chat").checked]), isNew = basis !== suggestedFor;
  suggestedFor = basis;
  field.disabled = slider.disabled = !isTable(id);
  if (field.disabled) {
    field.value = "";
    slider.value = 0;
    return;
  }
  // A k that has produced the text on the page stays, even if the table is tuned in the meantime.
  const { units } = concepts.get(id), suggested = hasRun && !isNew ? +field.value : tunedK(id) ?? choices.lastK;
  const k = choices.k.get(id) ?? String(Math.min(suggested, units));
  if (field.value !== k) field.value = k;
  field.max = units;
  slider.max = Math.min(isNew || +k > +slider.max ? Math.max(SLIDER_MAX, 2 * k) : Math.max(SLIDER_MAX, slider.max), units);
  slider.value = +k;
}

function conceptHint() {
  const id = $("concept").value;
  if (!isCondition(id)) return tunedK(id) === undefined ? "" : `Tuning chose k = ${tunedK(id)} for this table.`;
  const shading = canShade(id) ? "" : " It has no detector of its own to shade the texts.";
  return `This is a saved condition, so it takes a strength but no k.${shading}`;
}

// Brings every control that depends on another control up to date.
function showControls() {
  showShade();
  showK();
  setText("strength-shown", $("strength").value);
  setText("hint", conceptHint());
}

function conceptProblem() {
  const id = $("concept").value;
  if (!model || concepts.has(id)) return "";
  if (!id) return "The folder holds no usable table or condition yet. Make one with selfcond steer or selfcond experts.";
  return problems.get(id) ?? `${id} is no longer in the server's folder. Choose another concept.`;
}

const invalidFields = () => NUMBER_FIELDS.map($).filter(field => !field.checkValidity());

function fieldProblem(field) {
  const name = field.labels[0].textContent.trim(), kind = field.step === "any" ? "a number" : "a whole number";
  const range = field.max ? `from ${field.min} to ${field.max}` : `of at least ${field.min}`;
  return `${name} must be ${kind} ${range}.`;
}

function showProblems() {
  const fields = invalidFields().map(fieldProblem);
  if (fields.length && hasRun) fields.push("The texts are not updated until this is corrected.");
  setText("notice", [serverProblem || conceptProblem(), ...fields].filter(Boolean).join(" "));
}

// Reads the server's model and folder, and resolves to whether the server answered.
async function load() {
  const own = ++loads;
  loading++;
  sentKey = $("key").value;
  try {
    const [models, listing] = await Promise.all([ask("v1/models"), ask("v1/concepts")]);
    if (own === loads || !model) {
      serverProblem = "";
      showModel(models.data[0]);
      showConcepts(listing);
      showControls();
    }
    return true;
  } catch (error) {
    if (own === loads) serverProblem = error.message;
    retriedFor = "";
    return false;
  } finally {
    loading--;
    showProblems();
  }
}

// Writes each text that does not match the form. With `afresh`, it writes both.
function show(afresh) {
  const prompt = $("prompt").value, concept = $("concept").value, strength = +$("strength").value;
  const write = (pane, request) => (afresh || pane.asked !== JSON.stringify(request)) && pane.write(request);
  const body = {
    model: model.id,
    ...($("chat").checked ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: +$("tokens").value, temperature: +$("temperature").value, top_k: +$("top-k").value, seed: +$("seed").value,
  };
  write(plain, body);
  const own = Object.entries({ ...(isTable(concept) && { k: +$("k").value }), ...(strength !== 1 && { strength }) });
  const problem = conceptProblem(), title = [concept, ...own.map(pair => pair.join(" = "))].join(", ");
  conditioned.part("h2").textContent = problem ? "Conditioned" : title;
  if (!problem) return write(conditioned, { ...body, condition: { concept, ...Object.fromEntries(own) } });
  conditioned.clear();
  conditioned.say(problem, new Error(problem));
}

// A failed request is sent once more when the server answers, and again whenever the server or its folder changes.
// A request that found the server unavailable is sent until it gets through.
async function poll() {
  if (!await load() || invalidFields().length) return;
  const state = JSON.stringify([model, [...concepts]]);
  const errors = panes.flatMap(pane => [pane.error, pane.shadingError]).filter(Boolean);
  if (!errors.some(error => state !== retriedFor || error instanceof Unavailable)) return;
  retriedFor = state;
  if (panes.some(pane => pane.error)) show(false);
  for (const pane of panes) if (pane.shadingError) pane.shade();
}

$("form").onsubmit = async event => {
  event.preventDefault();
  // The limits may have changed, so the fields are checked only after the limits are read.
  if (!await load() || invalidFields().length) {
    invalidFields()[0]?.focus();
    return $("notice").scrollIntoView({ block: "nearest" });
  }
  hasRun = true;
  retriedFor = "";
  show(true);
  conditioned.element.scrollIntoView({ block: "nearest" });
};

$("form").oninput = ({ target: { id, value, checked } }) => {
  if (id === "chat") choices.chat = checked;
  if (id === "shade") choices.shade = value;
  if (id === "concept") choices.shade &&= null;  // The shading follows the concept, unless it was turned off.
  if (id === "k" || id === "slider") {
    choices.k.set($("concept").value, value);
    if (id === "slider") $("k").value = value;
    else $("slider").value = +value;
    if ($("k").checkValidity()) choices.lastK = +value;
  }
  if (id === "key") serverProblem = "";
  else if (id !== "shade") for (const pane of panes) if (pane.error) pane.say("Press Generate to try again.");
  showControls();
  if (!invalidFields().length) showProblems();  // A field that is still being typed is not called wrong.
};

// Once there is text, a change shows its effect at once.
$("form").onchange = ({ target: { id } }) => {
  retriedFor = "";
  showProblems();
  if (id === "key") poll();
  else if (id === "shade") for (const pane of panes) pane.shade();
  else if (id !== "prompt" && hasRun && !invalidFields().length) show(false);
};

// The page restores the form after Back itself, because a browser restores only some fields and reports none.
function saveForm() {
  const fields = Object.fromEntries(SAVED_FIELDS.map(id => [id, $(id).value]));
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ fields, choices: { ...choices, k: [...choices.k] } }));
}

function restoreForm() {
  const saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  if (!saved || performance.getEntriesByType("navigation")[0]?.type === "navigate") return;
  $("concept").append(new Option(saved.fields.concept, saved.fields.concept));
  for (const id of SAVED_FIELDS) $(id).value = saved.fields[id];
  choices = { ...saved.choices, k: new Map(saved.choices.k) };
  showControls();
}

try {
  restoreForm();
  window.onpagehide = saveForm;
} catch {
  // The browser forbids storage, so the form starts from its defaults.
}

// The page never gets shorter than the part in view. Otherwise clearing a text would move the form under the mouse.
window.onscroll = () => {
  const root = document.documentElement;
  root.style.minHeight = `${Math.min(scrollY + root.clientHeight, root.scrollHeight)}px`;
};
window.onfocus = poll;
setInterval(() => {
  const isTypingKey = document.activeElement === $("key") && $("key").value !== sentKey;  // Half a key is a wrong key.
  if (!document.hidden && !loading && !isTypingKey) poll();
}, REFRESH_MS);
load();
