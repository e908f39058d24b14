// Joins the page's parts. The address names the conversation on show, so reloading, Back and new tabs all work.

import { Connection } from "./server/connection.js";
import { Conversation } from "./state/conversation.js";
import { Library } from "./state/library.js";
import { Replies } from "./state/replies.js";
import { storedValues } from "./state/stored.js";
import { Composer } from "./views/composer.js";
import { announce, byId, setText } from "./views/dom.js";
import { KeyPrompt } from "./views/key.js";
import { showHealth, showNotice, showStorageError } from "./views/notices.js";
import { paced } from "./views/pacing.js";
import { chatSettings, setUpSettings } from "./views/settings.js";
import { Sidebar } from "./views/sidebar.js";
import { Transcript } from "./views/transcript.js";

setUpSettings();
const library = new Library();
await library.load();

const connection = new Connection(new KeyPrompt());
const replies = new Replies(connection, library);
const transcript = new Transcript({ retry, edit, select });
const composer = new Composer({ send, stop: () => replies.stop(current.id) });
const sidebar = new Sidebar(deleteConversation);
let current;

function drawConversation() {
  const running = replies.runningIn(current);
  transcript.show(current, running);
  composer.show(Boolean(running));
}

function drawAll() {
  drawConversation();
  sidebar.show(library.conversations, current);
  showStorageError(library.storageError);
  document.title = current.title ? `${current.title} · ling-edge` : "ling-edge";
}

function openAddressed() {
  current = library.find(location.hash.slice(1)) ?? new Conversation();
  showNotice("");
  drawAll();
  transcript.follow();
  composer.focus();
}

function openNew() {
  history.replaceState(null, "", "#");
  openAddressed();
}

function answer(question) {
  replies.start(current, question, chatSettings());
  announce("Ling is replying.");
  showNotice("");
  drawAll();
  transcript.follow();
  composer.focus();
}

function ask(parent, text) {
  const question = current.add(parent, { role: "user", content: text });
  library.save(current, question);
  history.replaceState(null, "", `#${current.id}`);
  answer(question);
}

function send(text) {
  current.dropEmptyReplies();
  ask(current.branch.at(-1), text);
}

function edit(question, text) {
  if (replies.runningIn(current)) return;
  current.dropEmptyReplies();
  ask(current.parentOf(question), text);
}

function retry(message) {
  const question = message.role === "user" ? message : current.parentOf(message);
  current.dropEmptyReplies();
  answer(question);
}

function select(message, button) {
  current.select(message);
  drawConversation();
  transcript.focus(message, button);
}

function deleteConversation(conversation) {
  if (conversation === current) openNew();
  library.delete(conversation.id);
}

library.addEventListener("change", drawAll);
library.addEventListener("delete", ({ detail: id }) => {
  if (id !== current.id) return;
  openNew();
  showNotice("The conversation was deleted in another tab.");
});
replies.addEventListener("change", paced(drawConversation));
replies.addEventListener("end", ({ detail: reply }) => {
  drawAll();
  announce(transcript.spokenText(reply));
});
connection.addEventListener("change", () => {
  showHealth(connection.health);
  setText(byId("model-name"), connection.modelName || "ling-edge");
});
storedValues.addEventListener("error", () => {
  showNotice("The browser's storage is full or blocked, so your draft and settings last only until you reload.");
});
addEventListener("hashchange", openAddressed);
addEventListener("beforeunload", (event) => {
  if (replies.anyRunning || library.hasUnsaved) event.preventDefault();
});

openAddressed();
connection.check();
