// Shows a Markdown text that may still be growing.

import { parseBlocks } from "./blocks.js";
import { patch } from "./tree.js";

// A half-written line of only these characters could yet become a list, a rule, a fence or a table.
const UNDECIDED_LINE = /^[\s#>*+\-_=`~|:]*(?:\d{1,9}[.)]? ?)?$/;
// A block's kind is known from its first two lines, since a table needs its second.
const DECIDING_LINES = 2;

/** A view parses only the blocks that more text could change. Those before them are settled and left alone. */
export class MarkdownView {
  #container;
  #settledLength = 0;
  #lastSettled = null;
  #unsettled = [];

  constructor(container) {
    this.#container = container;
  }

  /** Shows `text`, which must extend the text last shown. `growing` says that more may follow. */
  show(text, growing) {
    const rawLines = text.slice(this.#settledLength).split("\n");
    const lines = rawLines.map((line) => line.replace(/\r$/, ""));
    const wholeLines = lines.length - 1;
    if (growing ? UNDECIDED_LINE.test(lines.at(-1)) : lines.at(-1) === "") lines.pop();

    const blocks = parseBlocks(lines, { depth: 0, growing });
    const nodes = blocks.map((block) => block.node);
    patch(this.#container, this.#firstUnsettled(), this.#unsettled, nodes);

    const lastDecided = blocks.findLastIndex((block) => block.start + DECIDING_LINES <= wholeLines);
    const settled = Math.max(lastDecided, 0);
    for (let count = 0; count < settled; count++) this.#lastSettled = this.#firstUnsettled();
    if (settled) this.#settledLength += rawLines.slice(0, blocks[settled].start).join("\n").length + 1;
    this.#unsettled = nodes.slice(settled);
  }

  #firstUnsettled() {
    return this.#lastSettled ? this.#lastSettled.nextSibling : this.#container.firstChild;
  }
}
