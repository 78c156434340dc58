"""Texts in, texts out. A text's result depends on the seed and its number alone."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from data_pipeline.errors import UserError
from data_pipeline.sentences import split_sentences, split_to_fit, unframed
from data_pipeline.tokenizer import Tokenizer, Tokens
from mpdl_jax.inference.batches import BatchDecoder
from mpdl_jax.inference.context import fit_context
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.rerank import best_candidates
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method.mappings import FORWARD, REPLY, REWRITE, S_TO_X, S_TO_Y, X_TO_Y, Mapping
from mpdl_jax.settings.config import Decoding, Generation
from mpdl_jax.terminal import warn

LONG_SENTENCE = 64  # Tokens, or twice a training row. A longer one is always rewritten in parts.
LEAST_KEPT = 0.75  # Of a long sentence's tokens. A shorter rewrite is made again, in parts.


class Generated(NamedTuple):
    texts: list[str]
    finished: Bool[np.ndarray, " texts"]  # False where the limit came before the model's end.

    def reported(self, settings: Generation, first_row: int = 0) -> list[str]:
        """The texts, after a warning if any of them is cut."""
        if cut := int((~self.finished).sum()):
            first = first_row + self.finished.argmin() + 1
            which = f"{cut} texts, of which the first is text {first}, stop" if cut > 1 else f"Text {first} stops"
            warn(f"{which} short {at_limit(settings)}")
        return self.texts


def at_limit(settings: Generation) -> str:
    return (
        f"at the limit of {settings.max_tokens} tokens, or of the model's positions. "
        "--max-tokens, or max_tokens in Python, sets that limit."
    )


class Generator:
    is_trained = True  # Whether its replies come from the run's towers.

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.batches = BatchDecoder(weights, self.tokenizer.template, lambda m: (weights.tower(m.tower), weights.base))
        self.by_sentence = True  # The paper's protocol rewrites each test text in one piece.

    @property
    def window(self) -> int:
        return self.batches.window

    @property
    def tokenizer(self) -> Tokenizer:
        return self.weights.run.tokenizer

    def styled(self, name: str) -> tuple[Self, int]:
        """The generator for a style's name, and that style's index there."""
        view, index = self.weights.run.styled(name)
        return type(self)(self.weights.of(view)), index

    def reply(
        self, contexts: Sequence[str | Sequence[str]], style: int, settings: Generation, seed: int, first_row: int = 0
    ) -> Generated:
        if not contexts:
            return Generated([], np.ones(0, bool))
        each, strength, batches = settings.rerank, style * settings.strength, self._replier(style, settings)
        sources = [source for source in self.encode(contexts, first_row, batches.window) for _ in range(each)]
        rows = first_row * each + np.arange(len(sources))
        is_pipeline = style and self.weights.run.config.method.dual == "none" and self.is_trained  # x → y → ỹ
        mapping = X_TO_Y if is_pipeline else Mapping(FORWARD, REPLY, strength)
        replies, finished = batches(mapping, sources, settings.reply, settings.max_tokens, seed, rows)
        texts = self.tokenizer.decode(replies)
        if is_pipeline:
            texts, whole = self._rewritten(Mapping(FORWARD, REWRITE, strength), texts, settings, seed, rows)
            replies, finished = self.tokenizer.encode(texts), finished & whole
        if each == 1:
            return Generated(texts, finished)
        last = self.tokenizer.last_turns(sources)  # The backward tower learned to predict one turn.
        best = best_candidates(Probe(self.weights), last, replies, finished, strength, settings)
        return Generated([texts[row] for row in best], finished[best])

    def rewrite(
        self, texts: Sequence[str], style: int, settings: Generation, seed: int, first_row: int = 0
    ) -> Generated:
        if self.weights.run.config.method.transfer == "none":
            raise UserError("This run has method.transfer=none, so it never learned to rewrite. Use `generate`.")
        mapping = Mapping(FORWARD, REWRITE, settings.strength) if style else S_TO_Y
        return self._rewritten(mapping, texts, settings, seed, first_row + np.arange(len(texts)))

    def guess_contexts(self, replies: Sequence[str], settings: Decoding, seed: int) -> list[str]:
        generation, rows = self.weights.run.config.generation, np.arange(len(replies))
        guessed, finished = self.batches(S_TO_X, self.encode(replies), settings, generation.max_tokens, seed, rows)
        return Generated(self.tokenizer.decode(guessed), finished).reported(generation)

    def encode(self, texts: Sequence[str | Sequence[str]], first_row: int = 0, window: int = 0) -> list[Tokens]:
        """Each text is one turn, or a conversation's."""
        sources, window = [], window or self.window
        for number, text in enumerate(texts, first_row + 1):
            context = fit_context(self.tokenizer, [text] if isinstance(text, str) else text, window)
            for note in context.notes:
                warn(f"Conversation {number}: {note}")
            if len(context.source) > window:
                warn(f"Text {number} has {len(context.source)} tokens. The model reads only its last {window}.")
            sources.append(context.source[-window:])
        return sources

    def _replier(self, style: int, settings: Generation) -> BatchDecoder:
        return self.batches

    def _rewritten(
        self,
        mapping: Mapping,
        texts: Sequence[str],
        settings: Generation,
        seed: int,
        rows: Int[np.ndarray, " texts"],
        most: int | None = None,
    ) -> Generated:
        """A sentence at a time, as the model learned it. Line breaks, indents and lists' markers stay as they are."""
        trained = self.weights.run.config.data.max_tokens
        frames = (self._frames(text, most or max(2 * trained, LONG_SENTENCE)) for text in texts)
        parts = [(row, place, *frame) for row, own in enumerate(frames) for place, frame in enumerate(own)]
        results, finished = [""] * len(texts), np.ones(len(texts), bool)
        if not parts:
            return Generated(results, finished)
        owners, places, _, words, _ = map(list, zip(*parts, strict=True))
        sources = self.encode(words)
        tokens, whole = self.batches(
            mapping, sources, settings.rewrite, settings.max_tokens, seed, rows[owners], np.array(places)
        )
        made = self.tokenizer.decode(tokens)
        # A model that meets a sentence beyond its training rows may leave the end unsaid.
        lost = [
            n for n, source in enumerate(sources) if trained < len(source) > len(tokens[n]) / LEAST_KEPT and whole[n]
        ]
        if lost and self.by_sentence and most is None:
            again = self._rewritten(mapping, [words[n] for n in lost], settings, seed, rows[owners][lost], trained)
            for n, text, ended in zip(lost, *again, strict=True):
                made[n], whole[n] = text, ended
        np.logical_and.at(finished, owners, whole)
        for (row, _, before, old, after), new in zip(parts, made, strict=True):
            if old and not new.strip() and self.by_sentence:
                warn(f"The model made nothing of {old[:60]!r}, so that stays as it is.")
                new = old
            results[row] += before + new.strip() + after
        return Generated(results, finished)

    def _frames(self, text: str, most: int) -> list[tuple[str, str, str]]:
        def fits(part: str) -> bool:
            return len(self.tokenizer.encode([part])[0]) <= min(most, self.batches.room // 2)

        if not (self.by_sentence and text.strip()):
            return [("", text.strip(), "")]
        return [unframed(part) for sentence in split_sentences(text) for part in split_to_fit(sentence, fits)]
