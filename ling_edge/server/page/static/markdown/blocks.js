// Parses Markdown's blocks.
//
// A reader takes the lines, the index of one of them and a context. If its kind of block starts there, it returns the
// block's node and the index of the line after it. The context has the `depth` of nesting, and says whether the last
// line is still `growing`.

import { parseInline } from "./inline.js";
import { FENCE, HEADING, LIST_ITEM, QUOTE } from "./lines.js";
import { closesFence, dedent, indentOf, interrupts, isBlank, isRule } from "./lines.js";
import { readTable, startsTable } from "./tables.js";
import { element } from "./tree.js";

// Each level reads its lines again, so the limit keeps the time linear. Deeper markers stay text.
const MOST_DEPTH = 12;
const CODE_INDENT = 4;
// Models often nest a list by two spaces even under "1.", where strict Markdown asks for three.
const NESTING_INDENT = 2;
const UNDERLINE = /^ {0,3}(?:={3,}|-{3,})[ \t]*$/;
const TASK = /^\[([ xX])\] /;

const READERS = [readFence, readHeading, readRule, readQuote, readList, readTable, readIndentedCode, readParagraph];

/** Returns each block's `node`, and the index of the line at its `start`. */
export function parseBlocks(lines, context) {
  const blocks = [];
  let start = 0;
  while (start < lines.length) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    const { node, end } = readBlock(lines, start, context);
    blocks.push({ node, start });
    start = end;
  }
  return blocks;
}

function readBlock(lines, start, context) {
  for (const read of READERS) {
    const block = read(lines, start, context);
    if (block) return block;
  }
}

function parseNested(lines, context, isLast) {
  const nested = { depth: context.depth + 1, growing: context.growing && isLast };
  return parseBlocks(lines, nested).map((block) => block.node);
}

function codeBlock(lines, language) {
  const copy = element("button", [], { type: "button", class: "copy-code", "aria-label": "Copy code" });
  const bar = element("div", [element("span", [language]), copy], { class: "code-bar" });
  const code = element("pre", [element("code", [lines.join("\n")])], { tabindex: "0" });
  return element("div", [bar, code], { class: "code" });
}

function readFence(lines, start) {
  const fence = FENCE.exec(lines[start])?.groups;
  if (!fence) return null;
  const indent = indentOf(lines[start]);
  const isClosing = (line) => closesFence(line, fence.marks) && indentOf(line) < indent + CODE_INDENT;
  let end = start + 1;
  while (end < lines.length && !isClosing(lines[end])) end++;
  const code = lines.slice(start + 1, end).map((line) => dedent(line, indent));
  const [language] = fence.label.trim().split(/\s/, 1);
  return { node: codeBlock(code, language), end: end + 1 };
}

function readIndentedCode(lines, start) {
  if (indentOf(lines[start]) < CODE_INDENT) return null;
  let end = start + 1;
  while (end < lines.length && (isBlank(lines[end]) || indentOf(lines[end]) >= CODE_INDENT)) end++;
  while (isBlank(lines[end - 1])) end--;
  const code = lines.slice(start, end).map((line) => dedent(line, CODE_INDENT));
  return { node: codeBlock(code, ""), end };
}

/** The page and each message have a heading of their own, so those of a reply begin at the third level. */
function heading(level, children) {
  return element(`h${Math.min(level + 2, 6)}`, children);
}

function readHeading(lines, start, context) {
  const match = HEADING.exec(lines[start]);
  if (!match) return null;
  const [, marks, rest] = match;
  const text = rest.trim().replace(/ #+$/, "");
  const end = start + 1;
  return { node: heading(marks.length, parseInline(text, context.growing && end === lines.length)), end };
}

function readRule(lines, start) {
  return isRule(lines[start]) ? { node: element("hr"), end: start + 1 } : null;
}

function readQuote(lines, start, context) {
  if (context.depth >= MOST_DEPTH || !QUOTE.test(lines[start])) return null;
  let end = start + 1;
  while (end < lines.length && QUOTE.test(lines[end])) end++;
  const quoted = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { node: element("blockquote", parseNested(quoted, context, end === lines.length)), end };
}

function readList(lines, start, context) {
  const first = LIST_ITEM.exec(lines[start])?.groups;
  if (!first || context.depth >= MOST_DEPTH) return null;
  const isNumbered = first.number !== undefined;
  const continuesList = (line) => {
    const marker = LIST_ITEM.exec(line)?.groups;
    return marker && (marker.number !== undefined) === isNumbered && !isRule(line);
  };
  const items = [];
  let end = start;
  while (end < lines.length && continuesList(lines[end])) {
    const content = itemLines(lines, end);
    end += content.length;
    items.push(element("li", parseNested(content, context, end === lines.length)));
  }
  return { node: isNumbered ? element("ol", items, { start: first.number }) : element("ul", items), end };
}

/** Returns the lines of the list item at `start`, without its marker and its indentation. */
function itemLines(lines, start) {
  const [marker] = LIST_ITEM.exec(lines[start]);
  const markerIndent = indentOf(marker);
  const contentIndent = markerIndent + marker.trimStart().length;
  const first = lines[start].slice(marker.length).replace(TASK, (_, mark) => (mark === " " ? "☐ " : "☑ "));
  const content = [first];
  let openFence = FENCE.exec(first)?.groups.marks;
  for (let index = start + 1; index < lines.length; index++) {
    const line = lines[index];
    const isNested = isBlank(line) || indentOf(line) >= markerIndent + NESTING_INDENT;
    const continuesText = !interrupts(content.at(-1)) && !interrupts(line) && !startsTable(lines, index);
    // Models often forget to indent the code in an item, so an open fence keeps its lines.
    if (!isNested && !continuesText && !openFence) break;
    content.push(dedent(line, contentIndent));
    if (!openFence) openFence = FENCE.exec(line)?.groups.marks;
    else if (closesFence(line, openFence)) openFence = undefined;
  }
  return content;
}

function readParagraph(lines, start, context) {
  let end = start + 1;
  const isEnd = (line) => interrupts(line) || UNDERLINE.test(line);
  while (end < lines.length && !isEnd(lines[end]) && !startsTable(lines, end, context.growing)) end++;
  const trimmed = lines.slice(start, end).map((line) => line.trim());
  const children = parseInline(trimmed.join("\n"), context.growing && end === lines.length);
  if (end < lines.length && UNDERLINE.test(lines[end])) {
    return { node: heading(lines[end].includes("=") ? 1 : 2, children), end: end + 1 };
  }
  return { node: element("p", children), end };
}
