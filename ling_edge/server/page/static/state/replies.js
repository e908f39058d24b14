// Asks for replies, and writes them into their conversations as they arrive.

import { isEmpty } from "./conversation.js";

const SAVE_MILLISECONDS = 2000;

/** Whatever the user has not set is left out, so that the server's defaults apply. */
function requestBody(history, { systemPrompt, thinking }) {
  // The reasoning goes back too, which lets the server reuse the tokens that it generated.
  const messages = history.map(({ role, content, reasoning }) => ({
    role,
    content,
    reasoning_content: reasoning || undefined,
  }));
  if (systemPrompt.trim()) messages.unshift({ role: "system", content: systemPrompt });
  return { messages, chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined };
}

function applyChunk(reply, { choices, usage, timings }) {
  const [choice] = choices;
  reply.reasoning += choice?.delta.reasoning_content ?? "";
  reply.content += choice?.delta.content ?? "";
  reply.finish ??= choice?.finish_reason;
  reply.usage = usage ?? reply.usage;
  reply.timings = timings ?? reply.timings;
}

/** Each conversation may have one reply running. "change" fires as any grows, and "end" with the reply in `detail`. */
export class Replies extends EventTarget {
  #connection;
  #library;
  #running = new Map(); // The reply and its AbortController, by conversation id.

  constructor(connection, library) {
    super();
    this.#connection = connection;
    this.#library = library;
    library.addEventListener("delete", ({ detail: id }) => this.stop(id));
  }

  get anyRunning() {
    return this.#running.size > 0;
  }

  runningIn(conversation) {
    return this.#running.get(conversation.id)?.reply;
  }

  stop(conversationId) {
    this.#running.get(conversationId)?.controller.abort();
  }

  /** Adds a new reply after `question`, and resolves when it has ended in any way. */
  async start(conversation, question, settings) {
    const reply = conversation.add(question, { role: "assistant", content: "", reasoning: "" });
    const controller = new AbortController();
    this.#running.set(conversation.id, { reply, controller });
    this.dispatchEvent(new Event("change"));
    const saving = setInterval(() => this.#save(reply), SAVE_MILLISECONDS);
    try {
      const body = requestBody(conversation.pathTo(question), settings);
      for await (const chunk of this.#connection.chat(body, controller.signal)) {
        applyChunk(reply, chunk);
        this.dispatchEvent(new Event("change"));
      }
    } catch (error) {
      if (controller.signal.aborted) reply.finish ??= "stopped";
      else Object.assign(reply, { finish: "error", error: { message: error.message, code: error.code } });
    }
    clearInterval(saving);
    this.#running.delete(conversation.id);
    this.#save(reply);
    this.dispatchEvent(new CustomEvent("end", { detail: reply }));
  }

  #save(reply) {
    const conversation = this.#library.find(reply.conversationId);
    if (conversation && !isEmpty(reply)) this.#library.save(conversation, reply);
  }
}
