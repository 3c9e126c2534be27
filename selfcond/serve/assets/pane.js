// A pane shows one of the two texts, with its request and its shading.

const PROMPT_SHOWN = 300;  // This many characters of the prompt's end are shown.

class Pane {
  constructor(element) {
    element.append($("pane").content.cloneNode(true));
    this.element = element;
    this.part = selector => element.querySelector(selector);
    this.writing = this.shading = new AbortController();
    this.asked = null;  // This is the request that is under way or done.
    this.written = null;  // This is its text, once the text has ended.
    this.error = this.shadingError = null;
    this.part("button").onclick = () => {
      getSelection().selectAllChildren(this.part("pre"));  // A page that is not on HTTPS has no clipboard.
      navigator.clipboard?.writeText(this.part("pre").textContent).catch(() => {});
    };
  }

  say(words, error = null) {
    this.error = error;
    this.part("small").textContent = words;
    this.part("small").className = error ? "failed" : "";
  }

  clear() {
    this.writing.abort();  // This frees the request's row on the server.
    this.shading.abort();
    this.asked = this.written = this.shadingError = null;
    for (const part of [".prompt", ".reasoning", ".text", ".score"]) this.part(part).textContent = "";
    this.part("details").hidden = true;
  }

  async write(body) {
    this.clear();
    const { signal } = this.writing = new AbortController();
    const path = body.messages ? "v1/chat/completions" : "v1/completions", prompt = [...body.prompt ?? ""];
    this.asked = JSON.stringify(body);
    this.part(".prompt").textContent = (prompt.length > PROMPT_SHOWN ? "…" : "") + prompt.slice(-PROMPT_SHOWN).join("");
    this.part("pre").textContent = asCommand(path, body);
    this.part("details").hidden = false;
    this.say("Writing…");
    const add = ({ text, delta, finish_reason: finish }) => {
      this.part(".text").append(text ?? delta.content);
      if (delta?.reasoning) this.part(".reasoning").append(delta.reasoning);
      const isReasoning = this.part(".reasoning").textContent && !this.part(".text").textContent;
      const length = isReasoning ? "Ended at the limit before the answer began. Raise Tokens." : "Ended at the limit";
      this.say({ stop: "Ended", length }[finish] ?? "Writing…");
    };
    try {
      await stream(path, body, signal, add, () => this.say("The server is busy. Still waiting…"));
      this.written = this.part(".text").textContent;
      this.shade();
    } catch (error) {
      if (signal.aborted) return;
      this.asked = null;
      this.say(error.message, error);
    }
  }

  async shade() {
    this.shading.abort();
    this.shadingError = null;
    if (!this.written) return;
    const { signal } = this.shading = new AbortController(), concept = $("shade").value;
    const text = this.part(".text"), note = this.part(".score");
    text.textContent = this.written;
    note.textContent = "";
    if (!concept) return;
    try {
      const [found] = (await ask("v1/score", { concept, input: this.written, by_token: true }, signal)).data;
      const spans = found.tokens.map((token, i) => {
        const span = document.createElement("span"), score = found.token_scores[concept][i] ?? 0;
        span.style.setProperty("--level", `${100 * Math.max(0, Math.min(score, 1))}%`);
        return Object.assign(span, { textContent: token, title: score.toFixed(2) });
      });
      const spelled = found.tokens.join("");
      if (this.written.startsWith(spelled)) text.replaceChildren(...spans, this.written.slice(spelled.length));
      const score = found.scores[concept]?.toFixed(2) ?? "none";
      note.textContent = `Score for ${concept}: ${score} (near 0 for a negative, and near 1 for a positive)`;
    } catch (error) {
      if (signal.aborted) return;
      this.shadingError = error;
      note.textContent = `The text could not be shaded. ${error.message}`;
    }
  }
}
