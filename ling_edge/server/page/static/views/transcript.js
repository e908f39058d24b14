// Shows the messages of a conversation, and follows its end unless the user has scrolled up.

import { byId, setChildren } from "./dom.js";
import { QuestionView, ReplyView } from "./message.js";

const AT_END_PIXELS = 8;

export class Transcript {
  #actions;
  #scroller = byId("scroller");
  #views = new Map();
  #following = true;
  #lastScrollTop = 0;

  constructor(actions) {
    this.#actions = actions;
    this.#scroller.addEventListener("scroll", () => this.#noteScroll());
    // What the user unfolds or edits must stay in view, and not be pushed up by the end of the conversation.
    byId("messages").addEventListener("click", ({ target }) => {
      if (target.closest("summary, .edit")) this.#following = false;
    });
    byId("to-end").onclick = () => {
      this.follow();
      this.#scroller.focus();
    };
    new ResizeObserver(() => this.#scroll()).observe(this.#scroller);
  }

  show(conversation, running) {
    const { branch } = conversation;
    this.#views = new Map(branch.map((message) => [message, this.#views.get(message) ?? this.#makeView(message)]));
    for (const [message, view] of this.#views) {
      view.update({ versions: conversation.versionsOf(message), running, isLast: message === branch.at(-1) });
    }
    const elements = Array.from(this.#views.values(), (view) => view.element);
    setChildren(byId("messages"), elements);
    byId("welcome").hidden = branch.length > 0;
    this.#scroll();
  }

  follow() {
    this.#following = true;
    this.#scroll();
  }

  /** Moves the focus to a button of a message on show. */
  focus(message, selector) {
    this.#views.get(message).part(selector).focus();
  }

  /** Returns a reply as it reads on the page, without Markdown's marks. */
  spokenText(reply) {
    const view = this.#views.get(reply);
    if (!view) return "A reply in another conversation has ended.";
    return [".answer", ".ending", ".error"].map((selector) => view.part(selector).innerText).join("\n");
  }

  #makeView(message) {
    return message.role === "user" ? new QuestionView(message, this.#actions) : new ReplyView(message, this.#actions);
  }

  #isAtEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    return scrollHeight - scrollTop - clientHeight <= AT_END_PIXELS;
  }

  #noteScroll() {
    const { scrollTop } = this.#scroller;
    if (this.#isAtEnd()) this.#following = true;
    else if (scrollTop < this.#lastScrollTop) this.#following = false;
    this.#lastScrollTop = scrollTop;
    byId("to-end").hidden = this.#following;
  }

  #scroll() {
    if (this.#following) this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastScrollTop = this.#scroller.scrollTop;
    byId("to-end").hidden = this.#isAtEnd();
  }
}
