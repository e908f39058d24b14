// Small helpers for the page's elements.

export function byId(id) {
  return document.getElementById(id);
}

export function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

/** Writes only a text that differs, since a write ends a selection and makes a screen reader speak again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Makes `elements` the children of `parent`. Those that stay in order are not moved, so they keep the focus. */
export function setChildren(parent, elements) {
  const wanted = new Set(elements);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const element of elements) {
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

/** Has a screen reader say the text. */
export function announce(text) {
  byId("announcement").replaceChildren(text);
}

/** Opens a dialog, and resolves to whether it was closed by its button with the value "yes". */
export function askWith(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
