"""The chat page. It loads nothing from elsewhere, and shows every text as plain text."""

import asyncio
import html
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gradio

from data_pipeline.errors import UserError
from mpdl_jax.inference.chat import never_silent
from mpdl_jax.inference.engine.forward import MOST_SEQUENCES
from mpdl_jax.serving.character import Character, Question
from mpdl_jax.serving.middleware import MAX_WAITING
from mpdl_jax.serving.protocol import MAX_CHARACTERS, MAX_RERANK, MAX_STRENGTH
from mpdl_jax.settings.config import Generation, samples

WAITING = "…"
REFRESH_SECONDS = 0.1


@dataclass(eq=False)
class Exchange:
    message: str
    replies: list[str] = field(default_factory=lambda: [WAITING, WAITING])  # By style.


@dataclass
class Chat:
    """One visitor's. A message shows at once, and is answered after those before it."""

    exchanges: list[Exchange] = field(default_factory=list)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def shown(self) -> list[list[dict[str, str]]]:
        return [
            [
                {"role": role, "content": html.escape(text)}  # Even without Markdown, Gradio reads HTML.
                for one in self.exchanges
                for role, text in (("user", one.message), ("assistant", one.replies[style]))
            ]
            for style in (0, 1)
        ]

    def turns_up_to(self, exchange: Exchange, style: int) -> list[str]:
        earlier = self.exchanges[: self.exchanges.index(exchange)]
        return [*(text for one in earlier for text in (one.message, one.replies[style])), exchange.message]


def build_page(characters: Sequence[Character]) -> Any:
    with gradio.Blocks(title=f"{characters[0].name} · mpdl-jax", analytics_enabled=False) as page:
        _reply_route(characters[0])
        if len(characters) == 1:
            _tabs(characters[0], True)
        for character in characters if len(characters) > 1 else ():
            with gradio.Tab(character.name), gradio.Tabs():
                _tabs(character, character is characters[0])
    return page.queue(max_size=MAX_WAITING, api_open=False, default_concurrency_limit=MOST_SEQUENCES)


def _tabs(character: Character, has_routes: bool) -> None:
    with gradio.Tab("Chat"):
        _chat_tab(character)
    if character.run.config.method.transfer != "none":
        with gradio.Tab("Rewrite"):
            _rewrite_tab(character, has_routes)


def _chat_tab(character: Character) -> None:
    async def answer(chat: Chat, message: str, settings: Generation, box: Any) -> AsyncIterator[Any]:
        chat.exchanges.append(exchange := Exchange(message))
        yield box, *chat.shown()
        async with chat.turn:
            if exchange in chat.exchanges:
                async with aclosing(_grow(character, chat, exchange, settings)) as growing:
                    async for _ in growing:
                        yield gradio.skip(), *chat.shown()
        yield gradio.skip(), *chat.shown()

    async def send(chat: Chat, text: str, strength: float, rerank: int) -> AsyncIterator[Any]:
        settings = _checked(character, text, strength, rerank)
        _questions(character, [[text]], settings, quiet=True)  # A message that is too long stays in the box.
        async for shown in answer(chat, text, settings, ""):
            yield shown

    async def retry(chat: Chat, strength: float, rerank: int) -> AsyncIterator[Any]:
        if not chat.exchanges:
            raise gradio.Error("There is no message to answer again yet.", print_exception=False)
        settings = _checked(character, chat.exchanges[-1].message, strength, rerank)
        async for shown in answer(chat, chat.exchanges.pop().message, settings, gradio.skip()):
            yield shown

    def start_over(chat: Chat) -> Any:
        chat.exchanges.clear()
        return gradio.skip(), *chat.shown()

    chat = gradio.State(Chat())
    with gradio.Row():
        columns = [
            gradio.Chatbot(
                label=name, render_markdown=False, latex_delimiters=[], buttons=[], height="32vh", min_width=280
            )
            for name in character.run.config.data.styles
        ]
    text = gradio.Textbox(label="Your message", max_lines=1, max_length=MAX_CHARACTERS, autofocus=True)
    with gradio.Row():
        buttons = [
            gradio.Button("Retry", size="md", min_width=80),
            gradio.Button("Start over", size="md", min_width=110),
        ]
        sending = [text.submit, gradio.Button("Send", variant="primary", size="md", min_width=80).click]
    with gradio.Row():
        dials = [_strength(character), _best_of(character)]
    if not character.run.tokenizer.template.between_turns:
        gradio.Markdown("This model answers each message by itself, without the earlier ones.")
    how = {
        "outputs": [text, *columns],
        "trigger_mode": "multiple",
        "show_progress": "hidden",
        "api_visibility": "private",
    }
    gradio.on(sending, send, [chat, text, *dials], **how)
    buttons[0].click(retry, [chat, *dials], **how)
    gradio.on([buttons[1].click, *(column.clear for column in columns)], start_over, chat, **how)


async def _grow(
    character: Character, chat: Chat, exchange: Exchange, settings: Generation
) -> AsyncGenerator[None, None]:
    """Fills in both styles' replies at once, until they are whole or the visitor has moved on."""
    remembers = bool(character.run.tokenizer.template.between_turns)
    turns = [chat.turns_up_to(exchange, style) if remembers else [exchange.message] for style in (0, 1)]
    questions, names = _questions(character, turns, settings), character.run.config.data.styles

    async def follow(question: Question) -> None:
        async for (reply,) in character.replies(question):
            exchange.replies[question.style] = reply.text if reply.ending else f"{reply.text} {WAITING}"
            if reply.ending == "length":
                gradio.Warning(
                    f"The reply in {names[question.style]} stops short at its limit of {reply.tokens} tokens."
                )

    pending = {asyncio.create_task(follow(question)) for question in questions}
    try:
        while pending and exchange in chat.exchanges:
            done, pending = await asyncio.wait(pending, timeout=REFRESH_SECONDS)
            for task in done:
                task.result()
            yield
    finally:
        for task in pending:
            task.cancel()


def _rewrite_tab(character: Character, has_route: bool) -> None:
    config = character.run.config

    async def rewrite(text: str, strength: float) -> list[str]:
        settings = _checked(character, text, strength)
        jobs = (partial(character.generator.rewrite, [text], style, settings, config.seed) for style in (0, 1))
        made = [await character.in_turn(job) for job in jobs]
        if not all(one.finished.all() for one in made):
            gradio.Warning("The model did not end a sentence, so that one stops short at its limit.")
        return [one.texts[0] for one in made]

    text = gradio.Textbox(label="Your text", max_lines=12, max_length=MAX_CHARACTERS)
    gradio.Markdown("It is rewritten a sentence at a time, and keeps its paragraphs.")
    strength, button = _strength(character), gradio.Button("Rewrite", variant="primary")
    with gradio.Row():
        outputs = [
            gradio.Textbox(label=f"Rewrite in {name}", lines=3, interactive=False) for name in config.data.styles
        ]
    route = {"api_name": "rewrite"} if has_route else {"api_visibility": "private"}
    gradio.on([text.submit, button.click], rewrite, [text, strength], outputs, trigger_mode="always_last", **route)


def _reply_route(character: Character) -> None:
    """Gradio's route /reply, for programs: one message, and a reply in each style."""
    seeds = itertools.count(character.run.config.seed)  # The same requests get the same replies after a restart.

    async def reply(text: str, strength: float, rerank: int) -> list[str]:
        questions = _questions(character, [[text]] * 2, _checked(character, text, strength, rerank))
        questions = [replace(question, seed=next(seeds)) for question in questions]
        replies = [[found async for found in character.replies(question)][-1][0] for question in questions]
        if any(reply.ending == "length" for reply in replies):
            gradio.Warning("A reply stops short at its limit.")
        return [reply.text for reply in replies]

    with gradio.Row(visible=False):
        inputs = [gradio.Textbox(), _strength(character), _best_of(character)]
        outputs = [gradio.Textbox(label=f"Reply in {name}") for name in character.run.config.data.styles]
        gradio.Button().click(reply, inputs, outputs, api_name="reply")


def _questions(
    character: Character, turns: Sequence[Sequence[str]], settings: Generation, quiet: bool = False
) -> list[Question]:
    try:
        prompts = [character.prompt(own, None, forget=True) for own in turns]
    except UserError as error:
        raise gradio.Error("This message is too long for the model. Shorten it.", print_exception=False) from error
    for note in {note for prompt in prompts for note in prompt.notes if not quiet}:
        gradio.Warning(note)
    return [Question(prompt, style, settings) for style, prompt in enumerate(prompts)]


def _checked(character: Character, text: object, strength: float, rerank: int = 1) -> Generation:
    if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_CHARACTERS:
        raise gradio.Error(f"Write between 1 and {MAX_CHARACTERS:,} characters.", print_exception=False)
    if not (0 <= strength <= MAX_STRENGTH and 1 <= rerank <= MAX_RERANK):
        raise gradio.Error("A slider's value is out of its range.", print_exception=False)
    own = never_silent(character.run.config.generation)
    return own.model_copy(update={"strength": strength, "rerank": int(rerank) if samples(own.reply) else 1})


def _strength(character: Character) -> Any:
    value = min(max(character.run.config.generation.strength, 0), MAX_STRENGTH)
    return gradio.Slider(0, MAX_STRENGTH, value, step=0.1, label="Strength of the style")


def _best_of(character: Character) -> Any:
    value = min(character.run.config.generation.rerank, MAX_RERANK)
    return gradio.Slider(
        1, MAX_RERANK, value, step=1, label="Best of", info="Above 1, a draft shows until the best reply replaces it."
    )
