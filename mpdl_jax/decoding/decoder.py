"""Decoding over a mesh. Each device runs its own token loop on its own rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from data_pipeline.batches import randomness
from data_pipeline.tokenizer import Tokens
from mpdl_jax.config import Decoding
from mpdl_jax.decoding.decode import Tags, as_text, decode
from mpdl_jax.decoding.loop import Loop, Text
from mpdl_jax.decoding.sampling import Keys
from mpdl_jax.devices import BY_ROWS, WHOLE, Devices
from mpdl_jax.model.mappings import Mapping
from mpdl_jax.model.tower import Tower


def row_keys(seed: int, stream: str, step: int, rows: int, first_row: int = 0) -> np.ndarray:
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
        on_cpu = self.devices.platform == "cpu"
        return Loop(self.end_id, self.max_tokens, block_steps=1 if on_cpu else 5, shed_rows=on_cpu)

    def put(self, sentences: Sequence[Tokens], rows: int, width: int | None = None) -> Text:
        each = self.devices.round_up(rows) // self.devices.count
        return self.devices.assemble(
            lambda n: as_text(sentences[n * each : (n + 1) * each], each, width or self.max_tokens, self.end_id)
        )

    def __call__(self, tower: Tower, mapping: Mapping, sources: Text, keys: np.ndarray, settings: Decoding) -> Text:
        """Returns at once; the result stays on the devices, ready to be the next pass's source."""
        tags = np.tile(np.array(mapping.tag, np.float32), (len(keys), 1))
        return self.program(tower, sources, *self.devices.put((tags, keys), self.devices.by_rows), settings)

    @partial(jax.jit, static_argnums=(0, 5))
    def program(self, tower: Tower, sources: Text, tags: Tags, keys: Keys, settings: Decoding) -> Text:
        local = self.devices.each(partial(decode, settings=settings, loop=self.loop), WHOLE, *[BY_ROWS] * 3)
        return local(self.devices.cast(tower), sources, tags, keys)
