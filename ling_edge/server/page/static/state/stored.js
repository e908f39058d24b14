// Keeps single values, such as a setting or a draft, in the browser's storage.

/** The areas are named, since even reading `window.localStorage` throws where the user has blocked it. */
export const EVERY_TAB = "localStorage";
export const THIS_TAB = "sessionStorage";

/** This fires "error" when a value could not be kept. */
export const storedValues = new EventTarget();

export function readValue(area, name) {
  try {
    return window[area].getItem(`ling-edge.${name}`) ?? "";
  } catch {
    return "";
  }
}

export function writeValue(area, name, value) {
  try {
    if (value) window[area].setItem(`ling-edge.${name}`, value);
    else window[area].removeItem(`ling-edge.${name}`);
  } catch {
    storedValues.dispatchEvent(new Event("error"));
  }
}
