"""What a step has to work with: real text, and the pseudo text that the chains make of it.

x is a context, y an everyday text, s (the paper's ỹ) a styled text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipeline.batches import draw, randomness
from data_pipeline.prepared import Corpora, Sentences
from data_pipeline.tokenizer import Tokenizer, Tokens
from mpdl_jax.settings.config import Config

TEXTS = ("x", "y", "y_tra", "s_tra", "s_sty", "x_fresh")


@dataclass(frozen=True)
class Batch:
    """The paper's b sentences of each kind, as arrays of token ids."""

    x: list[Tokens]  # Dialogue pairs. Under data.history, a context has earlier turns joined to it.
    y: list[Tokens]
    y_tra: list[Tokens]  # Transfer pairs; under `unpaired`, unrelated lines of the two styles.
    s_tra: list[Tokens]
    s_sty: list[Tokens]  # Where the paper's two chains start.
    x_fresh: list[Tokens]
    step: int
    tokenizer: Tokenizer
    seed: int
    stream: str = ""  # Sets the draws of the discriminators' pretraining apart.
    x_styled: Sequence[Tokens] = ()  # Pairs whose reply has the style: a teacher's, a speaker's, or the user's.
    s_styled: Sequence[Tokens] = ()
    styled_weights: Float[np.ndarray, " pairs"] = field(default_factory=lambda: np.ones(0))

    def rng(self, name: str) -> np.random.Generator:
        """It depends only on the seed, the step and `name`, so a resumed run draws the same."""
        return randomness(self.seed, self.stream + name, self.step)


class Pseudo(NamedTuple):
    """What one chain made of its sources."""

    sources: Sequence[Tokens]
    middles: list[Tokens]  # After the first pass.
    texts: list[Tokens]
    usable: Bool[np.ndarray, " rows"]  # Neither empty nor unfinished, after any pass.
    weights: Float[np.ndarray, " rows"]  # 0 where it is not usable.

    @property
    def usable_texts(self) -> list[Tokens]:
        return [text for text, usable in zip(self.texts, self.usable, strict=True) if usable]


def draw_batch(config: Config, corpora: Corpora, tokenizer: Tokenizer, step: int, stream: str = "") -> Batch:
    def rows(sentences: Sentences, name: str, factor: int = 1) -> Int[np.ndarray, " rows"]:
        return draw(len(sentences), factor * config.training.batch_size, config.seed, stream + name, step)

    def take(sentences: Sentences, name: str) -> list[Tokens]:
        return sentences.take(rows(sentences, name))

    def contexts(name: str) -> list[Tokens]:
        return corpora.conversations(rows(corpora.contexts, name), tokenizer, config.data)

    if config.method.transfer == "paired":
        y_tra, s_tra = take(corpora.transfer_s0, "transfer"), take(corpora.transfer_s1, "transfer")
    else:
        y_tra, s_tra = take(corpora.replies, "unpaired s0"), take(corpora.style_text, "unpaired s1")
    x, y = contexts("dialogue"), take(corpora.replies, "dialogue")
    s_sty, x_fresh = take(corpora.style_text, "style"), contexts("contexts")
    batch = Batch(x, y, y_tra, s_tra, s_sty, x_fresh, step, tokenizer, config.seed, stream)
    if not (pairs := corpora.styled_pairs):
        return batch
    chosen, weights = rows(pairs[0], "speaker", config.training.styled_batch_factor), corpora.styled_weights
    weights = np.ones(len(chosen)) if weights is None else weights[chosen]
    return replace(batch, x_styled=pairs[0].take(chosen), s_styled=pairs[1].take(chosen), styled_weights=weights)
