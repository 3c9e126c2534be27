// These functions call the server. Every failure becomes an Error whose message a user can act on.

const $ = id => document.getElementById(id);
// After this much silence, the page checks the server's health. The check gets the same time to answer.
const QUIET_MS = 5000;
const NOT_OURS = "is not from selfcond. Check the server, and any proxy or login in front of it.";

// A request that fails with such an error has cost the server nothing, so it can be repeated freely.
class Unavailable extends Error {}

// Runs work(signal, alive), and gives up once the server has gone silent and also fails its health check.
async function patiently(work, stop = new AbortController().signal, onBusy = () => {}) {
  const hung = new AbortController();
  let timer, round = 0;
  const alive = () => {
    clearTimeout(timer);
    const own = ++round;
    timer = setTimeout(async () => {
      const health = await fetch("health", { signal: AbortSignal.timeout(QUIET_MS) }).catch(() => null);
      if (own !== round) return;
      if (!health?.ok) return hung.abort();
      onBusy();
      alive();
    }, QUIET_MS);
  };
  alive();
  try {
    return await work(AbortSignal.any([stop, hung.signal]), alive);
  } catch (error) {
    if (hung.signal.aborted) throw new Error("The server does not answer. Check its log, and try again.");
    if (error instanceof SyntaxError) throw new Error(`The answer ${NOT_OURS}`);
    if (error instanceof TypeError) throw new Unavailable("The server cannot be reached. Check that it is running.");
    throw error;
  } finally {
    round++;
    clearTimeout(timer);
  }
}

async function send(path, body, signal) {
  const key = $("key").value.trim(), wrongKey = new Error("That API key is wrong. Enter this server's key.");
  if (!/^[ -~]*$/.test(key)) throw wrongKey;  // No header can hold such a key.
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (!error?.message) throw new Error(`The answer, with status ${response.status}, ${NOT_OURS}`);
  if ([429, 503].includes(response.status)) throw new Unavailable(error.message);
  if (response.status !== 401) throw new Error(error.message);
  $("key-field").hidden = false;
  throw key ? wrongKey : new Error("Enter this server's API key.");
}

const ask = (path, body, stop) => patiently(async signal => {
  const answer = await (await send(path, body, signal)).json();
  if (!Array.isArray(answer?.data)) throw new SyntaxError();
  return answer;
}, stop);

const stream = (path, body, stop, onChoice, onBusy) => patiently(async (signal, alive) => {
  const response = await send(path, { ...body, stream: true }, signal);
  if (!response.headers.get("content-type")?.startsWith("text/event-stream")) throw new SyntaxError();
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", part; !(part = await reader.read().catch(() => ({ done: true }))).done;) {
    signal.throwIfAborted();
    alive();
    const lines = (buffer + part.value).split(/\r?\n/);
    buffer = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {  // A proxy may add comments.
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      onChoice(event.choices[0]);
    }
  }
  throw new Error("The connection was lost before the text ended. Try again.");
}, stop, onBusy);

function asCommand(path, body) {
  const quoted = text => `'${text.replaceAll("'", "'\\''")}'`;
  const key = $("key-field").hidden ? [] : ['-H "Authorization: Bearer $SELFCOND_API_KEY"'];
  const start = `curl ${quoted(new URL(path, location.href).href)} -H 'Content-Type: application/json'`;
  return [start, ...key, `-d ${quoted(JSON.stringify(body))}`].join(" \\\n  ");
}
