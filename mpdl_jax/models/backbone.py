"""A causal language model with one forward pass, which serves training, prefill and decoding.

A family supplies `embed`, its blocks and `final_norm`. It knows nothing of tags or adapters.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from mpdl_jax.models.dropout import NO_DROPOUT, Dropout, Rates
from mpdl_jax.models.layers import Linear, attend, attend_fused, write_slot
from mpdl_jax.runtime.platform import CPU, Platform

if TYPE_CHECKING:
    from mpdl_jax.models.architecture import Architecture

States = Float[Array, "rows length width"]
Heads = Float[Array, "rows heads length size"]
Masks = tuple[Bool[Array, "rows length keys"], ...]  # The results under each mask are averaged.
KeysValues = list[tuple[Heads, Heads]]  # One pair for each block.


class Block(Protocol):
    """Attention itself is the backbone's. `weights_first` is the platform's, and goes to every `Linear`."""

    attention_out: Linear

    def queries_keys_values(self, states: States, encoding: Any, weights_first: bool) -> tuple[Heads, Heads, Heads]: ...

    def finish(self, states: States, attended: States, dropout: Dropout, weights_first: bool) -> States: ...


class Steering(NamedTuple):
    """How a caller changes the blocks: `apply(block, per_block[n], per_token)` stands in for block n."""

    apply: Callable[[Block, Any, Any], Block]
    per_block: Sequence[Any]
    per_token: Float[Array, "rows length features"]


class Attention(NamedTuple):
    """What each position attends to."""

    masks: Masks
    key_positions: Int[Array, "rows keys"] | None = None  # They seed the dropout.
    cache: KeysValues | None = None  # It comes before the new keys. A cache of one row serves all rows.
    slot: Int[Array, "*length"] | None = None  # If given, the new keys are written into the cache here.
    encoder: tuple[Bool[Array, "rows length 1"], States] | None = None  # Where every block reads these states instead.


class Options(NamedTuple):
    dropout: Rates = Rates()
    rematerialize: bool = False
    platform: Platform = CPU


PLAIN = Options()


class Backbone(nnx.Module):
    final_norm: Callable[[States], States]

    def __init__(self, sizes: "Architecture", blocks: Sequence[Block]) -> None:
        self.sizes = sizes
        self.embedding = nnx.Param(jnp.zeros((sizes.vocabulary_size, sizes.width)))
        self.own_head = None if sizes.tied_head else nnx.Param(jnp.zeros((sizes.vocabulary_size, sizes.width)))
        self.blocks = nnx.data(list(blocks))

    def embed(
        self, tokens: Int[Array, "rows length"], positions: Int[Array, "rows length"], dropout: Dropout
    ) -> tuple[States, Any]:
        """The first states, and the encoding of the positions that every block gets."""
        raise NotImplementedError

    def look_up(self, tokens: Int[Array, "rows length"]) -> States:
        return self.embedding[...][tokens].astype(jnp.float32)

    @property
    def head(self) -> Float[Array, "vocabulary width"]:
        return (self.embedding if self.own_head is None else self.own_head)[...]

    @property
    def compute_type(self) -> jnp.dtype:
        return self.blocks[0].attention_out.compute_type

    def padded_head(self, platform: Platform) -> Float[Array, "padded_vocabulary width"]:
        """In the type of the blocks' weights. It can be a copy, so make it once, outside any loop."""
        extra = -len(self.head) % platform.vocabulary_multiple
        return jnp.pad(self.head.astype(self.blocks[0].attention_out.weight[...].dtype), ((0, extra), (0, 0)))

    def init_cache(self, rows: int, slots: int) -> KeysValues:
        blank = jnp.zeros((rows, self.sizes.key_value_heads, slots, self.sizes.head_size), self.compute_type)
        return [(blank, blank) for _ in self.blocks]

    def __call__(
        self,
        tokens: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        attention: Attention,
        steering: Steering,
        options: Options = PLAIN,
        dropout: Dropout = NO_DROPOUT,
        places: Int[Array, " targets"] | None = None,
    ) -> tuple[States, KeysValues]:
        """The final states, as one row if only `places` in the flattened rows are wanted.

        The keys and values are the new ones, or with a `slot` the whole cache.
        """
        platform, kind = options.platform, self.compute_type
        states, encoding = self.embed(tokens, positions, dropout.at(len(self.blocks)))

        def run(block: Block, own: Any, cached: Any, states: States, dropout: Dropout, places: Any) -> tuple[Any, Any]:
            if attention.encoder is not None:
                states = jnp.where(*attention.encoder, states)
            steered = steering.apply(block, own, steering.per_token)
            queries, *new = (
                p.astype(kind) for p in steered.queries_keys_values(states, encoding, platform.weights_first)
            )
            seen = new
            if attention.slot is not None:
                seen = new = [write_slot(old, part, attention.slot) for old, part in zip(cached, new, strict=True)]
            elif cached is not None:
                seen = [_after(old, part) for old, part in zip(cached, new, strict=True)]
            drop = partial(dropout.at(2).attention, key_positions=attention.key_positions)
            kernel = attend_fused if platform.fused_attention else partial(attend, drop=drop)
            rest = (states, mean_attention(kernel, queries, seen[0], seen[1], attention.masks), dropout)
            if places is not None:  # Nothing reads the last block's other positions.
                *rest, per_token = jax.tree.map(partial(_at, places), (*rest, steering.per_token))  # type: ignore[assignment]
                steered = steering.apply(block, own, per_token)
            return steered.finish(*rest, platform.weights_first), tuple(new)

        # One jitted function for all blocks is traced once, not once a block.
        run = jax.jit(jax.checkpoint(run) if options.rematerialize else run, inline=True)
        written = []
        for number, (block, own) in enumerate(zip(self.blocks, steering.per_block, strict=True)):
            cached, last = attention.cache and attention.cache[number], number == len(self.blocks) - 1
            states, keys_values = run(block, own, cached, states, dropout.at(number), places if last else None)
            written.append(keys_values)
        return self.final_norm(states), written


def mean_attention(kernel: Callable[..., Heads], queries: Heads, keys: Heads, values: Heads, masks: Masks) -> States:
    mixed = kernel(queries, keys, values, masks[0])
    for mask in masks[1:]:  # A source may be empty.
        mixed = (mixed + jnp.where(mask.any(-1)[:, None, :, None], kernel(queries, keys, values, mask), 0)) / 2
    return mixed.swapaxes(1, 2).reshape(len(mixed), mixed.shape[2], -1)


def _after(cached: Heads, new: Heads) -> Heads:
    return jnp.concatenate([jnp.broadcast_to(cached, (len(new), *cached.shape[1:])), new], 2)


def _at(places: Int[Array, " targets"], array: Array) -> Array:
    return array.reshape(1, -1, *array.shape[2:])[:, places] if array.ndim else array
