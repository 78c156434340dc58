"""Decoding over a mesh. Each device runs its own token loop on its own rows."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt32

from data_pipeline.batches import randomness
from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.decode import Prompts, as_text, decode, decode_stacked
from mpdl_jax.decoding.loop import Loop, Text
from mpdl_jax.method.mappings import Mapping
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import BY_ROWS, REPLICATED, Devices
from mpdl_jax.runtime.flat import flat_jit
from mpdl_jax.settings.config import Decoding


class Pass(NamedTuple):
    """One tower's decoding of one batch."""

    tower: Tower
    mapping: Mapping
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
    end_id: int
    max_tokens: int

    @property
    def loop(self) -> Loop:
        return Loop(self.end_id, self.max_tokens, self.devices.platform)

    def put(self, sentences: Sequence[Tokens], rows: int, width: int | None = None) -> Text:
        text = as_text(sentences, self.devices.round_up(rows), width or self.max_tokens, self.end_id)
        return self.devices.put(text, self.devices.by_rows)

    def __call__(self, *passes: Pass) -> list[Text]:
        """For passes of one shape that do not depend on each other. Each text stays on the devices."""

        def run(group: list[int]) -> dict[int, Text]:
            chosen = [passes[number] for number in group]
            towers, settings = [one.tower for one in chosen], tuple(one.settings for one in chosen)
            return dict(zip(group, self.program(towers, list(map(self._prompts, chosen)), settings), strict=True))

        texts = ChainMap(*self.devices.side_by_side(run, self.groups([one.settings for one in passes])))
        return [texts[number] for number in range(len(passes))]

    def groups(self, settings: Sequence[Decoding]) -> list[list[int]]:
        """Which passes share a loop. They are ordered by their settings, so that any order needs the same program."""
        numbers = range(len(settings))
        if self.devices.platform.stack_towers and all(one.beams == 1 for one in settings):
            return [sorted(numbers, key=lambda number: tuple(vars(settings[number]).values()))]
        return [[number] for number in numbers]

    @flat_jit(static_argnums=(0, 3))
    def program(self, towers: list[Tower], prompts: list[Prompts], settings: tuple[Decoding, ...]) -> list[Text]:
        def local(towers: list[Tower], prompts: list[Prompts]) -> list[Text]:
            if len(towers) > 1:
                return decode_stacked(towers, prompts, settings, self.loop)
            return [decode(towers[0], prompts[0], settings[0], self.loop)]

        cast = cast_linears(towers, self.devices.platform.compute_type)
        return self.devices.shard_map(local, REPLICATED, BY_ROWS)(cast, prompts)

    def _prompts(self, one: Pass) -> Prompts:
        tags = np.tile(np.array(one.mapping.tag, np.float32), (len(one.keys), 1))
        return Prompts(one.sources, *self.devices.put((tags, one.keys), self.devices.by_rows))  # type: ignore[arg-type]
