// Follows the server's state, and holds requests back until it has its model and the page has its key.

import { fetchHealth, fetchModelName, streamChat } from "./api.js";

const POLL_MILLISECONDS = 1000;

/** A connection fires "change" when its `health` or its `modelName` may have changed. */
export class Connection extends EventTarget {
  health = { status: "ok" };
  modelName = "";
  #key;
  #poll;

  /** `key` is the page's KeyPrompt. */
  constructor(key) {
    super();
    this.#key = key;
  }

  /** Checks on the server, and keeps checking until it is well. */
  async check() {
    this.health = await fetchHealth();
    this.dispatchEvent(new Event("change"));
    clearTimeout(this.#poll);
    if (this.health.status === "ok") this.#learnModelName();
    else this.#poll = setTimeout(() => this.check(), POLL_MILLISECONDS);
  }

  /** Yields the chunks of a chat completion. */
  async *chat(body, signal) {
    while (true) {
      await this.#untilLoaded(signal);
      const key = this.#key.value;
      try {
        yield* streamChat(body, key, signal);
        if (!this.modelName) this.#learnModelName();
        return;
      } catch (error) {
        signal.throwIfAborted();
        if (!(await this.#recover(error, key))) throw error;
      }
    }
  }

  /** Returns whether the request that failed with this error should be sent again. */
  async #recover(error, key) {
    if (error.status === 401) return this.#key.replace(key);
    if (error.status < 500) return false;
    await this.check();
    return error.status === 503 && this.health.status === "loading";
  }

  async #untilLoaded(signal) {
    while (this.health.status === "loading" && !signal.aborted) {
      const { promise, resolve } = Promise.withResolvers();
      this.addEventListener("change", resolve, { once: true });
      signal.addEventListener("abort", resolve);
      await promise;
      signal.removeEventListener("abort", resolve);
    }
  }

  async #learnModelName() {
    const key = this.#key.value;
    try {
      this.modelName = await fetchModelName(key);
      this.dispatchEvent(new Event("change"));
    } catch (error) {
      // Any other error is shown when the user sends a message, which meets it too.
      if (error.status === 401 && (await this.#key.replace(key))) await this.#learnModelName();
    }
  }
}
