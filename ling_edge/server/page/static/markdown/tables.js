// Parses Markdown's tables.

import { parseInline } from "./inline.js";
import { interrupts } from "./lines.js";
import { element } from "./tree.js";

// A bar separates cells unless it is escaped or inside code.
const SEPARATOR = /\\.|`[^`]*`|\|/gs;
const DIVIDER_CELL = /^:?-+:?$/;

function cellsOf(line) {
  const row = line.trim();
  const cells = [];
  let start = 0;
  for (const { 0: found, index } of row.matchAll(SEPARATOR)) {
    if (found !== "|") continue;
    if (index > 0) cells.push(row.slice(start, index));
    start = index + 1;
  }
  if (start < row.length) cells.push(row.slice(start));
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function isDivider(line) {
  if (!line.includes("|") || !line.includes("-")) return false;
  return cellsOf(line).every((cell) => DIVIDER_CELL.test(cell));
}

/** While the text is `growing`, a last line that begins with a bar is taken for a header whose divider is to come. */
export function startsTable(lines, start, growing = false) {
  if (start + 1 === lines.length) return growing && lines[start].trimStart().startsWith("|");
  return lines[start].includes("|") && isDivider(lines[start + 1]);
}

function alignment(divider) {
  if (!divider.endsWith(":")) return {};
  return { class: divider.startsWith(":") ? "align-center" : "align-right" };
}

/** This is a reader, as blocks.js describes them. */
export function readTable(lines, start, context) {
  if (!startsTable(lines, start, context.growing)) return null;
  const alignments = cellsOf(lines[start + 1] ?? "").map(alignment);
  const row = (index, tag) => {
    const cells = cellsOf(lines[index]);
    const isGrowing = (column) => context.growing && index === lines.length - 1 && column === cells.length - 1;
    const cell = (text, column) => element(tag, parseInline(text, isGrowing(column)), alignments[column]);
    return element("tr", cells.map(cell));
  };
  const body = [];
  let end = start + 2;
  while (end < lines.length && lines[end].includes("|") && !interrupts(lines[end])) body.push(row(end++, "td"));
  const table = element("table", [element("thead", [row(start, "th")]), element("tbody", body)]);
  return { node: element("div", [table], { class: "table", tabindex: "0" }), end };
}
