// Turns exchanges into elements. Every text is set as text, never as HTML.

const CUT_SHORT = "It stops short at the limit of its length.";

export function showExchanges(log, exchanges, models) {
  const shown = new Map([...log.children].map((article) => [article.dataset.id, article]));
  const articles = exchanges.map(({ id, message, replies }) => {
    const key = `${models[1].id}/${id}`;
    const article = shown.get(key) ?? element("article", "", element("p", "message", message), element("div", "replies"));
    article.dataset.id = key;
    showReplies(article.lastChild, replies, models);
    return article;
  });
  const kept = new Set(articles);
  shown.forEach((article) => kept.has(article) || article.remove());
  articles.forEach((article, place) => log.children[place] === article || log.insertBefore(article, log.children[place]));
}

export function showReplies(parent, replies, models) {
  const state = JSON.stringify(replies);
  if (parent.state === state) return; // Or a reader's selection would be lost at every token.
  parent.state = state;
  parent.ariaBusy = replies.some((reply) => !reply.ending);
  parent.replaceChildren(...replies.map((reply, side) => bubble(reply, models[side].mpdl.style)));
}

function bubble({ text, ending, warnings = [] }, style) {
  const notes = [...warnings, ...(ending === "length" ? [CUT_SHORT] : []), ...(ending === "stop" && !text ? ["The reply is empty."] : [])];
  return element(
    "div",
    "reply",
    element("p", "name", style),
    element("p", "text", ending ? text : `${text} …`.trim()),
    ...notes.map((note) => element("p", ending === "failure" ? "failure" : "hint", note)),
  );
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}
