// One character's conversation. The browser keeps each exchange under a key of its own, so no tab overwrites another's.

import { Refusal, persistently, streamReply } from "./client.js";

const TOO_LONG = "context_length_exceeded";

export class Chat {
  exchanges = [];
  #removed = []; // The conversations that Undo can bring back.
  #unsaved = new Set();
  #turn = Promise.resolve();
  #running = new Map(); // From an exchange that this tab answers to its AbortController.

  // `models` are the everyday one and the styled one. `page` has changed, waiting, tooLong, unsaved and settings.
  constructor(models, page) {
    this.models = models;
    this.page = page;
    this.prefix = `mpdl/${encodeURIComponent(models[1].id)}/`;
  }

  get canUndo() {
    return this.#removed.length > 0;
  }

  // Goes on with the replies that a reload broke off.
  open() {
    this.reload();
    this.exchanges.filter((one) => one.replies.some((reply) => !reply.ending)).forEach((one) => this.#answer(one));
  }

  reload() {
    const stored = this.#withStorage(() =>
      Object.keys(localStorage)
        .filter((key) => key.startsWith(this.prefix))
        .map((key) => JSON.parse(localStorage[key])),
    );
    const isGone = (one) => stored && !this.#unsaved.has(one) && !stored.some(({ id }) => id === one.id);
    [...this.#running.keys()].filter(isGone).forEach((one) => this.#remove(one)); // Another tab has deleted it.
    const byId = new Map([...(stored ?? []), ...this.#unsaved, ...this.#running.keys()].map((one) => [one.id, one]));
    this.exchanges = [...byId.values()].sort((first, second) => first.id - second.id);
  }

  send(message) {
    const id = Math.max(Date.now(), (this.exchanges.at(-1)?.id ?? 0) + 1);
    const exchange = { id, message, replies: this.models.map(() => ({ text: "" })) };
    this.exchanges.push(exchange);
    this.#answer(exchange);
  }

  retry() {
    const last = this.exchanges.at(-1);
    this.#remove(last);
    this.send(last.message);
  }

  startOver() {
    this.#removed.push(this.exchanges);
    this.exchanges.forEach((one) => this.#remove(one));
    this.page.changed(this);
  }

  // What has been said since goes in its place, so no press loses anything.
  undo() {
    const earlier = this.#removed.pop();
    if (this.exchanges.length) this.#removed.unshift(this.exchanges);
    this.exchanges.forEach((one) => this.#remove(one));
    earlier.forEach((one) => this.#save(one));
    this.open();
    this.page.changed(this);
  }

  #answer(exchange) {
    if (this.#running.has(exchange)) return;
    const control = new AbortController();
    const settings = this.page.settings();
    this.#running.set(exchange, control);
    this.#save(exchange);
    this.page.changed(this);
    this.#turn = this.#turn.then(async () => {
      await Promise.all(this.models.map((_, side) => this.#reply(exchange, side, settings, control.signal)));
      if (!control.signal.aborted) this.#running.delete(exchange);
    });
  }

  async #reply(exchange, side, settings, signal) {
    if (signal.aborted || exchange.replies[side].ending) return;
    const request = { model: this.models[side].id, messages: this.#messages(exchange, side), ...settings };
    const show = (reply) => {
      exchange.replies[side] = reply;
      this.page.changed(this);
    };
    try {
      const attempt = () => streamReply(request, signal, (text) => show({ text }));
      show(await persistently(attempt, this.page.waiting, signal));
    } catch (error) {
      if (signal.aborted || !(error instanceof Refusal)) return;
      if (error.code === TOO_LONG && this.page.tooLong(this, exchange.message)) this.#remove(exchange);
      show({ text: "", ending: "failure", warnings: [error.message] });
    }
    if (!signal.aborted) this.#save(exchange);
  }

  #messages(exchange, side) {
    const answered = (one) => one.id < exchange.id && ["stop", "length"].includes(one.replies[side].ending);
    const earlier = this.models[side].mpdl.remembers ? this.exchanges.filter(answered) : [];
    const turns = [...earlier.flatMap((one) => [one.message, one.replies[side].text]), exchange.message];
    return turns.map((content, place) => ({ role: place % 2 ? "assistant" : "user", content }));
  }

  #remove(exchange) {
    this.#running.get(exchange)?.abort();
    this.#running.delete(exchange);
    this.#unsaved.delete(exchange);
    this.exchanges = this.exchanges.filter((one) => one !== exchange);
    this.#withStorage(() => localStorage.removeItem(this.prefix + exchange.id));
  }

  #save(exchange) {
    this.#unsaved.add(exchange);
    this.#withStorage(() => {
      localStorage.setItem(this.prefix + exchange.id, JSON.stringify(exchange));
      this.#unsaved.delete(exchange);
    });
  }

  #withStorage(work) {
    try {
      return work();
    } catch {
      this.page.unsaved();
    }
  }
}
