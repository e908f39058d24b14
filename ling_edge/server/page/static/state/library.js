// Holds all conversations, in step with the browser's storage and with other tabs.

import { Conversation } from "./conversation.js";
import { deleteConversation, readMessages, writeMessages } from "./database.js";

/** A library fires "change" after any change, and before that "delete" with the conversation's id in `detail`. */
export class Library extends EventTarget {
  storageError = null;
  #conversations = new Map();
  #unsaved = new Set(); // These messages are written again with each later change, until that succeeds.
  #writes = Promise.resolve();
  #tabs = new BroadcastChannel("ling-edge");

  constructor() {
    super();
    this.#tabs.onmessage = ({ data }) => {
      // This tab may have saved a part of a reply after the other tab deleted its conversation, so it deletes too.
      if (data.deleted) this.#delete(data.deleted);
      for (const message of data.saved ?? []) this.#conversationOf(message).merge(message);
      this.#changed();
    };
  }

  /** The conversations, the most recent first. */
  get conversations() {
    const titled = this.#conversations.values().filter((conversation) => conversation.title);
    return titled.toArray().sort((first, second) => second.updated - first.updated);
  }

  get hasUnsaved() {
    return this.#unsaved.size > 0;
  }

  find(id) {
    return this.#conversations.get(id);
  }

  async load() {
    try {
      const messages = await readMessages();
      for (const message of messages.sort((first, second) => first.created - second.created)) {
        const conversation = this.#conversationOf(message);
        conversation.merge(message);
        conversation.select(message);
      }
    } catch (error) {
      this.storageError = error;
    }
  }

  save(conversation, message) {
    this.#conversations.set(conversation.id, conversation);
    this.#write(() => this.#unsaved.add(message));
    this.#changed();
  }

  delete(id) {
    this.#tabs.postMessage({ deleted: id });
    this.#delete(id);
    this.#changed();
  }

  #delete(id) {
    this.#conversations.delete(id);
    this.dispatchEvent(new CustomEvent("delete", { detail: id }));
    this.#write(() => {
      this.#unsaved = new Set(this.#unsaved.values().filter((message) => message.conversationId !== id));
      return deleteConversation(id);
    });
  }

  /** Runs `change` after the earlier writes, and then stores whatever is unsaved. */
  #write(change) {
    this.#writes = this.#writes.then(async () => {
      try {
        await change();
        const saved = [...this.#unsaved];
        await writeMessages(saved);
        this.#tabs.postMessage({ saved });
        this.#unsaved.clear();
        this.storageError = null;
      } catch (error) {
        this.storageError = error;
      }
      this.#changed();
    });
  }

  #conversationOf({ conversationId: id }) {
    if (!this.#conversations.has(id)) this.#conversations.set(id, new Conversation(id));
    return this.#conversations.get(id);
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}
