// The thinking switch, the system prompt and the theme. An empty value means that the user has not chosen.

import { EVERY_TAB, readValue, writeValue } from "../state/stored.js";
import { byId } from "./dom.js";

const CONTROLS = ["thinking", "system-prompt", "theme"].map(byId);

function apply() {
  document.documentElement.dataset.theme = byId("theme").value;
  byId("system-prompt-mark").hidden = !byId("system-prompt").value.trim();
}

function restore(control) {
  control.value = readValue(EVERY_TAB, control.id);
  apply();
}

export function setUpSettings() {
  for (const control of CONTROLS) {
    restore(control);
    control.oninput = () => {
      writeValue(EVERY_TAB, control.id, control.value);
      apply();
    };
    // This is how a change in another tab arrives.
    addEventListener("storage", ({ key }) => {
      if (key?.endsWith(`.${control.id}`)) restore(control);
    });
  }
  byId("open-settings").onclick = () => byId("settings-dialog").showModal();
}

export function chatSettings() {
  return { thinking: byId("thinking").value, systemPrompt: byId("system-prompt").value };
}
