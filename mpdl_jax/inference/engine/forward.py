"""One pass of a tower over the next tokens of many sequences, which share one KV cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mpdl_jax.models.backbone import Attention, KeysValues, Options
from mpdl_jax.models.matrices import partition_specs
from mpdl_jax.models.products import project
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import REPLICATED, Devices
from mpdl_jax.runtime.flat import flat_jit, flatten_modules

MOST_SEQUENCES = 16
FEW_SLOTS, USUAL_SLOTS = 128, 1024


class Shape(NamedTuple):
    """Of a pass. Each is a program to compile."""

    tokens: int
    slots: int  # That it reads. If they are not the whole cache, they are gathered.


def serving_shapes(slots: int) -> list[Shape]:
    """The cheapest first. Short conversations do not pay for the room that long ones need."""
    usual = [Shape(1, FEW_SLOTS), *(Shape(tokens, min(slots, USUAL_SLOTS)) for tokens in (4, 16, 64))]
    return sorted({*usual, Shape(4, slots), Shape(64, slots)}, key=lambda shape: (shape.slots, shape.tokens))


class Token(NamedTuple):
    id: int
    tag: tuple[float, ...]
    slots: Sequence[int]  # Of its sequence so far. The last is its own.


class TokenBatch(NamedTuple):
    tokens: Int[np.ndarray, " size"]
    positions: Int[np.ndarray, " size"]
    slots: Int[np.ndarray, " size"]
    tags: Float[np.ndarray, "size tags"]
    mask: Bool[np.ndarray, "size slots"]
    places: Int[np.ndarray, " wanted"]
    read: Int[np.ndarray, " slots"] | None = None


class Forward:
    """Prompts and replies go through it alike, so a new request never makes the others wait for a whole pass."""

    def __init__(
        self, tower: Tower, tags: int, devices: Devices, shapes: Sequence[Shape], sequences: int = MOST_SEQUENCES
    ) -> None:
        """The last of the `shapes` is the largest, and reads the whole cache."""
        backbone, (self.most_tokens, self.slots) = tower.backbone, shapes[-1]
        self.sequences, self._shapes, self._tags, self._devices = sequences, shapes, tags, devices
        self._vocabulary = len(backbone.head)
        self._steering = tower.steering(jnp.zeros((1, 1, tags)), devices.platform)
        vectors = None if tower.tags is None else tower.tags[...]
        head = backbone.padded_head(devices.platform)
        self._weights: Any = flatten_modules((backbone, head, self._steering.per_block, vectors))
        platform = devices.platform
        self._cache_layout = jax.eval_shape(
            lambda: backbone.token_cache(backbone.init_cache(1, self.slots, platform), platform)
        )
        self._cache: KeysValues | None = None
        for shape in shapes:
            self._run(self._batch([], [], [shape]))

    def __call__(self, tokens: Sequence[Token], wanted: Sequence[int]) -> Float[np.ndarray, "wanted vocabulary"]:
        """The logits after those of `tokens` whose places are `wanted`."""
        return self._run(self._batch(tokens, wanted, self._shapes))[: len(wanted), : self._vocabulary]

    def forget(self) -> None:
        self._cache = None

    def close(self) -> None:
        """Frees its weights, which JAX's cache of its programs would keep alive."""
        self._weights = self._cache = None

    def _blank_cache(self) -> KeysValues:
        """Each array is its own, since all are updated in place."""
        blank = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), self._cache_layout)
        return jax.tree.map(jnp.copy, self._devices.put(blank, self._devices.replicated))

    def _run(self, batch: TokenBatch) -> Float[np.ndarray, "rows padded_vocabulary"]:
        """A pass that fails has used up the cache, so the next starts with a blank one."""
        cache, self._cache = self._cache or self._blank_cache(), None
        try:
            logits, cache = self._program(self._weights, cache, batch)
            on_host = np.asarray(logits)  # A device's error shows only here.
        except Exception:
            jax.tree.map(lambda array: array.delete(), cache)  # Or the traceback would keep it on the device.
            raise
        self._cache = cache
        return on_host

    def _batch(self, tokens: Sequence[Token], wanted: Sequence[int], shapes: Sequence[Shape]) -> TokenBatch:
        mask = np.zeros((len(tokens), self.slots), bool)
        for row, token in enumerate(tokens):
            mask[row, token.slots] = True
        used = mask.any(0)
        size, slots = next(shape for shape in shapes if shape.tokens >= len(tokens) and shape.slots >= used.sum())
        read = np.argsort(~used, kind="stable")[:slots].astype(np.int32) if slots < self.slots else None
        batch = TokenBatch(
            np.zeros(size, np.int32),
            np.zeros(size, np.int32),
            np.full(size, self.slots, np.int32),  # Padding is written nowhere.
            np.zeros((size, self._tags), np.float32),
            np.pad(mask if read is None else mask[:, read], ((0, size - len(tokens)), (0, 0))),
            np.zeros(min(size, self.sequences), np.int32),
            read,
        )
        for row, token in enumerate(tokens):
            batch.tokens[row], batch.positions[row], batch.slots[row] = token.id, len(token.slots) - 1, token.slots[-1]
            batch.tags[row] = token.tag
        batch.places[: len(wanted)] = wanted
        return batch

    @flat_jit(donate_argnums=2)
    def _program(self, weights: Any, cache: KeysValues, batch: Any) -> tuple[Array, KeysValues]:
        """Over a sharded base, every device has all the tokens."""
        on_each = self._devices.shard_map(self._pass, partition_specs(weights), REPLICATED, REPLICATED, out=REPLICATED)
        return on_each(weights, cache, batch)

    def _pass(self, weights: Any, cache: KeysValues, batch: Any) -> tuple[Array, KeysValues]:
        (backbone, head, per_block, vectors), platform = weights, self._devices.platform
        per_token = batch.tags if vectors is None else batch.tags @ vectors
        steering = self._steering._replace(per_block=per_block, per_token=per_token[None])
        attention = Attention((batch.mask[None],), cache=cache, slot=batch.slots, read=batch.read)
        states, cache = backbone(
            batch.tokens[None],
            batch.positions[None],
            attention,
            steering,
            Options(platform=platform),
            places=batch.places,
        )
        return project(states[0], head, platform, precise=True), cache
