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

from mpdl_jax.models.attention import attend, attend_fused, from_cache, read_slots, to_cache, write_slot
from mpdl_jax.models.block_loop import loop_over_blocks
from mpdl_jax.models.dropout import NO_DROPOUT, Dropout, Rates
from mpdl_jax.models.layers import Linear, value_of
from mpdl_jax.models.matrices import FrozenMatrix, is_frozen
from mpdl_jax.runtime.platform import CPU, Platform

if TYPE_CHECKING:
    from mpdl_jax.models.architecture import Architecture

States = Float[Array, "rows length width"]
Heads = Float[Array, "rows heads length size"]
Masks = tuple[Bool[Array, "rows length keys"], ...]  # The results under each mask are averaged.
KeysValues = list[tuple[Heads, Heads]]  # A pair for each block. Under a loop, one pair with every block's heads.
CENTRING_STRIDE = 64


class Block(Protocol):
    """Attention itself is the backbone's. `platform` goes to every `Linear`."""

    attention_out: Linear

    def queries_keys_values(self, states: States, encoding: Any, platform: Platform) -> tuple[Heads, Heads, Heads]: ...

    def finish(self, states: States, attended: States, dropout: Dropout, platform: Platform) -> States: ...


class Steering(NamedTuple):
    """How a caller changes the blocks: `apply(block, its row of per_block, per_token)` stands in for each."""

    apply: Callable[[Block, Any, Any], Block]
    per_block: Any
    per_token: Float[Array, "rows length features"]


class Attention(NamedTuple):
    """What each position attends to."""

    masks: Masks
    key_positions: Int[Array, "rows keys"] | None = None  # They seed the dropout.
    cache: KeysValues | None = None  # It comes before the new keys. A cache of one row serves all rows.
    slot: Int[Array, "*length"] | None = None  # If given, the new keys are written into the cache here.
    read: Int[Array, " keys"] | None = None  # With a `slot`, the only slots that the masks speak of.
    # (columns, keys): the first columns of all rows, end to end, give so many keys that every row has in their place.
    shared: tuple[int, int] | None = None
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

    def encoding_of(self, block: Int[Array, ""], encoding: Any) -> Any:
        """For a family whose blocks do not all get the same."""
        return encoding

    def look_up(self, tokens: Int[Array, "rows length"]) -> States:
        return value_of(self.embedding)[tokens].astype(jnp.float32)

    @property
    def head(self) -> Any:
        return value_of(self.embedding if self.own_head is None else self.own_head)

    def padded_head(self, platform: Platform) -> FrozenMatrix:
        """In the compute type. It can be a copy, so make it once, outside any loop."""
        head, extra = self.head, -len(self.head) % platform.vocabulary_multiple
        if not is_frozen(head):
            if platform.compute_type != "float32":
                # GPT-2's rows share a large part, which changes no probability but would take most of 16 bits.
                head = head - head[::CENTRING_STRIDE].mean(0)
            head = FrozenMatrix(head.astype(platform.compute_type))
        return jax.tree.map(lambda a: jnp.pad(a, [(0, extra), (0, 0)][: a.ndim]), head) if extra else head

    def init_cache(self, rows: int, slots: int, platform: Platform) -> KeysValues:
        sizes = self.sizes
        pairs = 1 if sizes.is_deep else sizes.layers
        shape = (rows, sizes.layers // pairs * sizes.key_value_heads, slots, sizes.head_size)
        return [(to_cache(jnp.zeros(shape), platform),) * 2] * pairs

    def token_cache(self, cache: KeysValues, platform: Platform) -> KeysValues:
        """As the steps of decoding need it. With a pair for each block, those are not run by a loop."""
        if not (self.sizes.is_deep and platform.unroll_decoding):
            return cache
        return list(zip(*(jnp.split(part, self.sizes.layers, 1) for part in cache[0]), strict=True))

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
        platform, heads, cache = options.platform, self.sizes.key_value_heads, attention.cache
        states, encoding = self.embed(tokens, positions, dropout.at(len(self.blocks)))
        looped = self.sizes.is_deep and len(cache or ()) <= 1

        def run(number: Array, block: Block, own: Any, cached: Any, states: States, places: Any = None) -> Any:
            if attention.encoder is not None:
                states = jnp.where(*attention.encoder, states)
            steered, own_dropout = steering.apply(block, own, steering.per_token), dropout.at(number)
            found = steered.queries_keys_values(states, self.encoding_of(number, encoding), platform)
            queries, *seen = (part.astype(platform.activation_type) for part in found)
            new = [to_cache(part, platform) for part in seen]
            if attention.slot is not None:
                first = number * heads if looped else 0
                new = [write_slot(old, part, first, attention.slot) for old, part in zip(cached, new, strict=True)]
                seen = [from_cache(read_slots(whole, first, heads, attention.read), platform) for whole in new]
            elif cached is not None:
                seen = [_after(from_cache(old, platform), part) for old, part in zip(cached, seen, strict=True)]
            elif attention.shared:
                seen = [_with_shared(part, *attention.shared) for part in seen]
            drop = partial(own_dropout.at(2).attention, key_positions=attention.key_positions)
            kernel = attend_fused if platform.fused_attention else partial(attend, drop=drop, platform=platform)
            rest = (states, mean_attention(kernel, queries, seen[0], seen[1], attention.masks), own_dropout)
            if places is not None:  # Nothing reads the last block's other positions.
                *rest, per_token = jax.tree.map(partial(_at, places), (*rest, steering.per_token))  # type: ignore[assignment]
                steered = steering.apply(block, own, per_token)
            return steered.finish(*rest, platform), tuple(new)

        if looped:
            in_place = attention.slot is not None
            states, pair = loop_over_blocks(
                run, self.blocks, steering.per_block, cache and cache[0], in_place, states, options.rematerialize
            )
            return self.final_norm(states if places is None else _at(places, states)), [pair]

        # One jitted function for all blocks is traced once, not once a block.
        run, written = jax.jit(jax.checkpoint(run) if options.rematerialize else run, inline=True), []
        arrays, structure = jax.tree.flatten(steering.per_block)
        unstacked = list(map(jnp.unstack, arrays))
        for number, block in enumerate(self.blocks):
            own, last = (
                jax.tree.unflatten(structure, [rows[number] for rows in unstacked]),
                number == len(self.blocks) - 1,
            )
            states, pair = run(jnp.int32(number), block, own, cache and cache[number], states, places if last else None)
            written.append(pair)
        return self.final_norm(states), written


def mean_attention(kernel: Callable[..., Heads], queries: Heads, keys: Heads, values: Heads, masks: Masks) -> States:
    mixed = kernel(queries, keys, values, masks[0])
    for mask in masks[1:]:  # A source may be empty.
        mixed = (mixed + jnp.where(mask.any(-1)[:, None, :, None], kernel(queries, keys, values, mask), 0)) / 2
    return mixed.swapaxes(1, 2).reshape(len(mixed), mixed.shape[2], -1)


def _after(cached: Heads, new: Heads) -> Heads:
    return jnp.concatenate([jnp.broadcast_to(cached, (len(new), *cached.shape[1:])), new], 2)


def _with_shared(heads: Heads, columns: int, keys: int) -> Heads:
    return _after(in_one_row(heads[:, :, :columns], keys), heads[:, :, columns:])


def in_one_row(heads: Heads, keys: int) -> Heads:
    """Its rows end to end, cut or padded to so many keys."""
    joined = heads.swapaxes(0, 1).reshape(1, heads.shape[1], -1, heads.shape[3])[:, :, :keys]
    return jnp.pad(joined, ((0, 0), (0, 0), (0, keys - joined.shape[2]), (0, 0)))


def _at(places: Int[Array, " targets"], array: Array) -> Array:
    return array.reshape(1, -1, *array.shape[2:])[:, places] if array.ndim else array
