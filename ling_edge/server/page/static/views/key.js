// Asks for the API key, and keeps it until the tab closes or, if the user wishes, for good.

import { EVERY_TAB, THIS_TAB, readValue, writeValue } from "../state/stored.js";
import { askWith, byId } from "./dom.js";

export class KeyPrompt {
  value = readValue(THIS_TAB, "key") || readValue(EVERY_TAB, "key");
  #asking = null;

  constructor() {
    byId("key-cancel").onclick = () => byId("key-dialog").close();
  }

  /** Resolves to whether there is a key to try after `refused`. Requests that it failed share one question. */
  async replace(refused) {
    if (this.value !== refused) return true;
    this.#asking ??= this.#ask().finally(() => (this.#asking = null));
    return this.#asking;
  }

  async #ask() {
    byId("key-refused").hidden = !this.value;
    byId("key").value = "";
    if (!(await askWith(byId("key-dialog")))) return false;
    this.value = byId("key").value.trim();
    writeValue(THIS_TAB, "key", this.value);
    writeValue(EVERY_TAB, "key", byId("remember-key").checked ? this.value : "");
    return true;
  }
}
