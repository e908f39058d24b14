// Calls the server. The paths are relative, so the page also works under a proxy's prefix.

const UNREACHABLE = "The server cannot be reached. Check that ling-edge serve is running.";
const CUT_OFF = "The connection to the server was lost before the reply was finished.";

/** The message of this error is written for the user. It has an HTTP `status` if the server refused the request. */
export class ServerError extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

async function request(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new ServerError(UNREACHABLE);
  });
  if (response.ok) return response;
  // A proxy's errors are not JSON.
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new ServerError(message, { status: response.status, code: body?.error?.code });
}

/** Returns the body of /health, which has a `status` also when it comes with a 503. */
export async function fetchHealth() {
  try {
    const response = await fetch("health");
    return await response.json();
  } catch {
    return { status: "unreachable" };
  }
}

export async function fetchModelName(key) {
  const response = await request("v1/models", key);
  const { data } = await response.json();
  return data[0].id;
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(body, key, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const options = { method: "POST", body: JSON.stringify(streamed), signal };
  const response = await request("v1/chat/completions", key, options);
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ServerError(chunk.error.message, { code: chunk.error.code });
    yield chunk;
  }
  throw new ServerError(CUT_OFF);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => {
      throw new ServerError(CUT_OFF);
    });
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines;
  }
}
