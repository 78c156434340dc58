"""One tower: a backbone that is told its mapping by a tag.

A tower that trains all its weights adds the tag's vector after attention in every block. One with adapters lets the
tag gate them, and is stored without its backbone, which is frozen and which both towers share.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from data_pipeline.packing import TAGS, MicroBatch, Rows
from mpdl_jax.models.backbone import PLAIN, Attention, Backbone, Block, KeysValues, Options, States, Steering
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
        cls, backbone: Backbone, rank: int, rng: np.random.Generator, form: Form = "joint", prefix: tuple[int, ...] = ()
    ) -> "Tower":
        """On the host. It starts as the base model, under every tag."""
        if rank:
            return cls(None, None, new_adapters(backbone, rank, rng), form, prefix)
        return cls(backbone, np.zeros((TAGS, backbone.sizes.width), np.float32), None, form, prefix)

    def on(self, base: Backbone | None) -> "Tower":
        """Ready to run. `base` is the frozen backbone of a run with adapters."""
        return self if base is None else Tower(base, None, self.adapters, self.form, self.prefix)

    def off_for(self, tag: tuple[float, ...]) -> "Tower":
        return Tower(self.backbone, None, off_for(self.adapters, tag), self.form, self.prefix)

    def __call__(self, batch: MicroBatch, options: Options = PLAIN) -> Float[Array, "targets width"]:
        """The final states from which the targets are predicted."""
        prefix = None if batch.prefix_tags is None else self.read_prefix(jnp.asarray(batch.prefix_tags), options)
        return self.read(batch.rows, prefix, options, jnp.asarray(batch.targets.places))[0][0]

    def read_prefix(self, tags: Float[Array, "slots tags"], options: Options) -> Prefix:
        """Without dropout, since no one example could seed it."""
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
        tokens, segments, positions, target_positions, tags, noise = map(jnp.asarray, rows)
        positions += len(self.prefix)
        same = segments[:, :, None] == segments[:, None]
        attention = Attention((same & (positions[:, :, None] >= positions[:, None]),), positions)
        dropout, steering = Dropout(noise, options.dropout).at(positions), self.steering(tags, options.platform)
        if self.form == "joint":
            attention = attention if prefix is None else _with_prefix(attention, prefix, tags)
            return self.backbone(tokens, positions, attention, steering, options, dropout, places)

        # Every block's source keys and values come from the last states of an untagged pass.
        encoded, _ = self.backbone(
            tokens, positions, attention, self.steering(0 * tags, options.platform), options, dropout.at(0)
        )
        in_source = target_positions < 0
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


def _with_prefix(attention: Attention, prefix: Prefix, tags: Float[Array, "rows length tags"]) -> Attention:
    """All slots' keys stand in one row before the rows' own. A position sees those of its tag's slot."""
    slots, _, length, _ = prefix.keys_values[0][0].shape
    extra = -(slots * length) % KEYS_MULTIPLE

    def in_one_row(part: Array) -> Array:
        joined = part.swapaxes(0, 1).reshape(1, part.shape[1], slots * length, -1)
        return jnp.pad(joined, ((0, 0), (0, 0), (0, extra), (0, 0)))

    own_slot = (tags[:, :, None] == prefix.tags).all(-1)
    own_slot &= own_slot.cumsum(-1) == 1  # Two slots may have one tag.
    seen = jnp.pad(own_slot.repeat(length, -1), ((0, 0), (0, 0), (0, extra)))
    positions = jnp.broadcast_to(jnp.arange(slots * length + extra) % length, (len(tags), seen.shape[-1]))
    assert attention.key_positions is not None
    return Attention(
        (jnp.concatenate([seen, attention.masks[0]], -1),),
        jnp.concatenate([positions, attention.key_positions], -1),
        jax.tree.map(in_one_row, prefix.keys_values),
    )
