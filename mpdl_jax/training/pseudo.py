"""Pseudo pairs: decoded with the current weights, without gradient or dropout."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.decode import as_sentences
from mpdl_jax.decoding.loop import Text
from mpdl_jax.model.discriminators import Discriminators
from mpdl_jax.model.mappings import S_TO_X, S_TO_Y, X_TO_Y, Y_TO_S, Y_TO_X, Mapping
from mpdl_jax.training.engine import Engine

# For each value of method.dual: chain -> its passes. `x` makes x′ from ỹ, and `y` makes ỹ′ from x.
DUAL_CHAINS: dict[str, dict[str, tuple[Mapping, ...]]] = {
    "multi_pass": {"x": (S_TO_Y, Y_TO_X), "y": (X_TO_Y, Y_TO_S)},
    "inverse": {"x": (S_TO_X,)},
    "none": {},
}
BACK_TRANSLATIONS = {"into_s0": (S_TO_Y,), "into_s1": (Y_TO_S,)}


class Pseudo(NamedTuple):
    """What one chain made of its sources."""

    sources: Sequence[Tokens]
    middles: list[Tokens]  # After the first pass.
    texts: list[Tokens]
    usable: Bool[np.ndarray, " rows"]  # Neither empty nor unfinished, after any pass.
    weights: Float[np.ndarray, " rows"]

    @property
    def usable_texts(self) -> list[Tokens]:
        return [text for text, usable in zip(self.texts, self.usable, strict=True) if usable]


def decode_chains(
    engine: Engine, sources: dict[str, Sequence[Tokens]], step: int, stream: str = ""
) -> dict[str, Pseudo]:
    """Runs those chains of `sources` that the method has. The host waits once, for all of them."""
    method, size = engine.config.method, engine.config.training.batch_size
    chains = DUAL_CHAINS[method.dual] | (BACK_TRANSLATIONS if method.transfer == "unpaired" else {})
    passes: dict[str, list[Text]] = {}
    for name in (name for name in chains if name in sources):
        text, passes[name] = engine.decoder.put(sources[name], size), []
        for number, mapping in enumerate(chains[name]):
            text = engine.decode(mapping, text, step, f"{stream}{name} {number}")
            passes[name].append(engine.programs.share(text))
    if not passes:
        return {}

    scores = {}
    if method.dual == "multi_pass":
        finals = Discriminators(passes["x"][-1], passes["y"][-1])
        by_x, by_y = engine.programs.weigh(engine.state.discriminators, engine.embeddings, finals)
        scores = ({"x": by_x} if method.use_dx else {}) | ({"y": by_y} if method.use_dy else {})
    passes, scores = jax.device_get((passes, scores))

    pseudo = {}
    for name, texts in passes.items():
        usable = (texts[-1].finished & (texts[-1].lengths > 0))[:size]
        weights = np.where(usable, scores[name][:size] if name in scores else 1.0, 0.0)
        middles, last = as_sentences(texts[0])[:size], as_sentences(texts[-1])[:size]
        pseudo[name] = Pseudo(sources[name], middles, last, np.asarray(usable), weights)
    return pseudo
