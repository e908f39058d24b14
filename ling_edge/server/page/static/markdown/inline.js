// Parses the emphasis, code and links within a block, in one pass.

import { isSafe, link, trimAddress } from "./links.js";
import { element } from "./tree.js";

// Older unmatched marks stay text, which bounds both the search for a match and the depth of the tree.
const MOST_OPENERS = 16;
const LONGEST_EMPHASIS = 3;

const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-\/:-@\[-`{-~])/,
    /(?<lineBreak>\\?\n|<br ?\/?>)/,
    /&(?<entity>[a-z]{2,4}|#\d{1,5});/,
    /(?<ticks>`+)/,
    /(?<marks>\*+|_+|~+)/,
    /(?<labelStart>!?\[)/,
    /(?<labelEnd>\])/,
    /<(?<enclosed>(?:https?|mailto):[^\s<>]+)>/,
    /(?<bare>\bhttps?:\/\/[^\s<>\[\]`*"\u2018-\u201d\u3000-\u303f\uff00-\uffef]+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const DESTINATION = /\( ?(?:<(?<enclosed>[^<>\n]*)>|(?<plain>(?:[^\s()]|\([^\s()]*\)){0,4096}))(?: "[^"\n]*")? ?\)/y;
const HALF_WRITTEN_DESTINATION = /\([^\s()]*$/y;
const ENTITIES = { amp: "&", apos: "'", gt: ">", lt: "<", nbsp: "\u00a0", quot: '"' };

const SPACE = /\s/;
const PUNCTUATION = /[\p{P}\p{S}]/u;
// Chinese and Japanese put no space beside emphasis, and Korean none before a suffix.
const BOUNDARY = /[\s\p{P}\p{S}\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]/u;

/** If the text is still `growing`, whatever is open at its end is shown as though it were closed there. */
export function parseInline(text, growing) {
  return new InlineParser(text, growing).parse();
}

/** Says whether marks that have these characters on either side can begin or end the text on the `inner` side. */
function flanks(mark, inner, outer) {
  if (SPACE.test(inner)) return false;
  const needsBoundary = mark === "_" || PUNCTUATION.test(inner);
  return !needsBoundary || BOUNDARY.test(outer);
}

/** This is CommonMark's rule of three, which keeps the middle of `*a**b**c*` from closing its start. */
function canPair(opener, closer) {
  if (opener.mark !== closer.mark) return false;
  const isAmbiguous = opener.canClose || closer.canOpen;
  return !isAmbiguous || opener.length + closer.length !== 3;
}

function joinStrings(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += node;
    else if (node !== "") joined.push(node);
  }
  return joined;
}

class InlineParser {
  #text;
  #growing;
  #position = 0;
  #nodes = [];
  #openers = []; // Each is in `#nodes` as text, at its `index`, until something closes it.
  #lastTicks = new Map(); // Where each run of backticks is last found, so that no search for one is in vain.

  constructor(text, growing) {
    this.#text = text;
    this.#growing = growing;
    for (const { 0: ticks, index } of text.matchAll(/`+/g)) this.#lastTicks.set(ticks, index);
  }

  parse() {
    for (let token; (token = this.#match(TOKEN)); ) {
      this.#nodes.push(this.#text.slice(this.#position, token.index));
      this.#position = token.index + token[0].length;
      this.#read(token);
    }
    this.#nodes.push(this.#text.slice(this.#position));
    if (this.#growing) this.#closeAll();
    return joinStrings(this.#nodes);
  }

  #match(pattern) {
    pattern.lastIndex = this.#position;
    return pattern.exec(this.#text);
  }

  #read({ 0: source, groups, index }) {
    if (groups.escaped) this.#nodes.push(groups.escaped);
    else if (groups.lineBreak) this.#nodes.push(element("br"));
    else if (groups.entity) this.#readEntity(groups.entity, source);
    else if (groups.ticks) this.#readCode(source);
    else if (groups.marks) this.#readMarks(source, index);
    else if (groups.labelStart) this.#open({ mark: "[" }, source);
    else if (groups.labelEnd) this.#readLink();
    else if (groups.enclosed) this.#nodes.push(link(groups.enclosed));
    else {
      const address = trimAddress(source);
      this.#position = index + address.length;
      this.#nodes.push(link(address));
    }
  }

  #readEntity(name, source) {
    this.#nodes.push(name.startsWith("#") ? String.fromCodePoint(Number(name.slice(1))) : (ENTITIES[name] ?? source));
  }

  #readCode(ticks) {
    const start = this.#position;
    if (this.#lastTicks.get(ticks) > start) {
      let run;
      do {
        run = this.#match(/`+/g);
        this.#position = run.index + run[0].length;
      } while (run[0] !== ticks);
      const code = this.#text.slice(start, run.index).replaceAll("\n", " ");
      this.#nodes.push(element("code", [code.replace(/^ (.+) $/s, "$1")]));
    } else if (this.#growing) {
      this.#position = this.#text.length;
      if (start < this.#position) this.#nodes.push(element("code", [this.#text.slice(start)]));
    } else {
      this.#nodes.push(ticks);
    }
  }

  #readMarks(marks, start) {
    // Marks at the very end may be the first of more, so they are not shown yet.
    if (this.#growing && this.#position === this.#text.length) return;
    const [mark] = marks;
    if (mark === "~" ? marks.length !== 2 : marks.length > LONGEST_EMPHASIS) {
      this.#nodes.push(marks);
      return;
    }
    const before = this.#text[start - 1] ?? " ";
    const after = this.#text[this.#position] ?? " ";
    const canOpen = flanks(mark, after, before);
    const canClose = flanks(mark, before, after);
    const run = { mark, canOpen, canClose, length: marks.length, unused: marks.length };
    while (canClose && run.unused) {
      const opener = this.#openers.findLast((each) => canPair(each, run));
      if (!opener) break;
      run.unused -= this.#emphasize(opener, run.unused);
    }
    const rest = mark.repeat(run.unused);
    if (rest && canOpen) this.#open(run, rest);
    else this.#nodes.push(rest);
  }

  #open(opener, source) {
    opener.index = this.#nodes.length;
    this.#nodes.push(source);
    this.#openers.push(opener);
    if (this.#openers.length > MOST_OPENERS) this.#openers.shift();
  }

  /** Removes and returns the nodes after an opener. It and the openers after it are no longer open. */
  #takeAfter(opener) {
    this.#openers.length = this.#openers.indexOf(opener);
    const inside = joinStrings(this.#nodes.splice(opener.index + 1));
    this.#nodes.pop();
    return inside;
  }

  /** Wraps the nodes after `opener`, and returns how many of the `available` closing marks that took. */
  #emphasize(opener, available) {
    const used = Math.min(opener.unused, available, 2);
    const inside = this.#takeAfter(opener);
    opener.unused -= used;
    if (opener.unused) this.#open(opener, opener.mark.repeat(opener.unused));
    const emphasis = used === 2 ? "strong" : "em";
    this.#nodes.push(element(opener.mark === "~" ? "del" : emphasis, inside));
    return used;
  }

  /** An image becomes a link too, since fetching it would tell another server about the conversation. */
  #readLink() {
    const opener = this.#openers.findLast((each) => each.mark === "[");
    const destination = opener && this.#match(DESTINATION);
    const address = destination?.groups.enclosed ?? destination?.groups.plain;
    if (address && isSafe(address)) {
      this.#position += destination[0].length;
      const label = this.#takeAfter(opener);
      this.#nodes.push(link(address, label));
    } else if (opener && this.#growing && this.#match(HALF_WRITTEN_DESTINATION)) {
      this.#position = this.#text.length;
      for (const node of this.#takeAfter(opener)) this.#nodes.push(node);
    } else {
      this.#openers = this.#openers.filter((each) => each !== opener);
      this.#nodes.push("]");
    }
  }

  #closeAll() {
    // A single mark that could also close something, as in 2*3, is more likely not emphasis at all.
    const isEmphasis = (opener) => opener.canOpen && (opener.length > 1 || !opener.canClose);
    for (let opener; (opener = this.#openers.findLast(isEmphasis)); ) this.#emphasize(opener, opener.unused);
  }
}
