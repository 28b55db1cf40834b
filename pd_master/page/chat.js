import { chat } from "./api.js";
import { colourOf } from "./colours.js";
import { byId, count, element, legendEntry } from "./dom.js";

const [log, question, send] = ["messages", "question", "send"].map(byId);
let history = [];
let answering = null; // aborts the answer that is being written

export function startChat() {
  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    if (answering) answering.abort();
    else ask();
  });
  question.addEventListener("keydown", (event) => {
    if (event.key === "Escape") answering?.abort();
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      if (!answering) ask();
    }
  });
  byId("clear").addEventListener("click", () => {
    answering?.abort();
    history = [];
    log.replaceChildren();
    question.focus();
  });
}

async function ask() {
  const message = { role: "user", content: question.value };
  if (!message.content.trim()) return;
  const [conversation, answer] = [history, new Answer()];
  question.value = "";
  log.append(element("p", { className: "user" }, message.content), answer.view);
  log.scrollTop = log.scrollHeight;
  setAnswering(new AbortController());
  try {
    for await (const choice of chat([...conversation, message], answering.signal)) following(() => answer.add(choice));
  } catch (error) {
    if (error.name !== "AbortError") {
      following(() => answer.view.append(element("p", { className: "problem" }, error.message)));
      if (!answer.text) question.value ||= message.content;
    }
  }
  if (answer.text) conversation.push(message, { role: "assistant", content: answer.text });
  setAnswering(null);
}

function setAnswering(controller) {
  answering = controller;
  send.textContent = controller ? "Stop" : "Send";
  log.ariaBusy = String(controller !== null);
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

class Answer {
  text = "";
  #words = element("p", { className: "words" });
  #authors = element("ul", { className: "legend" });
  #tokens = new Map(); // by node
  view = element("div", { className: "answer" }, this.#words, this.#authors);

  add({ delta, node_ids: [node] }) {
    if (node === undefined) return;
    this.#write(delta.reasoning_content, "reasoning", node);
    this.#write(delta.content, "", node);
    this.text += delta.content ?? "";
    this.#tokens.set(node, (this.#tokens.get(node) ?? 0) + 1);
    const entries = [...this.#tokens].map(([id, tokens]) => legendEntry(`${id} × ${count(tokens)}`, colourOf(id)));
    this.#authors.replaceChildren(...entries);
  }

  #write(text, className, node) {
    if (!text) return;
    const last = this.#words.lastChild;
    if (last?.title === node && last.className === className) last.firstChild.appendData(text);
    else this.#words.append(element("span", { className, title: node, style: { "--colour": colourOf(node) } }, text));
  }
}
