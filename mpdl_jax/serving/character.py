"""A run as the server offers it: from a conversation to replies that grow."""

import asyncio
import math
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from data_pipeline.chat_template import SystemTurns
from data_pipeline.errors import UserError
from data_pipeline.tokenizer import Tokens
from mpdl_jax.inference.chat import answer
from mpdl_jax.inference.context import fit_context
from mpdl_jax.inference.engine.penalties import Penalties
from mpdl_jax.inference.engine.sample import HALF_A_CHARACTER, Ending, Sample
from mpdl_jax.inference.engine.scheduler import Scheduler
from mpdl_jax.inference.generator import Generator
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.rerank import best_candidates
from mpdl_jax.method.mappings import FORWARD, REPLY, Mapping
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.serving.conversation import Conversation
from mpdl_jax.settings.config import Generation

Done = TypeVar("Done")


class TooLongError(UserError):
    pass


class Prompt(NamedTuple):
    turns: Sequence[str]  # Those that the model reads.
    ids: list[int]
    last: Tokens
    notes: list[str]  # What it does not read.
    room: int  # For the reply's tokens.
    begun: str  # The start of the reply, with which its `ids` end.


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    style: int
    settings: Generation
    max_tokens: int
    stop: Sequence[str] = ()
    seed: int | None = None
    choices: int = 1
    penalties: Penalties = field(default_factory=Penalties)


class Reply(NamedTuple):
    """Under reranking, its text counts only once it has an ending."""

    text: str
    tokens: int
    ending: Ending | None


class Character:
    """Without a scheduler, it gives whole replies one at a time, with the run's own settings, as `mpdl chat` does."""

    def __init__(
        self, name: str, generator: Generator, scheduler: Scheduler | None, place: tuple[int, int] = (0, 0)
    ) -> None:
        """`place` is how many tags of other runs its scheduler has before its own, and after them."""
        self.name, self.generator, self.scheduler, self._place = name, generator, scheduler, place
        self.run: RunFolder = generator.weights.run
        self._one_at_a_time, self._reranker = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._system_turns: SystemTurns | None = None
        if scheduler and self.run.tokenizer.template.jinja:
            with suppress(UserError):  # Some bases take no system message.
                self._system_turns = SystemTurns(self.run.path, self.run.tokenizer.template)

    @property
    def models(self) -> list[str]:
        """Its names in the API."""
        return [f"{self.name}:{style}" for style in self.run.config.data.all_names]

    def styled(self, name: str) -> tuple["Character", int]:
        """The character for a style's name, and that style's index there."""
        own = copy(self)
        own.generator, index = self.generator.styled(name)
        own.run = own.generator.weights.run
        return own, index

    def warm_up(self) -> None:
        """Loads and compiles all that a request can need."""
        config = self.run.config
        prompt = self.prompt(Conversation(["Hello."], "Be kind."))
        if self.scheduler:
            self._best(prompt, [prompt.last.tolist()], [True], 1.0, config.generation.model_copy(update={"rerank": 1}))
        for style in (0, 1):
            if not self.scheduler:
                answer(self.generator, prompt.turns, style, config.generation, 0, 0)
            if config.method.transfer != "none":
                self.generator.rewrite(["Hello."], style, config.generation, 0)

    def prompt(self, conversation: Conversation, forget: bool = False) -> Prompt:
        """With `forget`, the oldest turns go if they leave the reply less than a quarter of the room."""
        (turns, system, begun), tokenizer = conversation, self.run.tokenizer
        template, notes = tokenizer.template, []
        prefix, (reply,) = template.prefix, tokenizer.encode([begun.strip()])
        if system and self._system_turns:  # It follows the run's own system prompt, as a persona does.
            prefix = self._system_turns.prefix("\n".join(filter(None, (self.run.config.model.system_prompt, system))))
        elif system:
            notes.append("This model takes no system message, so it was not read.")
        if len(reply) and not self.scheduler:
            raise UserError("This model cannot continue a reply. End the messages with the user's.")
        if len(turns) > 1 and not template.between_turns:
            notes.append("This model reads only the last message.")
            turns = turns[-1:]
        around, most = len(prefix) + len(template.suffix) + len(reply), self.run.architecture.positions
        most = min(self.scheduler.forward.slots, most) if self.scheduler else most
        reserved = 1 if self.scheduler else self.generator.batches.room - self.generator.window
        budget = most - around - max(reserved, (most - around) // 4)
        context = fit_context(tokenizer, turns, budget if forget else math.inf)
        if (needed := len(context.source) + around + reserved) > most:
            more = ", or start the server with a larger --context" * (most < self.run.architecture.positions)
            raise TooLongError(f"This needs {needed} tokens, and there is room for {most}. Send less{more}.")
        ids = [*prefix, *context.source.tolist(), *template.suffix, *reply.tolist()]
        return Prompt(
            context.turns, ids, context.last, notes + context.notes, most - len(ids), begun * bool(len(reply))
        )

    async def replies(self, question: Question) -> AsyncGenerator[list[Reply], None]:
        """Every choice, as often as one has grown. Closing this stops the work."""
        seed = secrets.randbits(63) if question.seed is None else question.seed % 2**64
        if not self.scheduler:
            yield [await self.in_turn(partial(self._whole, question, seed, n)) for n in range(question.choices)]
            return
        changed, each = asyncio.Event(), question.settings.rerank
        samples = self._samples(question, seed, partial(_wake, asyncio.get_running_loop(), changed))
        self.scheduler.submit(samples)
        try:
            while True:
                await changed.wait()
                changed.clear()
                if failure := next((sample.failure for sample in samples if sample.failure), None):
                    raise self.generator.weights.not_finite() if isinstance(failure, FloatingPointError) else failure
                if all(sample.ending for sample in samples):
                    break
                yield [Reply(sample.text, len(sample.tokens), None) for sample in samples[::each]]
        finally:
            for sample in samples:
                sample.cancelled = True
        if each > 1:
            found = [sample.tokens for sample in samples], [sample.ending == "stop" for sample in samples]
            strength = question.style * question.settings.strength
            work = partial(self._best, question.prompt, *found, strength, question.settings)
            best = await asyncio.get_running_loop().run_in_executor(self._reranker, work)
            samples = [samples[row] for row in best]
        yield [Reply(sample.text, len(sample.tokens), sample.ending) for sample in samples]

    async def in_turn(self, work: Callable[[], Done]) -> Done:
        """For rewriting and whole replies, which can take long."""
        return await asyncio.get_running_loop().run_in_executor(self._one_at_a_time, work)

    def _samples(self, question: Question, seed: int, notify: Callable[[], object]) -> list[Sample]:
        (before, after), settings = self._place, question.settings
        own = self.run.styles.tag(Mapping(FORWARD, REPLY, question.style * settings.strength).tag)
        tag = (*[0.0] * before, *own, *[0.0] * after)
        most = min(question.max_tokens, question.prompt.room)
        shared = question.prompt.ids, tag, settings.reply, most, question.stop, self.run.tokenizer
        rows = range(question.choices * settings.rerank)
        sample = partial(Sample, *shared, notify=notify, penalties=question.penalties, begun=question.prompt.begun)
        return [sample(np.random.default_rng([seed, row])) for row in rows]

    def _best(
        self, prompt: Prompt, replies: list[list[int]], finished: list[bool], strength: float, settings: Generation
    ) -> list[int]:
        contexts, judged = [prompt.last] * len(replies), [np.array(one, np.int32) for one in replies]
        return best_candidates(
            Probe(self.generator.weights), contexts, judged, np.array(finished), strength, settings
        ).tolist()

    def _whole(self, question: Question, seed: int, number: int) -> Reply:
        text, finished = answer(self.generator, question.prompt.turns, question.style, question.settings, seed, number)
        stops = [text.find(stop) for stop in question.stop if stop in text]
        text = text[: min(stops, default=None)].rstrip()
        (tokens,) = self.run.tokenizer.encode([text])
        if len(tokens) > question.max_tokens:
            (text,) = self.run.tokenizer.decode([tokens[: question.max_tokens]])
            return Reply(text.rstrip(HALF_A_CHARACTER), question.max_tokens, "length")
        return Reply(text, len(tokens), "stop" if finished or stops else "length")


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The server has closed in mid-reply.
        loop.call_soon_threadsafe(event.set)
