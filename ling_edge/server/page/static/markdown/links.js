// Decides what may become a link.

import { element } from "./tree.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];

/** Returns the nodes of a link, or only its label if the address is relative or could run script. */
export function link(address, label) {
  const url = URL.parse(address);
  const unlinked = label.flatMap(withoutLinks);
  if (!SAFE_SCHEMES.includes(url?.protocol)) return unlinked;
  // The title shows where a link really leads, whatever its label says.
  return [element("a", unlinked, { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" })];
}

function withoutLinks(node) {
  if (typeof node === "string") return node;
  return node.tag === "a" ? node.children : element(node.tag, node.children.flatMap(withoutLinks));
}

/** Removes from an address in running text the punctuation that belongs to the sentence around it. */
export function trimAddress(address) {
  let unopened = address.split(")").length - address.split("(").length;
  let end = address.length;
  while (".,:;!?_~'".includes(address[end - 1]) || (address[end - 1] === ")" && unopened-- > 0)) end--;
  return address.slice(0, end);
}
