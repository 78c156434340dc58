"""One tower: a backbone that is told its mapping by a tag.

A tower that trains all its weights adds the tag's vector after attention in every block. One with adapters lets the
tag gate them, and is stored without its backbone, which is frozen and which both towers share.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from data_pipeline.packing import MicroBatch, Rows
from data_pipeline.spec import TAGS
from mpdl_jax.models.backbone import (
    PLAIN,
    Attention,
    Backbone,
    Block,
    KeysValues,
    Options,
    States,
    Steering,
    in_one_row,
)
from mpdl_jax.models.dropout import Dropout
from mpdl_jax.models.layers import with_linears
from mpdl_jax.models.lora import Adapters, adapting, new_adapters, off_for
from mpdl_jax.models.tensors import from_tensors, tensor_shapes, to_tensors
from mpdl_jax.runtime.platform import Platform

Form = Literal["joint", "routed"]
KEYS_MULTIPLE = 8  # cuDNN's attention needs an even number of keys.


class Prefix(NamedTuple):
    """The template's first tokens, read once under each tag for all the examples that have that tag."""

    tags: Float[Array, "slots tags"]
    keys_values: KeysValues  # One row for each slot.


class Tower(nnx.Module):
    def __init__(
        self,
        backbone: Backbone | None,
        tags: Float[ArrayLike, "tags width"] | None,
        adapters: Adapters | None,
        form: Form = "joint",
        prefix: tuple[int, ...] = (),
    ) -> None:
        self.backbone: Any = nnx.data(backbone)
        self.tags: Any = nnx.data(None if tags is None else nnx.Param(tags))
        self.adapters: Any = nnx.data(adapters)
        self.form, self.prefix = form, prefix

    @classmethod
    def new(
        cls,
        backbone: Backbone,
        rank: int,
        rng: np.random.Generator,
        form: Form = "joint",
        prefix: tuple[int, ...] = (),
        tags: int = TAGS,
    ) -> "Tower":
        """On the host. It starts as the base model, under every tag."""
        if rank:
            return cls(None, None, new_adapters(backbone, rank, rng, tags), form, prefix)
        return cls(backbone, np.zeros((tags, backbone.sizes.width), np.float32), None, form, prefix)

    def on(self, base: Backbone | None) -> "Tower":
        """Ready to run. `base` is the frozen backbone of a run with adapters."""
        return self if base is None else Tower(base, None, self.adapters, self.form, self.prefix)

    def off_for(self, tag: tuple[float, ...]) -> "Tower":
        return Tower(self.backbone, None, off_for(self.adapters, tag), self.form, self.prefix)

    def __call__(self, batch: MicroBatch, options: Options = PLAIN) -> Float[Array, "targets width"]:
        """The final states from which the targets are predicted."""
        rows, places = Rows(*map(jnp.asarray, batch.rows)), jnp.asarray(batch.targets.places)
        if batch.prefix_tags is None:
            return self.read(rows, None, options, places)[0][0]
        return self._read_with_prefix(rows, jnp.asarray(batch.prefix_tags), options, places)[0]

    def _read_with_prefix(
        self, rows: Rows, prefix_tags: Float[Array, "slots tags"], options: Options, places: Int[Array, " targets"]
    ) -> States:
        """The prefixes are dealt out as a few more columns, which saves a second pass over the weights.

        They get no dropout, since no one example could seed it.
        """
        (count, width), length = jnp.shape(rows.tokens), len(self.prefix)
        attention, dropout = _own_attention(rows, length, options)
        attention = _seeing_prefixes(attention, prefix_tags, length, jnp.asarray(rows.tags))
        total, (mask,) = len(prefix_tags) * length, attention.masks
        columns, keys = -(-total // (2 * count)) * 2, np.arange(mask.shape[-1])
        dealt = np.minimum(np.arange(count * columns), total - 1).reshape(count, columns)
        slots, positions = np.divmod(dealt, length)

        def before(first: ArrayLike, rest: ArrayLike) -> Array:
            return jnp.concatenate([jnp.asarray(first, jnp.result_type(rest)), rest], 1)

        sees = (keys >= length * slots[..., None]) & (keys <= dealt[..., None])
        attention = attention._replace(masks=(before(sees, mask),), shared=(columns, len(keys) - width))
        spared = before(np.ones_like(dealt), np.zeros((count, width), bool))
        return self.backbone(
            before(np.array(self.prefix)[positions], rows.tokens),
            before(positions, rows.positions + length),
            attention,
            self.steering(before(prefix_tags[slots], rows.tags), options.platform),
            options,
            Dropout(before(0 * dealt, jnp.broadcast_to(dropout.seeds, (count, width))), options.dropout, spared),
            places + (places // width + 1) * columns,
        )[0]

    def read_prefix(self, tags: Float[Array, "slots tags"], options: Options) -> Prefix:
        shape = (len(tags), len(self.prefix))
        tokens, positions = (jnp.broadcast_to(jnp.array(row), shape) for row in (self.prefix, np.arange(shape[1])))
        attention = Attention((positions[:, :, None] >= positions[:, None],))
        options = options._replace(platform=replace(options.platform, fused_attention=False))
        return Prefix(
            tags,
            self.backbone(tokens, positions, attention, self.steering(tags[:, None], options.platform), options)[1],
        )

    def read(
        self, rows: Rows, prefix: Prefix | None, options: Options, places: Int[Array, " targets"] | None = None
    ) -> tuple[States, KeysValues]:
        tokens, segments, positions, target_positions, tags, _ = map(jnp.asarray, rows)
        attention, dropout = _own_attention(rows, len(self.prefix), options)
        positions, steering = positions + len(self.prefix), self.steering(tags, options.platform)
        if self.form == "joint":
            if prefix is not None:
                attention = _seeing_prefixes(attention, prefix.tags, len(self.prefix), tags)
                keys = attention.masks[0].shape[-1] - tokens.shape[1]
                attention = attention._replace(cache=jax.tree.map(partial(in_one_row, keys=keys), prefix.keys_values))
            return self.backbone(tokens, positions, attention, steering, options, dropout, places)

        # Every block's source keys and values come from the last states of an untagged pass.
        encoded, _ = self.backbone(
            tokens, positions, attention, self.steering(0 * tags, options.platform), options, dropout.at(0)
        )
        in_source, same = target_positions < 0, segments[:, :, None] == segments[:, None]
        masks = (attention.masks[0] & ~in_source[:, None], same & in_source[:, None])
        attention = attention._replace(masks=masks, encoder=(in_source[..., None], encoded))
        positions = jnp.where(in_source, positions, target_positions)
        return self.backbone(tokens, positions, attention, steering, options, dropout.at(1), places)

    def steering(self, tags: Float[Array, "rows length tags"], platform: Platform) -> Steering:
        if self.adapters is not None:
            return adapting(self.adapters, tags, platform)
        return Steering(_add_after_attention, None, tags @ self.tags[...])

    def merged(self, tag: tuple[float, ...]) -> Backbone:
        """On the host: a plain model that runs one mapping of a joint tower without adapters."""
        tower = jax.device_get(self)
        sizes = tower.backbone.sizes.with_attention_bias()
        zeros = {name: np.broadcast_to(np.float32(0), shape) for name, shape in tensor_shapes(sizes).items()}
        plain = from_tensors(sizes, zeros | to_tensors(tower.backbone))
        for block in plain.blocks:
            bias: Any = block.attention_out.bias
            block.attention_out.bias = nnx.Param(bias[...] + np.array(tag, np.float32) @ tower.tags[...])
        return plain


def _add_after_attention(block: Block, _: None, vectors: States) -> Block:
    def tagged(name: str, linear: Callable[..., Array]) -> Callable[..., Array]:
        return (lambda *inputs: linear(*inputs) + vectors) if name == "attention_out" else linear

    return with_linears(block, tagged)


def _own_attention(rows: Rows, prefix_length: int, options: Options) -> tuple[Attention, Dropout]:
    segments, positions = jnp.asarray(rows.segments), jnp.asarray(rows.positions) + prefix_length
    mask = (segments[:, :, None] == segments[:, None]) & (positions[:, :, None] >= positions[:, None])
    return Attention((mask,), positions), Dropout(jnp.asarray(rows.noise), options.dropout).at(positions)


def _seeing_prefixes(
    attention: Attention, prefix_tags: Float[Array, "slots tags"], length: int, tags: Float[Array, "rows length tags"]
) -> Attention:
    """All slots' keys stand in one row before the rows' own. A position sees those of its tag's slot."""
    own_slot = (tags[:, :, None] == prefix_tags).all(-1)
    own_slot &= own_slot.cumsum(-1) == 1  # Two slots may have one tag.
    seen = jnp.pad(own_slot.repeat(length, -1), ((0, 0), (0, 0), (0, -(len(prefix_tags) * length) % KEYS_MULTIPLE)))
    positions = jnp.broadcast_to(jnp.arange(seen.shape[-1]) % length, (len(tags), seen.shape[-1]))
    assert attention.key_positions is not None
    mask = jnp.concatenate([seen, attention.masks[0]], -1)
    return Attention((mask,), jnp.concatenate([positions, attention.key_positions], -1))
