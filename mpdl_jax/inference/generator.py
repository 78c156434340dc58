"""Texts in, texts out, in batches of a few shapes. A row's text depends on the seed and its number alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from data_pipeline.errors import UserError
from data_pipeline.template import Template
from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.decoder import Decoder, Pass, row_keys
from mpdl_jax.decoding.text import as_sentences
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.prompted import prompted_template
from mpdl_jax.inference.rerank import best_candidates
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method.mappings import FORWARD, REPLY, REWRITE, S_TO_X, S_TO_Y, X_TO_Y, Mapping
from mpdl_jax.models.incremental import Decodable
from mpdl_jax.runtime.flat import flatten_modules
from mpdl_jax.settings.config import Decoding, Generation
from mpdl_jax.terminal import warn

BATCH_ROWS = (4, 16, 64)
WIDTH_STEP = 4  # Longer sources than training saw fall into widths that grow by this factor.
MOST_POSITIONS = 2048  # Attention's memory grows with their square.


class Decoded(NamedTuple):
    sentences: list[Tokens]
    finished: Bool[np.ndarray, " rows"]


def batch_rows(max_tokens: int, width: int, beams: int) -> int:
    """The largest batch for sources of this width. It bounds the cache's size."""
    room = BATCH_ROWS[-1] * max_tokens // (width * beams)
    return max(size for size in BATCH_ROWS if size <= max(room, BATCH_ROWS[0]))


@dataclass(frozen=True)
class Generator:
    weights: Weights
    prompted: Template | None = None  # If given, the untrained base decodes, under this template.

    def reply(
        self, contexts: Sequence[str | Sequence[str]], style: int, settings: Generation, seed: int, first_row: int = 0
    ) -> list[str]:
        if not contexts:
            return []
        if settings.prompted and not self.prompted:
            template = prompted_template(self.weights.run, (settings.prompt_s0, settings.prompt_s1)[style])
            return Generator(self.weights, template).reply(contexts, style, settings, seed, first_row)
        each = settings.rerank
        sources = [source for source in self.encode(contexts, first_row) for _ in range(each)]
        strength, rows = style * settings.strength, first_row * each
        if style and self.weights.run.config.method.dual == "none" and not self.prompted:
            everyday = self.decode(X_TO_Y, sources, settings.reply, seed, rows)  # The pipeline: x → y → ỹ.
            rewriting = Mapping(FORWARD, REWRITE, strength)
            replies, finished = self.decode(rewriting, everyday.sentences, settings.rewrite, seed, rows)
            finished &= everyday.finished
        else:
            replies, finished = self.decode(Mapping(FORWARD, REPLY, strength), sources, settings.reply, seed, rows)
        if each > 1:
            last = self.weights.run.tokenizer.last_turns(sources)  # The backward tower learned to predict one turn.
            best = best_candidates(Probe(self.weights), last, replies, finished, strength, settings)
            replies = [replies[row] for row in best]
        return self.weights.run.tokenizer.decode(replies)

    def rewrite(
        self, texts: Sequence[str], style: int, settings: Generation, seed: int, first_row: int = 0
    ) -> list[str]:
        if self.weights.run.config.method.transfer == "none":
            raise UserError("This run has method.transfer=none, so it never learned to rewrite. Use `generate`.")
        mapping = Mapping(FORWARD, REWRITE, settings.strength) if style else S_TO_Y
        sources = self.encode(texts, first_row)
        rewritten, finished = self.decode(mapping, sources, settings.rewrite, seed, first_row)
        if settings.rewrite.beams > 1:  # Beam search always finds an end, if need be by leaving the rest unsaid.
            finished &= np.array([len(source) <= self._decoder.max_tokens for source in sources], bool)
        if not finished.all():
            warn(
                f"{(~finished).sum()} of {len(texts)} rewrites stop short at the run's limit of "
                f"{self._decoder.max_tokens} tokens; "
                f"the first is text {first_row + finished.argmin() + 1}."
            )
        return self.weights.run.tokenizer.decode(rewritten)

    def guess_contexts(self, replies: Sequence[str], settings: Decoding, seed: int) -> list[str]:
        guessed = self.decode(S_TO_X, self.encode(replies), settings, seed)
        return self.weights.run.tokenizer.decode(guessed.sentences)

    def encode(self, texts: Sequence[str | Sequence[str]], first_row: int = 0) -> list[Tokens]:
        """A text is one turn, or a conversation's."""
        sources = []
        for number, (source, dropped) in enumerate(self.within_window(texts), first_row + 1):
            if dropped:
                warn(f"Conversation {number} is over {self.window} tokens, so its {dropped} oldest turns are not read.")
            if len(source) > self.window:
                warn(f"Text {number} has {len(source)} tokens. The model reads only its last {self.window}.")
            sources.append(source[-self.window :])
        return sources

    def within_window(self, texts: Sequence[str | Sequence[str]]) -> list[tuple[Tokens, int]]:
        """Each as one source, with the number of its oldest turns that had to go."""
        tokenizer, conversations = self.weights.run.tokenizer, list(map(_turns, texts))
        encoded = iter(tokenizer.encode([turn.strip() for turns in conversations for turn in turns]))
        return [tokenizer.join_latest([next(encoded) for _ in turns], self.window) for turns in conversations]

    def decode(
        self, mapping: Mapping, sources: Sequence[Tokens], settings: Decoding, seed: int, first_row: int = 0
    ) -> Decoded:
        decoder, weights = self._decoder, self.weights
        tower, base = flatten_modules(
            (weights.untrained(self.prompted.prefix), None)
            if self.prompted
            else (weights.tower(mapping.tower), weights.base)
        )
        keys = row_keys(seed, f"generate {mapping.tower} {mapping.operation}", 0, len(sources), first_row)
        widths = np.array([self._width(len(source)) for source in sources], int)
        decoded = Decoded(list(sources), np.ones(len(sources), bool))
        for width in np.unique(widths):
            waiting = np.flatnonzero(widths == width)
            most = batch_rows(decoder.max_tokens, width, settings.beams)
            for chosen in np.split(waiting, range(most, len(waiting), most)):
                rows = next(size for size in BATCH_ROWS if size >= len(chosen))
                batch = decoder.put([sources[row] for row in chosen.tolist()], rows, width)
                asked = Pass(tower, mapping.tag, batch, np.resize(keys[chosen], (rows, 2)), settings)
                (text,) = jax.device_get(decoder(partial(Decodable, base=base), asked))
                decoded.finished[chosen] = text.finished[: len(chosen)]
                for row, sentence in zip(chosen, as_sentences(text), strict=False):
                    decoded.sentences[row] = sentence
        return decoded

    @cached_property
    def _decoder(self) -> Decoder:
        run = self.weights.run
        template, ends = self.prompted or run.tokenizer.template, run.tokenizer.sentence_ends
        return Decoder(self.weights.devices, template, run.config.data.max_tokens, sentence_ends=ends)

    @cached_property
    def window(self) -> int:
        """The most tokens of a source."""
        template, most = self._decoder.template, self._decoder.max_tokens
        room = self.weights.run.architecture.positions - len(template.prefix)
        return max(min(room, MOST_POSITIONS) - most - len(template.suffix), most)

    def _width(self, length: int) -> int:
        width = self._decoder.max_tokens
        while width < length:
            width = min(width * WIDTH_STEP, self.window)
        return width


def _turns(text: str | Sequence[str]) -> Sequence[str]:
    return [text] if isinstance(text, str) else text
