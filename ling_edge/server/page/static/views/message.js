// Shows one message and its buttons.

import { MarkdownView } from "../markdown/view.js";
import { copy } from "./clipboard.js";
import { fromTemplate, setText } from "./dom.js";
import { isKey, submitOnEnter } from "./keyboard.js";

const ENDINGS = {
  stopped: "Stopped.",
  length: "The reply was cut off by the server's token limit or the end of the context.",
};
const UNFINISHED = "This reply is unfinished. Another tab is writing it, or the page was closed.";
const OVERFLOW_REMEDY = "Edit the message to shorten it, or start a new chat.";

function speedOf({ usage, timings }) {
  const parts = [];
  if (timings?.predicted_per_second) parts.push(`${timings.predicted_per_second.toFixed(1)} tokens/s`);
  if (usage) parts.push(`${usage.completion_tokens.toLocaleString()} written`);
  if (usage) parts.push(`${usage.prompt_tokens.toLocaleString()} in prompt`);
  return parts.join(" · ");
}

function explain({ message, code }) {
  return code === "context_length_exceeded" ? `${message}\n${OVERFLOW_REMEDY}` : message;
}

/**
 * This has what questions and replies share. `actions` has `retry(message)`, `edit(message, text)` and
 * `select(message, button)`. `update` takes the message's `versions`, any `running` reply, and whether it `isLast`.
 */
class MessageView {
  #versions = [];

  constructor(template, message, actions) {
    this.message = message;
    this.element = fromTemplate(template);
    this.part(".actions").prepend(fromTemplate("versions-template"));
    this.part(".previous").onclick = () => actions.select(this.#versionAt(-1), ".previous");
    this.part(".next").onclick = () => actions.select(this.#versionAt(1), ".next");
    this.part(".retry").onclick = () => actions.retry(message);
    this.part(".copy").onclick = ({ currentTarget }) => copy(message.content, currentTarget);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  update({ versions, running }) {
    this.#versions = versions;
    this.part(".versions").hidden = versions.length < 2;
    setText(this.part(".position"), `${versions.indexOf(this.message) + 1} / ${versions.length}`);
    for (const button of this.element.querySelectorAll(".when-idle")) button.disabled = Boolean(running);
  }

  #versionAt(offset) {
    return this.#versions.at((this.#versions.indexOf(this.message) + offset) % this.#versions.length);
  }
}

export class QuestionView extends MessageView {
  constructor(message, actions) {
    super("question-template", message, actions);
    this.part(".text").textContent = message.content;
    const textarea = this.part("textarea");
    submitOnEnter(textarea);
    this.part(".edit").onclick = () => this.#setEditing(true);
    this.part(".cancel").onclick = () => this.#setEditing(false);
    this.part("form").onkeydown = (event) => {
      if (!isKey(event, "Escape")) return;
      event.stopPropagation();
      this.#setEditing(false);
    };
    this.part("form").onsubmit = (event) => {
      event.preventDefault();
      if (textarea.value.trim()) actions.edit(message, textarea.value);
    };
  }

  update(state) {
    super.update(state);
    this.part(".retry").hidden = !state.isLast;
  }

  #setEditing(editing) {
    this.element.classList.toggle("editing", editing);
    this.part("textarea").value = this.message.content;
    this.part(editing ? "textarea" : ".edit").focus();
  }
}

export class ReplyView extends MessageView {
  #reasoning = new MarkdownView(this.part(".reasoning .markdown"));
  #answer = new MarkdownView(this.part(".answer"));
  #growing = false;
  #drawn = "";

  constructor(message, actions) {
    super("reply-template", message, actions);
    this.part(".reasoning").ontoggle = () => this.#showReasoning();
    this.element.onclick = ({ target }) => {
      if (target.matches(".copy-code")) copy(target.closest(".code").querySelector("code").textContent, target);
    };
  }

  update(state) {
    super.update(state);
    const { content, reasoning, finish, error } = this.message;
    this.#growing = state.running === this.message;
    const drawn = [content.length, reasoning.length, finish, this.#growing].join();
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;

    this.element.ariaBusy = String(this.#growing);
    this.part(".reasoning").hidden = !reasoning;
    setText(this.part("summary span"), this.#growing && !content ? "Thinking…" : "Reasoning");
    this.#showReasoning();
    this.#answer.show(content, this.#growing);
    this.part(".copy").hidden = !content;
    setText(this.part(".ending"), this.#ending());
    setText(this.part(".error"), error ? explain(error) : "");
    setText(this.part(".speed"), speedOf(this.message));
  }

  #ending() {
    const { content, finish } = this.message;
    if (this.#growing) return "";
    if (finish === "stop" && !content) return "The model gave no answer.";
    return finish ? (ENDINGS[finish] ?? "") : UNFINISHED;
  }

  /** Reasoning is long and seldom read, so it is parsed only while it is unfolded. */
  #showReasoning() {
    const { content, reasoning } = this.message;
    if (this.part(".reasoning").open) this.#reasoning.show(reasoning, this.#growing && !content);
  }
}
