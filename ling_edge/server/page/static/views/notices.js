// Tells the user about the state of the server and of the browser's storage.

import { byId, setText } from "./dom.js";

const SERVER_TROUBLE = {
  unreachable: "The server cannot be reached. This page will notice when it is back.",
  failed: "The server can no longer run the model. Its log says why. Restart it to go on.",
};
const STORAGE_FULL =
  "The browser's storage is full, so the newest messages are not saved. Delete old conversations to make room.";

export function showHealth({ status, stage, done, total }) {
  const loading = status === "loading";
  byId("loading").hidden = !loading;
  setText(byId("loading-stage"), loading ? stage || "Loading the model" : "");
  setText(byId("loading-share"), total ? `${Math.floor((100 * done) / total)}%` : "");
  if (total) byId("loading-bar").value = done / total;
  else byId("loading-bar").removeAttribute("value");
  setText(byId("server-trouble"), SERVER_TROUBLE[status] ?? "");
}

export function showStorageError(error) {
  let text = "";
  if (error?.name === "QuotaExceededError") text = STORAGE_FULL;
  else if (error) text = `The browser's storage failed (${error.name}), so changes last only until this tab closes.`;
  setText(byId("storage-trouble"), text);
}

/** Shows a notice until the next one. An empty text removes it. */
export function showNotice(text) {
  setText(byId("notice"), text);
}
