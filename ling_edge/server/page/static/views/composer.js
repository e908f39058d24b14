// The box in which the user writes, with its buttons to send and to stop.

import { THIS_TAB, readValue, writeValue } from "../state/stored.js";
import { byId } from "./dom.js";
import { focusForTyping, isKey, submitOnEnter } from "./keyboard.js";

export class Composer {
  #draft = byId("draft");
  #running = false;

  constructor({ send, stop }) {
    this.#draft.value ||= readValue(THIS_TAB, "draft");
    this.#draft.oninput = () => writeValue(THIS_TAB, "draft", this.#draft.value);
    submitOnEnter(this.#draft);
    this.#draft.form.onsubmit = (event) => {
      event.preventDefault();
      const text = this.#draft.value;
      if (this.#running || !text.trim()) return;
      this.#draft.value = "";
      writeValue(THIS_TAB, "draft", "");
      send(text);
    };
    byId("stop").onclick = (event) => {
      // The button takes the place of Send, so a double click on Send would end the reply that it began.
      if (event.detail > 1) return;
      stop();
      this.focus();
    };
    document.addEventListener("keydown", (event) => {
      if (isKey(event, "Escape") && !document.querySelector(":modal, :popover-open")) stop();
    });
  }

  show(running) {
    this.#running = running;
    const [shown, hidden] = (running ? ["stop", "send"] : ["send", "stop"]).map(byId);
    shown.hidden = false;
    if (document.activeElement === hidden) shown.focus();
    hidden.hidden = true;
  }

  focus() {
    focusForTyping(this.#draft);
  }
}
