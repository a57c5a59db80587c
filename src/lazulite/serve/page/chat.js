import { chatChunks, chatModels } from "./api.js";
import { copyButton, element, quietButton } from "./elements.js";
import { markdown } from "./markdown.js";
import * as storage from "./storage.js";

const byId = (id) => document.getElementById(id);
const log = byId("messages");

let conversation;
// Set while a reply is coming.
let stopper = null;

// Showing

function showError(error) {
  byId("error").hidden = !error;
  // fetch says no more than that it failed.
  byId("error").textContent = error instanceof TypeError ? "The server cannot be reached." : error?.message;
  if (error?.status === 401) byId("settings-dialog").showModal();
}

function figures({ model, tokens, rate, ending }) {
  const speed = rate && `${rate.toFixed(1)} tokens/s`;
  return [model, tokens && `${tokens} tokens`, speed, ending].filter(Boolean).join(" · ");
}

function messageView(message, isLast) {
  const view = element("article", { className: message.role, dir: "auto" });
  if (message.role === "user") {
    view.append(message.content);
    return view;
  }
  if (message.reasoning) {
    const summary = element("summary", {}, ["Reasoning"]);
    view.append(element("details", { open: !message.content }, [summary, message.reasoning]));
  }
  const footer = element("footer", { className: "note" }, [figures(message)]);
  if (!stopper) footer.append(copyButton(message.content));
  if (!stopper && isLast) footer.append(quietButton("Again", answerAgain));
  view.append(element("div", { className: "content" }, markdown(message.content)), footer);
  return view;
}

// The log follows a reply only while the reader has not scrolled up.
function keepingPlace(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function showConversation() {
  const { messages } = conversation;
  keepingPlace(() => log.replaceChildren(...messages.map((m) => messageView(m, m === messages.at(-1)))));
  byId("send").hidden = Boolean(stopper);
  byId("stop").hidden = !stopper;
  showHistory();
}

function showHistory() {
  const entry = (saved) => {
    const title = quietButton(saved.messages[0].content.slice(0, 80), () => open(saved));
    title.classList.add("title");
    const remove = quietButton("×", () => discard(saved));
    remove.ariaLabel = "Delete this conversation";
    return element("li", { ariaCurrent: saved.id === conversation.id || null }, [title, remove]);
  };
  byId("history").replaceChildren(...storage.conversations().map(entry));
}

// Conversations

function open(saved) {
  stopper?.abort();
  stopper = null;
  if (saved?.id !== conversation?.id || !saved) {
    conversation = saved ?? { id: `${Date.now()}-${Math.random()}`, messages: [] };
  }
  byId("sidebar").classList.remove("open");
  showError(null);
  showConversation();
  log.scrollTop = log.scrollHeight;
  byId("prompt").focus();
}

function discard(saved) {
  if (!confirm("Delete this conversation?")) return;
  if (saved.id === conversation.id) {
    conversation.messages = [];
    open();
  }
  storage.deleteConversation(saved);
  showHistory();
}

function save(changed) {
  try {
    if (changed.messages.length) storage.saveConversation(changed);
    else storage.deleteConversation(changed);
  } catch {
    showError(new Error("The browser has no room to keep this conversation. Delete an older one."));
  }
}

// Replies

function requestFor(messages) {
  const { system, model, ...numbers } = storage.settings();
  const given = Object.entries(numbers).filter(([, text]) => text !== "");
  const turns = messages.map(({ role, content }) => ({ role, content }));
  return {
    model: byId("model").value,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    ...Object.fromEntries(given.map(([name, text]) => [name, Number(text)])),
  };
}

async function fill(reply, request, signal) {
  let firstAt = null;
  let frame = null;
  const redraw = () => {
    frame = null;
    if (!signal.aborted) keepingPlace(() => log.lastChild.replaceWith(messageView(reply, true)));
  };
  try {
    for await (const { choices, usage } of chatChunks(request, storage.apiKey(), signal)) {
      const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
      reply.content += content ?? "";
      reply.reasoning += reasoning ?? "";
      // A chunk is about a token. The exact count comes last.
      reply.tokens = usage?.completion_tokens ?? reply.tokens + (content || reasoning ? 1 : 0);
      if (reply.tokens) firstAt ??= performance.now();
      const seconds = (performance.now() - firstAt) / 1000;
      if (reply.tokens > 1 && seconds > 0) reply.rate = (reply.tokens - 1) / seconds;
      if (choices[0]?.finish_reason === "length") reply.ending = "cut off at the limit";
      frame ??= requestAnimationFrame(redraw);
    }
  } finally {
    cancelAnimationFrame(frame);
  }
}

// Adds a reply to the conversation. If none of it comes, `undo` puts things back.
async function answer(undo) {
  const own = conversation;
  const request = requestFor(own.messages);
  const reply = { role: "assistant", content: "", reasoning: "", tokens: 0, model: request.model };
  const control = (stopper = new AbortController());
  showError(null);
  own.messages.push(reply);
  save(own);
  showConversation();
  log.scrollTop = log.scrollHeight;
  try {
    await fill(reply, request, control.signal);
  } catch (error) {
    reply.ending = control.signal.aborted ? "stopped" : "broken off";
    if (!control.signal.aborted) showError(error);
    if (!reply.tokens && own.messages.pop()) undo(own.messages);
  }
  if (stopper === control) stopper = null;
  save(own);
  showConversation();
}

function send(event) {
  event.preventDefault();
  const box = byId("prompt");
  const content = box.value;
  if (stopper || !content.trim()) return;
  box.value = "";
  conversation.messages.push({ role: "user", content });
  answer((messages) => {
    messages.pop();
    box.value = [content, box.value].filter(Boolean).join("\n");
  });
}

function answerAgain() {
  const former = conversation.messages.pop();
  answer((messages) => messages.push(former));
}

// Settings

async function loadModels() {
  try {
    const names = await chatModels(storage.apiKey());
    const chosen = storage.settings().model;
    byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
    showError(names.length ? null : new Error("This server has no model that generates text."));
  } catch (error) {
    showError(error);
  }
}

function showSettings() {
  const values = storage.settings();
  for (const field of byId("settings").querySelectorAll("[name]")) field.value = values[field.name] ?? "";
  byId("api-key").value = storage.apiKey();
}

const changeSettings = (changes) => storage.saveSettings({ ...storage.settings(), ...changes });

byId("settings").onsubmit = (event) => {
  event.preventDefault();
  changeSettings(Object.fromEntries(new FormData(event.target)));
  storage.saveApiKey(byId("api-key").value.trim());
  byId("settings-dialog").close();
  loadModels();
};
byId("settings-dialog").oncancel = showSettings;
byId("show-settings").onclick = () => byId("settings-dialog").showModal();
byId("show-history").onclick = () => byId("sidebar").classList.toggle("open");
byId("model").onchange = (event) => changeSettings({ model: event.target.value });
byId("new-chat").onclick = () => open();
byId("stop").onclick = () => stopper?.abort();
byId("composer").onsubmit = send;
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
};
// A reply that is still coming is kept as far as it came.
addEventListener("pagehide", () => stopper && save(conversation));
addEventListener("storage", showHistory);

showSettings();
open();
loadModels();
