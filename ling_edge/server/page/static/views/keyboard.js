// The keys that the page's text boxes share.

const touchScreen = matchMedia("(pointer: coarse)");

// Safari ends a composition before the key that ended it arrives, and marks that key only with this code.
const IME_KEY_CODE = 229;

/** Says whether this key was pressed for the page, and not for an input method that is choosing characters. */
export function isKey(event, key) {
  return event.key === key && !event.isComposing && event.keyCode !== IME_KEY_CODE;
}

/** Enter submits and Shift+Enter breaks the line. A touch keyboard has no Shift+Enter, so there Enter breaks it. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (!isKey(event, "Enter") || event.shiftKey) return;
    if (touchScreen.matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

/** On a touch screen the focus is left alone, since the keyboard would cover half of the page. */
export function focusForTyping(textarea) {
  if (!touchScreen.matches) textarea.focus();
}
