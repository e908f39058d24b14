// Markdown is parsed into a tree of plain objects and strings, which this module turns into DOM nodes.
// A string only ever becomes a text node, so nothing that the model writes is read as HTML.

export function element(tag, children = [], attributes = {}) {
  return { tag, children, attributes };
}

function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const built = document.createElement(node.tag);
  for (const [name, value] of Object.entries(node.attributes)) built.setAttribute(name, value);
  for (const child of node.children) built.append(build(child));
  return built;
}

function isSameElement(old, fresh) {
  return old.tag === fresh.tag && JSON.stringify(old.attributes) === JSON.stringify(fresh.attributes);
}

function patchNode(shown, old, fresh) {
  if (old === fresh) return;
  if (typeof old === "string" && typeof fresh === "string" && fresh.startsWith(old)) {
    shown.appendData(fresh.slice(old.length));
  } else if (typeof old !== "string" && isSameElement(old, fresh)) {
    patch(shown, shown.firstChild, old.children, fresh.children);
  } else {
    shown.replaceWith(build(fresh));
  }
}

/**
 * Changes the children of `parent` from `first` on, which show the nodes `old`, so that they show `fresh`.
 * Whatever is unchanged stays in place, and so keeps its selection, focus and scroll position.
 */
export function patch(parent, first, old, fresh) {
  let shown = first;
  for (const [index, node] of old.entries()) {
    const next = shown.nextSibling;
    if (index < fresh.length) patchNode(shown, node, fresh[index]);
    else shown.remove();
    shown = next;
  }
  for (const node of fresh.slice(old.length)) parent.append(build(node));
}
