// Connects the page's controls to the chats and to the rewriter.

import { Chat } from "./chat.js";
import { listModels, persistently, rewrite } from "./client.js";
import { showExchanges, showReplies } from "./view.js";

const WAITING = "The server is busy or out of reach. Trying again…";
const UNSAVED = "This browser cannot store the conversation, so a reload would lose it.";
const TOO_LONG = "This text is too long for the model. Shorten it.";
const MOST_REWRITTEN = 10000; // Characters.
const NEAR_THE_END = 40; // Pixels.
const $ = (id) => document.getElementById(id);
const say = (text) => ($("status").textContent = text);
const chats = new Map();
const kept = new Map();
let chat;
let follows = true; // Until the reader scrolls up.
let lastTop = 0;

const page = {
  changed(changed) {
    if (changed !== chat) return;
    showExchanges($("log"), chat.exchanges, chat.models);
    $("retry").disabled = $("start-over").disabled = !chat.exchanges.length;
    $("undo").hidden = !chat.canUndo;
    follows ? scrollToTheEnd() : ($("latest").hidden = false);
  },
  waiting(waits) {
    if (waits || $("status").textContent === WAITING) say(waits ? WAITING : "");
  },
  // Puts the message back into the box, unless something else is there.
  tooLong(refused, message) {
    if (refused !== chat || $("message").value) return false;
    $("message").value = message;
    say(TOO_LONG);
    return true;
  },
  unsaved: () => say(UNSAVED),
  settings: () => ({ strength: $("strength").valueAsNumber, rerank: $("best-of").hidden ? null : $("rerank").valueAsNumber }),
};

function isAtTheEnd() {
  const { scrollHeight, scrollTop, clientHeight } = $("log");
  return scrollHeight - scrollTop - clientHeight < NEAR_THE_END;
}

function scrollToTheEnd() {
  $("log").scrollTop = $("log").scrollHeight;
  $("latest").hidden = follows = true;
  lastTop = $("log").scrollTop;
}

// So that a reload of this tab finds the field as it was.
function keep(field, key, otherwise) {
  field.value = otherwise;
  try {
    field.value = sessionStorage.getItem(key) ?? otherwise;
    kept.set(field, key);
  } catch {
    page.unsaved();
  }
}

function choose(id) {
  chat = chats.get(id) ?? chats.values().next().value;
  const { id: name, mpdl: about } = chat.models[1];
  document.title = `${name} · mpdl-jax`;
  $("name").textContent = $("character").value = name;
  $("about").textContent = `${about.base}, step ${about.step}.${about.remembers ? "" : " It answers each message by itself."}`;
  $("best-of").hidden = about.rerank === null;
  $("show-rewrite").hidden = !about.rewrites;
  for (const dial of ["strength", "rerank"]) {
    keep($(dial), `${name}/${dial}`, about[dial] ?? 1);
    ($(dial).oninput = () => ($(`${dial}-value`).value = $(dial).value))();
  }
  $("rewrites").replaceChildren();
  chat.open();
  show("chat");
}

function show(tab) {
  if ($("status").textContent === TOO_LONG) say("");
  for (const name of ["chat", "rewrite"]) {
    $(name).hidden = name !== tab;
    $(`show-${name}`).ariaPressed = name === tab;
  }
  page.changed(chat);
  scrollToTheEnd();
}

function send() {
  const message = $("message").value.trim();
  if (!message || !chat) return;
  $("message").value = "";
  say("");
  chat.send(message);
  scrollToTheEnd();
}

async function rewriteInBothStyles() {
  const [text, { models }, { strength }] = [$("text").value, chat, page.settings()];
  if (!text.trim() || $("do-rewrite").disabled) return;
  if ([...text].length > MOST_REWRITTEN) return say(TOO_LONG);
  say("");
  $("do-rewrite").disabled = true;
  showReplies($("rewrites"), [{ text: "" }, { text: "" }], models);
  const inOneStyle = ({ id }) =>
    persistently(() => rewrite({ model: id, text, strength }), page.waiting).then(
      (answer) => ({ text: answer.text, ending: answer.finish_reason }),
      (error) => ({ text: "", ending: "failure", warnings: [error.message] }),
    );
  showReplies($("rewrites"), await Promise.all(models.map(inOneStyle)), models);
  $("do-rewrite").disabled = false;
}

function onSubmit(form, box, act, isWanted) {
  form.onsubmit = (event) => {
    event.preventDefault();
    act();
  };
  box.onkeydown = (event) => {
    if (event.key === "Enter" && isWanted(event) && !event.isComposing) form.onsubmit(event);
  };
}

onSubmit($("composer"), $("message"), send, (key) => !key.shiftKey);
onSubmit($("rewriter"), $("text"), rewriteInBothStyles, (key) => key.ctrlKey || key.metaKey);
keep($("message"), "draft", $("message").value);
window.onpagehide = () => kept.forEach((key, field) => sessionStorage.setItem(key, field.value));
$("retry").onclick = () => {
  chat.retry();
  scrollToTheEnd();
};
$("start-over").onclick = () => chat.startOver();
$("undo").onclick = () => chat.undo();
$("latest").onclick = scrollToTheEnd;
$("log").onscroll = () => {
  follows = isAtTheEnd() || (follows && $("log").scrollTop >= lastTop);
  lastTop = $("log").scrollTop;
  $("latest").hidden ||= follows;
};
new ResizeObserver(() => follows && scrollToTheEnd()).observe($("log"));
$("show-chat").onclick = () => show("chat");
$("show-rewrite").onclick = () => show("rewrite");
$("show-settings").onclick = () => ($("show-settings").ariaExpanded = !($("settings").hidden = !$("settings").hidden));
$("character").onchange = () => (location.hash = new URLSearchParams({ model: $("character").value }));

const models = await persistently(listModels, page.waiting).catch((error) => {
  say(error.message);
  throw error;
});
for (const model of models.filter(({ mpdl }) => !mpdl.everyday)) {
  const everyday = models.find(({ mpdl }) => mpdl.everyday && mpdl.run === model.mpdl.run);
  chats.set(model.id, new Chat([everyday, model], page));
  $("character").add(new Option(model.id, model.id));
}
$("character").hidden = !($("name").hidden = chats.size > 1);
(window.onhashchange = () => choose(new URLSearchParams(location.hash.slice(1)).get("model")))();
window.onstorage = () => {
  chat.reload();
  page.changed(chat);
};
