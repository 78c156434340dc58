"""Runs chains on the devices, two passes at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.text import Text, as_sentences
from mpdl_jax.method.batch import Pseudo
from mpdl_jax.method.mappings import REPLY, Mapping
from mpdl_jax.method.pieces import Chain, Made
from mpdl_jax.settings.config import Decoding, Method

CHAINS_AT_ONCE = 2
Asked = tuple[Mapping, Text, str]  # A pass's mapping, its sources, and a name for its sampling keys.


class Queued(NamedTuple):
    """Chains whose texts are still on the devices."""

    sources: dict[str, Sequence[Tokens]]
    passes: dict[str, list[Text]]
    scores: dict[str, Float[Array, " rows"]]

    def read(self) -> Made:
        """The host waits once, for all of them."""
        passes, scores = jax.device_get((self.passes, self.scores))
        made = {}
        for name, sources in self.sources.items():
            texts, size = passes[name], len(sources)
            usable = (texts[-1].finished & (texts[-1].lengths > 0))[:size]
            weights = np.where(usable, scores[name][:size] if name in scores else 1.0, 0.0)
            middles, last = as_sentences(texts[0])[:size], as_sentences(texts[-1])[:size]
            made[name] = Pseudo(sources, middles, last, np.asarray(usable), weights)
        return made


def pass_settings(method: Method, mapping: Mapping) -> Decoding:
    return method.reply_pass if mapping.operation == REPLY else method.rewrite_pass


def rounds(chains: dict[str, Chain]) -> Iterator[tuple[int, dict[str, Mapping]]]:
    """A step's passes in the order they run, with their place in their chains. Those of a round run side by side."""
    for start in range(0, len(chains), CHAINS_AT_ONCE):
        some = {name: chains[name].passes for name in list(chains)[start : start + CHAINS_AT_ONCE]}
        for number in range(max(map(len, some.values()))):
            yield number, {name: passes[number] for name, passes in some.items() if number < len(passes)}


def queue_passes(
    chains: dict[str, Chain], sources: dict[str, Text], decode: Callable[[list[Asked]], list[Text]]
) -> dict[str, list[Text]]:
    """Each chain's text after each of its passes."""
    texts = {name: [text] for name, text in sources.items()}
    for number, mappings in rounds(chains):
        asked = [(mapping, texts[name][-1], f"{name} {number}") for name, mapping in mappings.items()]
        for name, text in zip(mappings, decode(asked), strict=True):
            texts[name].append(text)
    return {name: found[1:] for name, found in texts.items()}
