"""Sources of any length -> the model's texts, in batches of a few shapes. No row's text depends on another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, UInt32

from data_pipeline.template import Template
from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.decoder import Decoder, Pass, row_keys
from mpdl_jax.decoding.text import as_sentences
from mpdl_jax.inference.soft_limit import soft_end
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method.mappings import Mapping
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.models.incremental import Decodable
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.flat import flatten_modules
from mpdl_jax.settings.config import Config, Decoding

BATCH_ROWS = (4, 16, 64)
USUAL_WIDTH = 48
WIDTH_STEP = 4  # Longer texts than training saw fall into widths that grow by this factor.
MOST_POSITIONS = 2048  # Of a source. Attention's memory grows with their square.
RESERVED = 256  # Positions that a source leaves to its reply, or a quarter of a small model's.


class Decoded(NamedTuple):
    sentences: list[Tokens]
    finished: Bool[np.ndarray, " rows"]  # False where the limit came before the model's end.


def usual_width(config: Config) -> int:
    """A training row's length, unless that leaves room for conversations, which most texts are not."""
    return min(config.data.max_tokens, USUAL_WIDTH)


def batch_rows(usual: int, slots: int, beams: int) -> int:
    """The largest batch whose rows each need so many slots of the cache."""
    room = BATCH_ROWS[-1] * 2 * usual // (slots * beams)
    return max(size for size in BATCH_ROWS if size <= max(room, BATCH_ROWS[0]))


@dataclass(frozen=True)
class BatchDecoder:
    weights: Weights
    template: Template
    tower_and_base: Callable[[Mapping], tuple[Tower, Backbone | None]]  # Those that run a mapping.

    @cached_property
    def room(self) -> int:
        """The tokens of a source and its target together."""
        return self.weights.run.architecture.positions - len(self.template.prefix + self.template.suffix)

    @cached_property
    def window(self) -> int:
        """The most tokens of a source."""
        return min(self.room - min(RESERVED, self.room // 4), MOST_POSITIONS)

    def __call__(
        self,
        mapping: Mapping,
        sources: Sequence[Tokens],
        settings: Decoding,
        max_tokens: int,
        seed: int,
        numbers: Int[np.ndarray, " rows"],
        parts: Int[np.ndarray, " rows"] | int = 0,
    ) -> Decoded:
        """A source's random draws depend on its text's number, and on which part of that text it is.

        Most texts are short, and a long KV cache slows every token. So only those that need more room get it.
        """
        keys = row_keys(seed, f"generate {mapping.tower} {mapping.operation}", 0, len(sources))
        keys[:, 0], keys[:, 1] = keys[:, 0] + np.asarray(parts, np.uint32), numbers
        decoded = Decoded(list(sources), np.zeros(len(sources), bool))
        limits = np.array([min(max_tokens, self.room - len(source)) for source in sources], int)
        widths = np.array([self._width(len(source)) for source in sources], int)
        for width in np.unique(widths).tolist():
            waiting = np.flatnonzero(widths == width)
            is_few = len(waiting) <= BATCH_ROWS[0] and not settings.soft_max_tokens  # Then compiling twice costs more.
            for steps in _budgets(width, min(max_tokens, self.room), settings.beams, is_few):
                most = batch_rows(usual_width(self.weights.run.config), width + steps, settings.beams)
                for start in range(0, len(waiting), most):
                    rows = waiting[start : start + most]
                    made = self._batch(mapping, [sources[row] for row in rows], settings, keys[rows], width, steps)
                    self._store(made, settings, rows, limits, decoded)
                waiting = waiting[~decoded.finished[waiting] & (limits[waiting] > steps)]
        return decoded

    def _batch(
        self,
        mapping: Mapping,
        sources: list[Tokens],
        settings: Decoding,
        keys: UInt32[np.ndarray, "rows 2"],
        width: int,
        steps: int,
    ) -> Decoded:
        weights, decoder = self.weights, Decoder(self.weights.devices, self.template, steps)
        tower, base = flatten_modules(self.tower_and_base(mapping))
        rows, hard = next(size for size in BATCH_ROWS if size >= len(sources)), {"soft_max_tokens": 0}
        batch = decoder.put(sources, rows, width)
        asked = Pass(
            tower,
            weights.run.styles.tag(mapping.tag),
            batch,
            np.resize(keys, (len(batch.lengths), 2)),
            settings.model_copy(update=hard),
        )
        (text,) = jax.device_get(decoder(partial(Decodable, base=base), asked))
        if text.broken.any():
            raise weights.not_finite()
        return Decoded(as_sentences(text)[: len(sources)], text.finished[: len(sources)])

    def _store(
        self,
        made: Decoded,
        settings: Decoding,
        rows: Int[np.ndarray, " chosen"],
        limits: Int[np.ndarray, " rows"],
        decoded: Decoded,
    ) -> None:
        for row, tokens, finished in zip(rows, *made, strict=True):
            within = tokens[: limits[row]]
            end = soft_end(within, settings, self.weights.run.tokenizer)
            decoded.sentences[row] = within[:end]
            decoded.finished[row] = end is not None or (finished and len(within) == len(tokens))

    def _width(self, length: int) -> int:
        width = usual_width(self.weights.run.config)
        while width < length:
            width = min(width * WIDTH_STEP, self.window)
        return width


def _budgets(first: int, last: int, beams: int, is_few: bool) -> list[int]:
    """Sampling repeats its tokens under a larger budget. A beam search takes longer the more room it has."""
    budgets = [last if is_few and beams == 1 else min(first, last)]
    while budgets[-1] < last:
        budgets.append(last if beams == 1 else min(budgets[-1] * WIDTH_STEP, last))
    return budgets
