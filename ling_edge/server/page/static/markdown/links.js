// Decides what may become a link.

import { element } from "./tree.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];

/** An address is unsafe if it could run script, or if it is relative and so leads into this server. */
export function isSafe(address) {
  return SAFE_SCHEMES.includes(URL.parse(address)?.protocol);
}

/** Returns a link, or the address as text if it is not safe. */
export function link(address, label = []) {
  if (!isSafe(address)) return address;
  const { href } = new URL(address);
  const children = label.length ? label.flatMap(withoutLinks) : [address];
  // The title shows where a link really leads, whatever its label says.
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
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
