"""A run as the server offers it: from a conversation to replies that grow."""

import asyncio
import math
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from data_pipeline.chat_template import with_system_prompt
from data_pipeline.errors import UserError
from data_pipeline.packing import TAGS
from data_pipeline.tokenizer import Tokens
from mpdl_jax.inference.chat import answer
from mpdl_jax.inference.context import fit_context
from mpdl_jax.inference.engine.sample import Ending, Sample
from mpdl_jax.inference.engine.scheduler import Scheduler
from mpdl_jax.inference.generator import Generator
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.rerank import best_candidates
from mpdl_jax.method.mappings import FORWARD, REPLY, Mapping
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Generation

KEPT_SYSTEM_MESSAGES = 64
Done = TypeVar("Done")


class TooLongError(UserError):
    pass


class Prompt(NamedTuple):
    turns: Sequence[str]  # Those that the model reads.
    ids: list[int]
    last: Tokens
    notes: list[str]  # What it does not read.
    room: int  # For the reply's tokens.


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    style: int
    settings: Generation
    stop: Sequence[str] = ()
    seed: int | None = None
    choices: int = 1


class Reply(NamedTuple):
    """Under reranking, its text is one candidate's until it has an ending, and then the best one's."""

    text: str
    tokens: int
    ending: Ending | None


class Character:
    """Without a scheduler, it gives whole replies one at a time, with the run's own settings, as `mpdl chat` does."""

    def __init__(
        self, name: str, generator: Generator, scheduler: Scheduler | None, place: tuple[int, int] = (0, 1)
    ) -> None:
        """`place` is this run's number among those of its scheduler, and their count."""
        self.name, self.generator, self.scheduler, self._place = name, generator, scheduler, place
        self.run: RunFolder = generator.weights.run
        self._probe, self._one_at_a_time = Probe(generator.weights), ThreadPoolExecutor(1)
        self._prefix_with = lru_cache(KEPT_SYSTEM_MESSAGES)(self._read_system_message)

    def warm_up(self) -> None:
        """Loads and compiles all that a request can need."""
        config = self.run.config
        prompt = self.prompt(["Hello."], None)
        if self.run.tokenizer.template.jinja:
            from transformers import PreTrainedTokenizerFast  # noqa: F401 (a system message would wait seconds for it)
        if self.scheduler:
            self._best(prompt, [prompt.last.tolist()], [True], 1.0, config.generation.model_copy(update={"rerank": 1}))
        for style in (0, 1):
            if not self.scheduler:
                answer(self.generator, prompt.turns, style, config.generation, 0, 0)
            if config.method.transfer != "none":
                self.generator.rewrite(["Hello."], style, config.generation, 0)

    def prompt(self, turns: Sequence[str], system: str | None, reserved: int = 1, forget: bool = False) -> Prompt:
        """`turns` begin and end with the user's, and must leave `reserved` tokens for the reply.

        With `forget`, the oldest go if they leave less than a quarter of the room.
        """
        tokenizer, template, notes = self.run.tokenizer, self.run.tokenizer.template, []
        takes_system = bool(template.jinja and self.scheduler)
        if system and not takes_system:
            notes.append("This model takes no system message, so it was not read.")
        prefix = self._prefix_with(system) if system and takes_system else template.prefix
        if len(turns) > 1 and not template.between_turns:
            notes.append("This model reads only the last message.")
            turns = turns[-1:]
        around, most = len(prefix) + len(template.suffix), self.run.architecture.positions
        if self.scheduler:
            most = min(self.scheduler.forward.slots, most)
        else:
            reserved = max(reserved, self.generator.batches.room - self.generator.window)
        budget = most - around - max(reserved, (most - around) // 4)
        context = fit_context(tokenizer, turns, budget if forget else math.inf)
        if (needed := len(context.source) + around + reserved) > most:
            raise TooLongError(
                f"The messages and the longest reply need {needed} tokens, and there is room for {most}. "
                "Send less, lower max_tokens, or start the server with a larger --context."
            )
        ids = [*prefix, *context.source.tolist(), *template.suffix]
        return Prompt(context.turns, ids, context.last, notes + context.notes, most - len(ids))

    async def replies(self, question: Question) -> AsyncGenerator[list[Reply], None]:
        """Every choice, as often as one has grown. Closing this stops the work."""
        seed = secrets.randbits(63) if question.seed is None else question.seed % 2**64
        if not self.scheduler:
            yield [await self.in_turn(partial(self._whole, question, seed, n)) for n in range(question.choices)]
            return
        changed, each = asyncio.Event(), question.settings.rerank
        samples = self._samples(question, seed, partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set))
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
            best = await self.in_turn(partial(self._best, question.prompt, *found, strength, question.settings))
            samples = [samples[row] for row in best]
        yield [Reply(sample.text, len(sample.tokens), sample.ending) for sample in samples]

    async def in_turn(self, work: Callable[[], Done]) -> Done:
        """For work on the device that is not the scheduler's."""
        return await asyncio.get_running_loop().run_in_executor(self._one_at_a_time, work)

    def _samples(self, question: Question, seed: int, notify: Callable[[], object]) -> list[Sample]:
        (number, count), settings = self._place, question.settings
        own = Mapping(FORWARD, REPLY, question.style * settings.strength).tag
        tag = (*[0.0] * TAGS * number, *own, *[0.0] * TAGS * (count - number - 1))
        most = min(settings.max_tokens, question.prompt.room)
        shared = question.prompt.ids, tag, settings.reply, most, question.stop, self.run.tokenizer
        rows = range(question.choices * settings.rerank)
        return [Sample(*shared, np.random.default_rng([seed, row]), notify) for row in rows]

    def _best(
        self, prompt: Prompt, replies: list[list[int]], finished: list[bool], strength: float, settings: Generation
    ) -> list[int]:
        contexts, judged = [prompt.last] * len(replies), [np.array(one, np.int32) for one in replies]
        return best_candidates(self._probe, contexts, judged, np.array(finished), strength, settings).tolist()

    def _whole(self, question: Question, seed: int, number: int) -> Reply:
        text, finished = answer(self.generator, question.prompt.turns, question.style, question.settings, seed, number)
        stops = [text.find(stop) for stop in question.stop if stop in text]
        text = text[: min(stops, default=None)].rstrip()
        return Reply(text, len(self.run.tokenizer.encode([text])[0]), "stop" if finished or stops else "length")

    def _read_system_message(self, system: str) -> tuple[int, ...]:
        """It follows the run's own system prompt, as a persona does."""
        prompt = "\n".join(filter(None, (self.run.config.model.system_prompt, system)))
        return with_system_prompt(self.run.path, self.run.tokenizer.template, prompt).prefix
