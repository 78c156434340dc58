"""Sources in, texts out: one program, with a KV cache and no host callback.

Each device runs its own token loop on its own rows. Over a sharded base, the loops end together.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from data_pipeline.batches import randomness
from data_pipeline.template import Template
from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.beam import beam_search
from mpdl_jax.decoding.loop import Logits, TokenLoop
from mpdl_jax.decoding.sampling import Keys, sample
from mpdl_jax.decoding.text import Text, as_text
from mpdl_jax.runtime.devices import BY_ROWS, REPLICATED, Devices
from mpdl_jax.runtime.flat import flat_jit
from mpdl_jax.runtime.platform import Platform
from mpdl_jax.settings.config import Decoding

Tags = Float[Array, "passes tags"]


class LanguageModel(Protocol):
    @property
    def shed_to(self) -> tuple[int, ...]: ...

    @property
    def lockstep(self) -> bool: ...

    def prefill(self, sources: Int[Array, "rows width"], lengths: Int[Array, " rows"]) -> Any: ...

    def advance(self, tokens: Int[Array, " rows"], cache: Any, step: Int[Array, ""]) -> tuple[Logits, Any]: ...


class PassWeights(Protocol):
    """A pytree with the weights of one token loop's passes."""

    def cast(self, compute_type: str) -> "PassWeights": ...

    def partition_specs(self) -> Any: ...

    def incremental(self, tags: Tags, template: Template, platform: Platform, steps: int) -> LanguageModel: ...


class Pass(NamedTuple):
    """One tower's decoding of one batch."""

    tower: Any
    tag: tuple[float, ...]
    sources: Text
    keys: UInt32[np.ndarray, "rows 2"]
    settings: Decoding


def row_keys(seed: int, stream: str, step: int, rows: int, first_row: int = 0) -> UInt32[np.ndarray, "rows 2"]:
    """A sampling key for each global row, whatever the batch and the devices."""
    shared = randomness(seed, stream, step).integers(2**32)
    return np.stack([np.full(rows, shared), first_row + np.arange(rows)], 1).astype(np.uint32)


@dataclass(frozen=True)
class Decoder:
    devices: Devices
    template: Template
    max_tokens: int
    together: bool = False  # Whether the passes of one call share a loop.
    sentence_ends: tuple[int, ...] = ()

    @property
    def loop(self) -> TokenLoop:
        template, platform = self.template, self.devices.platform
        return TokenLoop(template.end_id, self.max_tokens, platform, template.other_ends, self.sentence_ends)

    def put(self, sentences: Sequence[Tokens], rows: int, width: int | None = None) -> Text:
        text = as_text(sentences, self.devices.round_up(rows), width or self.max_tokens, self.template.end_id)
        return self.devices.put(text, self.devices.by_rows)

    def __call__(self, weights_of: Callable[[list[Any]], PassWeights], *passes: Pass) -> list[Text]:
        """For passes of one shape that do not depend on each other. Each text stays on the devices.

        An empty or unfinished source gives an empty text at no cost, so empty rows can pad a batch.
        """

        def run(group: list[int]) -> dict[int, Text]:
            towers, tags, sources, keys, settings = zip(*(passes[number] for number in group), strict=True)
            texts = self.program(
                weights_of(list(towers)),
                self.devices.put(np.array(tags, np.float32), self.devices.replicated),
                list(sources),
                self.devices.put(list(keys), self.devices.by_rows),
                settings,
            )
            return dict(zip(group, texts, strict=True))

        texts = ChainMap(*self.devices.map_in_threads(run, self.groups([one.settings for one in passes])))
        return [texts[number] for number in range(len(passes))]

    def groups(self, settings: Sequence[Decoding]) -> list[list[int]]:
        """Which passes share a loop. They are ordered by their settings, so that any order needs the same program."""
        numbers = range(len(settings))
        if self.together and all(one.beams == 1 for one in settings):
            return [sorted(numbers, key=lambda number: tuple(vars(settings[number]).values()))]
        return [[number] for number in numbers]

    @flat_jit(static_argnums=(0, 5))
    def program(
        self, weights: PassWeights, tags: Tags, sources: list[Text], keys: list[Keys], settings: tuple[Decoding, ...]
    ) -> list[Text]:
        def local(weights: PassWeights, tags: Tags, sources: list[Text], keys: list[Keys]) -> list[Text]:
            model = weights.incremental(tags, self.template, self.devices.platform, self.loop.steps)
            loop, joined = (
                self.loop._replace(shed_to=model.shed_to, lockstep=model.lockstep),
                jax.tree.map(_joined, *sources),
            )
            lengths = joined.lengths * joined.finished
            cache = model.prefill(joined.tokens, lengths)
            if settings[0].beams > 1:
                return [beam_search(model.advance, cache, lengths > 0, settings[0], loop)]
            text = sample(model.advance, cache, _joined(*keys), lengths > 0, settings, loop)
            return [Text(*parts) for parts in zip(*(jnp.split(array, len(sources)) for array in text), strict=True)]

        cast = weights.cast(self.devices.platform.compute_type)
        return self.devices.shard_map(local, cast.partition_specs(), REPLICATED, BY_ROWS, BY_ROWS)(
            cast, tags, sources, keys
        )


def _joined(*parts: Array) -> Array:
    return jnp.concatenate(parts)
