// The calls to our own API.

const RETRY_MS = 1000;
const PASSING = [408, 429, 502, 503, 504];

export class Refusal extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

// Repeats `attempt` for as long as the server is out of reach or busy.
export async function persistently(attempt, onWait, signal) {
  for (;;) {
    try {
      const result = await attempt();
      onWait(false);
      return result;
    } catch (error) {
      const givesUp = error instanceof Refusal || signal?.aborted;
      onWait(!givesUp);
      if (givesUp) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

export async function listModels() {
  return (await (await call("models")).json()).data;
}

export async function rewrite(request) {
  return (await call("rewrites", request)).json();
}

// Calls `onText` with the reply so far. It fails if the stream breaks off.
export async function streamReply(request, signal, onText) {
  const response = await call("chat/completions", { ...request, stream: true, truncation: "auto" }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  let unread = "";
  for (let part; !(part = await reader.read()).done; ) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const { error, choices, warnings = [] } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Refusal(error);
      onText((text += choices[0].delta.content ?? ""));
      if (choices[0].finish_reason) return { text, ending: choices[0].finish_reason, warnings };
    }
  }
  throw new Error("The reply broke off.");
}

async function call(route, body, signal) {
  const post = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body, (_, value) => (typeof value === "string" ? value.toWellFormed() : value)),
  };
  // The page's own address may hold a login, which fetch refuses.
  const response = await fetch(new URL(`v1/${route}`, location.origin + location.pathname), { ...post, signal });
  if (response.ok) return response;
  if (PASSING.includes(response.status)) throw new Error("The server is busy.");
  const answer = await response.json().catch(() => ({}));
  throw new Refusal(answer.error ?? { message: `The server answered with HTTP ${response.status}.` });
}
