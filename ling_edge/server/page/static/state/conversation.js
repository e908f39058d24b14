// A conversation is a tree of messages. A retry or an edit adds a branch, so neither discards anything.
//
// Every message has `id`, `conversationId`, `parentId`, `created`, `role` and `content`. A reply also has `reasoning`,
// and once it has ended a `finish` ("stop", "length", "stopped" or "error") and perhaps `error`, `usage` and `timings`.

const TITLE_LENGTH = 80;

/** `crypto.randomUUID` is missing over plain HTTP, which is how a phone reaches the server. */
function randomId() {
  const words = crypto.getRandomValues(new Uint32Array(3));
  return Array.from(words, (word) => word.toString(16).padStart(8, "0")).join("");
}

export function isEmpty(message) {
  return !message.content && !message.reasoning;
}

export class Conversation {
  updated = 0;
  #messages = new Map();
  #children = new Map(); // The messages that follow each id, oldest first. The first messages follow null.
  #selected = null;

  constructor(id = randomId()) {
    this.id = id;
  }

  /** The title is empty until the conversation has a message. */
  get title() {
    const text = this.#childrenOf(null).at(-1)?.content ?? "";
    return text.trim().slice(0, TITLE_LENGTH).toWellFormed();
  }

  /** The branch on show runs through the selected message, and from there through the newest of each turn. */
  get branch() {
    const messages = this.pathTo(this.#selected);
    for (let next; (next = this.#childrenOf(messages.at(-1)?.id ?? null).at(-1)); ) messages.push(next);
    return messages;
  }

  pathTo(last) {
    const messages = [];
    for (let message = last; message; message = this.parentOf(message)) messages.push(message);
    return messages.reverse();
  }

  parentOf(message) {
    return this.#messages.get(message.parentId);
  }

  /** Returns the message and its alternatives, oldest first. */
  versionsOf(message) {
    return this.#childrenOf(message.parentId);
  }

  select(message) {
    this.#selected = message;
  }

  /** Adds and selects a new message after `parent`, or a first message if there is no parent. */
  add(parent, fields) {
    const place = { id: randomId(), conversationId: this.id, parentId: parent?.id ?? null, created: Date.now() };
    const message = { ...place, ...fields };
    this.merge(message);
    this.select(message);
    return message;
  }

  /** Takes in a message, or a later state of one that is already here. */
  merge(message) {
    const known = this.#messages.get(message.id);
    if (known) {
      Object.assign(known, message);
      return;
    }
    this.#messages.set(message.id, message);
    this.#children.set(message.parentId, [...this.versionsOf(message), message]);
    this.updated = Math.max(this.updated, message.created);
  }

  /** Forgets the replies that ended before their first word. They were kept only to show why. */
  dropEmptyReplies() {
    for (const message of this.#messages.values().filter(isEmpty)) {
      const others = this.versionsOf(message).filter((version) => version !== message);
      this.#children.set(message.parentId, others);
      this.#messages.delete(message.id);
      if (this.#selected === message) this.select(this.parentOf(message));
    }
  }

  #childrenOf(id) {
    return this.#children.get(id) ?? [];
  }
}
