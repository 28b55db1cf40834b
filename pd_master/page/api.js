// Calls the master's routes. Paths are relative, so the page also works under a proxy's prefix.
// Browsers word network faults differently, so every failure is thrown as a `Failure` with our own message.

const TIMEOUT_MS = 10000;
const RESUME_TIMEOUT_MS = 60000;
const LOST_AFTER_MS = 60000; // a master keeps its streams alive, so one that is silent for this long is frozen or gone
const RESUME_PAUSE_MS = 500;
const PASSING_CODES = ["shutting_down", "no_node_available", "queue_full", "too_many_connections", "rate_limit_exceeded"];
const KEY_ITEM = `baton-key ${location.pathname}`; // one proxy may serve several clusters
const UNREACHABLE = "The master cannot be reached. Check that Baton is running and that you are connected.";
const CUT = "The connection to the master was lost, so this answer is incomplete.";

// A failure has a `code` only if the master itself refused the request.
export class Failure extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

const failWith = (message) => () => Promise.reject(new Failure({ message }));

async function call(path, replyType, options) {
  const headers = { "Content-Type": "application/json", ...options.headers };
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY_ITEM)}`;
  const reply = await fetch(path, { ...options, headers }).catch(failWith(UNREACHABLE));
  if (reply.ok && reply.headers.get("Content-Type")?.startsWith(replyType)) return reply;
  const body = await reply.json().catch(() => null);
  if (body?.error?.message) throw new Failure(body.error);
  throw new Failure({ message: `A reply with status ${reply.status} came from a proxy, and not from the master.` });
}

export async function get(path) {
  const reply = await call(path, "application/json", { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return reply.json().catch(failWith(UNREACHABLE));
}

// Yields each chunk's choice. An answer that loses its master goes on with whichever answers here next.
export async function* chat(messages, signal) {
  const body = JSON.stringify({ messages, temperature: 0.7, stream: true, return_node_ids: true });
  let [lastId, brokeAt] = [null, null];
  for (;;) {
    try {
      const headers = lastId ? { "Last-Event-ID": lastId } : {};
      const reply = await call("v1/chat/completions", "text/event-stream", { method: "POST", body, headers, signal });
      for await (const { id, data } of events(reply)) {
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        // The master has waited for a node already, if it says in mid-stream that there is none.
        if (chunk.error?.code === "no_node_available") lastId = null;
        if (chunk.error) throw new Failure(chunk.error);
        [lastId, brokeAt] = [id, null];
        yield* chunk.choices;
      }
      throw new Failure({ message: CUT });
    } catch (failure) {
      const mayPass = failure instanceof Failure && (!failure.code || PASSING_CODES.includes(failure.code));
      if (!lastId || !mayPass || signal.aborted) throw failure;
      if (Date.now() - (brokeAt ??= Date.now()) > RESUME_TIMEOUT_MS) throw new Failure({ message: CUT });
    }
    await new Promise((resolve) => setTimeout(resolve, RESUME_PAUSE_MS));
  }
}

async function* events(reply) {
  const [reader, decoder] = [reply.body.getReader(), new TextDecoder()];
  let [unread, id] = ["", null];
  for (;;) {
    const silence = setTimeout(() => reader.cancel(), LOST_AFTER_MS);
    const { done, value } = await reader.read().catch(failWith(CUT)).finally(() => clearTimeout(silence));
    if (done) return;
    const lines = (unread + decoder.decode(value, { stream: true })).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line.startsWith("id: ")) id = line.slice("id: ".length);
      if (line.startsWith("data: ")) yield { id, data: line.slice("data: ".length) };
    }
  }
}
