// What the copy buttons do.

import { announce } from "./dom.js";

const FEEDBACK_MILLISECONDS = 1500;

/** The Clipboard API is missing over plain HTTP, which is how a phone reaches the server. */
function copyThroughSelection(text) {
  const focused = document.activeElement;
  const holder = document.createElement("textarea");
  Object.assign(holder, { value: text, readOnly: true, className: "unseen" });
  document.body.append(holder);
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  focused.focus();
  return copied;
}

export async function copy(text, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    copied = copyThroughSelection(text);
  }
  button.dataset.result = copied ? "Copied" : "Not copied";
  announce(button.dataset.result);
  setTimeout(() => delete button.dataset.result, FEEDBACK_MILLISECONDS);
}
