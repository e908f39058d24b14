// The list of conversations. On a narrow screen it is a drawer.

import { askWith, byId, fromTemplate, setChildren, setText } from "./dom.js";

export class Sidebar {
  #items = new Map();
  #delete;

  constructor(deleteConversation) {
    this.#delete = deleteConversation;
    const drawer = byId("sidebar");
    drawer.addEventListener("click", ({ target }) => {
      if (target.closest("a")) drawer.togglePopover(false);
    });
  }

  show(conversations, current) {
    this.#items = new Map(conversations.map((each) => [each, this.#items.get(each) ?? this.#makeItem(each)]));
    for (const [conversation, item] of this.#items) {
      const link = item.querySelector("a");
      setText(link, conversation.title);
      link.ariaCurrent = conversation === current ? "page" : null;
      item.querySelector("button").ariaLabel = `Delete ${conversation.title}`;
    }
    setChildren(byId("conversations"), [...this.#items.values()]);
  }

  #makeItem(conversation) {
    const item = fromTemplate("conversation-template");
    item.querySelector("a").href = `#${conversation.id}`;
    item.querySelector("button").onclick = async () => {
      setText(byId("delete-title"), conversation.title);
      if (!(await askWith(byId("delete-dialog")))) return;
      this.#delete(conversation);
      byId("new-chat").focus();
    };
    return item;
  }
}
