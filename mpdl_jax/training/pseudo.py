"""Pseudo pairs: decoded with the current weights, without gradient or dropout."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.decode import as_sentences
from mpdl_jax.decoding.loop import Text
from mpdl_jax.method.mappings import S_TO_X, S_TO_Y, X_TO_Y, Y_TO_S, Y_TO_X, Mapping
from mpdl_jax.models.discriminators import Discriminators
from mpdl_jax.settings.config import Method
from mpdl_jax.training.engine import Engine

Chains = dict[str, tuple[Mapping, ...]]  # Name -> passes.
# For each value of method.dual. `x` makes x′ from ỹ, and `y` makes ỹ′ from x.
DUAL_CHAINS: dict[str, Chains] = {
    "multi_pass": {"x": (S_TO_Y, Y_TO_X), "y": (X_TO_Y, Y_TO_S)},
    "inverse": {"x": (S_TO_X,)},
    "none": {},
}
BACK_TRANSLATIONS: Chains = {"into_s0": (S_TO_Y,), "into_s1": (Y_TO_S,)}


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


class Queued(NamedTuple):
    """Chains whose texts are still on the devices."""

    sources: dict[str, Sequence[Tokens]]
    passes: dict[str, list[Text]]
    scores: dict[str, Float[Array, " rows"]]

    def read(self) -> dict[str, Pseudo]:
        """The host waits once, for all of them."""
        if not self.passes:
            return {}
        passes, scores = jax.device_get((self.passes, self.scores))
        pseudo = {}
        for name, texts in passes.items():
            size = len(self.sources[name])
            usable = (texts[-1].finished & (texts[-1].lengths > 0))[:size]
            weights = np.where(usable, scores[name][:size] if name in scores else 1.0, 0.0)
            middles, last = as_sentences(texts[0])[:size], as_sentences(texts[-1])[:size]
            pseudo[name] = Pseudo(self.sources[name], middles, last, np.asarray(usable), weights)
        return pseudo


NO_CHAINS = Queued({}, {}, {})


def rounds(method: Method) -> Iterator[tuple[int, dict[str, Mapping]]]:
    """A step's passes in the order they run, with their place in their chains. Those of a round run side by side."""
    for chains in (DUAL_CHAINS[method.dual], BACK_TRANSLATIONS if method.transfer == "unpaired" else {}):
        for number, mappings in enumerate(zip(*chains.values(), strict=True)):
            yield number, dict(zip(chains, mappings, strict=True))


def queue_chains(engine: Engine, sources: dict[str, Sequence[Tokens]], step: int, stream: str = "") -> Queued:
    """`sources` has the first texts of every chain that the method has."""
    method, size = engine.config.method, engine.config.training.batch_size
    passes: dict[str, list[Text]] = {}
    for number, mappings in rounds(method):
        texts = {name: passes[name][-1] if number else engine.decoder.put(sources[name], size) for name in mappings}
        asked = [(mapping, texts[name], f"{stream}{name} {number}") for name, mapping in mappings.items()]
        for name, text in zip(mappings, engine.decode(asked, step), strict=True):
            passes.setdefault(name, []).append(text)
    if not passes:
        return NO_CHAINS

    scores = {}
    if method.dual == "multi_pass":
        by_x, by_y = engine.weigh(Discriminators(passes["x"][-1], passes["y"][-1]))
        scores = ({"x": by_x} if method.use_dx else {}) | ({"y": by_y} if method.use_dy else {})
    return Queued(sources, engine.programs.gather(passes), scores)
