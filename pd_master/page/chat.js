// The turns on screen are exactly those that the model gets. A message that got no answer goes back into the box.

import { chat } from "./api.js";
import { colourOf } from "./colours.js";
import { byId, count, element, legendEntry, update } from "./dom.js";

const CONTEXT_FULL = "This answer was cut off, because the model's context is full. Choose New chat to go on.";
const CHAT_TOO_LONG = "This conversation no longer fits the model's context. Choose New chat to go on.";
const MESSAGE_TOO_LONG = "This message does not fit the model's context. Shorten it.";
const TOO_LONG_CODES = ["context_length_exceeded", "body_too_large"];

const [log, question, send, unsent] = ["messages", "question", "send", "unsent"].map(byId);
let history = [];
let answering = null; // the AbortController of the answer that is being generated

export function startChat() {
  send.addEventListener("click", (event) => {
    if (event.detail > 1) return; // the second half of a double click would undo the first
    if (answering) answering.abort();
    else ask();
  });
  question.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      if (!answering) ask();
    }
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) answering?.abort();
  });
  byId("clear").addEventListener("click", () => {
    answering?.abort();
    history = [];
    log.replaceChildren();
    unsent.replaceChildren();
    question.focus();
  });
}

async function ask() {
  const message = { role: "user", content: question.value };
  if (!message.content.trim()) return;
  const [conversation, answer, controller] = [history, new Answer(), new AbortController()];
  const turn = element("div", { className: "turn" }, element("p", { className: "user" }, message.content), answer.view);
  question.value = "";
  unsent.replaceChildren();
  log.append(turn);
  log.scrollTop = log.scrollHeight;

  let problem = null;
  setAnswering(controller);
  try {
    for await (const choice of chat([...conversation, message], controller.signal)) following(() => answer.add(choice));
  } catch (error) {
    if (!controller.signal.aborted) problem = explain(error);
  }
  setAnswering(null);

  if (conversation !== history) return; // a new chat has begun
  if (answer.text || answer.finishReason) {
    history.push(message, { role: "assistant", content: answer.text });
    following(() => answer.end(problem));
  } else {
    turn.remove();
    question.value = [message.content, question.value].filter(Boolean).join("\n");
    if (problem) following(() => unsent.append(element("p", { className: "problem", role: "alert" }, problem)));
  }
}

function explain({ code, message }) {
  if (!TOO_LONG_CODES.includes(code)) return message;
  return history.length ? CHAT_TOO_LONG : MESSAGE_TOO_LONG;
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
  finishReason = null;
  #words = element("p", { className: "words awaited" });
  #authors = element("ul", { className: "legend" });
  #tokens = new Map(); // by node
  view = element("div", { className: "answer" }, this.#words, this.#authors);

  add({ delta, node_ids: [node], finish_reason: finishReason }) {
    this.finishReason ??= finishReason;
    if (node === undefined) return;
    this.#write(delta.reasoning_content, "reasoning", node);
    this.#write(delta.content, "", node);
    this.text += delta.content ?? "";
    this.#tokens.set(node, (this.#tokens.get(node) ?? 0) + 1);
    update(this.#authors, [...this.#tokens].map(([id, tokens]) => legendEntry(`${id} × ${count(tokens)}`, colourOf(id))));
  }

  // Adds a note on why the answer ended, unless the model stopped by itself after some text.
  end(problem) {
    const note = (className, text) => this.view.append(element("p", { className: `note ${className}` }, text));
    this.#words.classList.remove("awaited");
    if (this.finishReason === "length") note("late", CONTEXT_FULL);
    else if (!this.finishReason) note(problem ? "problem" : "", problem ?? "Stopped.");
    else if (!this.text.trim()) note("", "The model gave an empty answer.");
  }

  #write(text, className, node) {
    if (!text) return;
    const last = this.#words.lastChild;
    if (last?.title === node && last.className === className) last.firstChild.appendData(text);
    else this.#words.append(element("span", { className, title: node, style: { "--colour": colourOf(node) } }, text));
  }
}
