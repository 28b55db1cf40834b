// The master's routes. Paths are relative, so the page also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem("baton-key") !== null;
export const setKey = (key) => sessionStorage.setItem("baton-key", key);
export const forgetKey = () => sessionStorage.removeItem("baton-key");

async function call(path, options) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem("baton-key")}` } : {};
  const reply = await fetch(path, { ...options, headers: { ...headers, "Content-Type": "application/json" } });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new Refusal(reply.status, body?.error?.message ?? `The master answered with status ${reply.status}.`);
}

export const get = async (path) => (await call(path, { signal: AbortSignal.timeout(10000) })).json();

// Yields each chunk's choice.
export async function* chat(messages, signal) {
  const body = JSON.stringify({ messages, temperature: 0.7, stream: true, return_node_ids: true });
  const reply = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  let ended = false;
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if ((ended = data === "[DONE]")) continue;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0];
    }
  }
  if (!ended) throw new Error("The connection to the master was lost.");
}
