// Keeps messages in IndexedDB. Each is a record that only one tab writes, so tabs cannot overwrite each other.

const STORE = "messages";

let opening;

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("ling-edge");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: ["conversationId", "id"] });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Runs `work` on the store, and returns the result of its request once the transaction is committed. */
async function transact(mode, work) {
  opening ??= open();
  const transaction = (await opening).transaction(STORE, mode);
  const request = work(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export function readMessages() {
  return transact("readonly", (store) => store.getAll());
}

export function writeMessages(messages) {
  return transact("readwrite", (store) => messages.forEach((message) => store.put(message)));
}

export function deleteConversation(id) {
  // An array sorts after every string, so this range has all of the conversation's messages.
  return transact("readwrite", (store) => store.delete(IDBKeyRange.bound([id], [id, []])));
}
