// Recognises the lines that begin and end Markdown's blocks.

const TAB_WIDTH = 4;

export const HEADING = /^[ \t]*(#{1,6})[ \t](.*)/s;
export const QUOTE = /^[ \t]*> ?/;
export const LIST_ITEM = /^[ \t]*(?:[-+*]|(?<number>\d{1,9})[.)])(?:[ \t]{1,4}|$)/;
export const FENCE = /^[ \t]*(?<marks>`{3,}(?!`)(?=[^`]*$)|~{3,})(?<label>.*)/s;

export function isBlank(line) {
  return line.trim() === "";
}

export function isRule(line) {
  return /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replace(/[ \t]/g, ""));
}

export function closesFence(line, marks) {
  const text = line.trim();
  return text.startsWith(marks) && /^(?:`+|~+)$/.test(text);
}

/** Says whether the line ends a paragraph or a table that stands just above it. */
export function interrupts(line) {
  return isBlank(line) || isRule(line) || [HEADING, QUOTE, LIST_ITEM, FENCE].some((start) => start.test(line));
}

/** Walks over at most `most` columns of leading white space, and returns the columns and characters passed. */
function skipIndent(line, most) {
  let columns = 0;
  let length = 0;
  while (columns < most && (line[length] === " " || line[length] === "\t")) {
    columns += line[length] === "\t" ? TAB_WIDTH - (columns % TAB_WIDTH) : 1;
    length++;
  }
  return { columns, length };
}

export function indentOf(line) {
  return skipIndent(line, Infinity).columns;
}

export function dedent(line, columns) {
  return line.slice(skipIndent(line, columns).length);
}
