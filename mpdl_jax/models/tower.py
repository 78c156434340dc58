"""One tower: a GPT-2 that is told its mapping by a tag added after attention in every block."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from data_pipeline.packing import TAGS, Rows
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.dropout import Dropout, Rates
from mpdl_jax.models.layers import LayerNorm, Linear, Tensors, attend, attend_fused, write_slot
from mpdl_jax.runtime.platform import CPU, Platform

Form = Literal["joint", "routed"]
States = Float[Array, "rows length width"]
Heads = Float[Array, "rows heads length size"]
Masks = tuple[Bool[Array, "rows length keys"], ...]  # The results under each mask are averaged.
KeysValues = list[tuple[Heads, Heads]]  # One pair for each block.


class Options(NamedTuple):
    dropout: Rates = Rates()
    rematerialize: bool = False
    platform: Platform = CPU


PLAIN = Options()


class Block(nnx.Module):
    def __init__(self, architecture: Architecture, tensors: Tensors, name: str) -> None:
        def linear(part: str) -> Linear:
            return Linear(tensors[f"{name}.{part}.weight"].T, tensors[f"{name}.{part}.bias"])  # type: ignore

        self.heads = architecture.heads
        self.attention_norm = LayerNorm(tensors, f"{name}.ln_1", architecture.norm_epsilon)
        self.attention_in, self.attention_out = linear("attn.c_attn"), linear("attn.c_proj")
        self.mlp_norm = LayerNorm(tensors, f"{name}.ln_2", architecture.norm_epsilon)
        self.mlp_in, self.mlp_out = linear("mlp.c_fc"), linear("mlp.c_proj")

    def queries_keys_values(self, states: States, weights_first: bool = False) -> tuple[Heads, Heads, Heads]:
        packed = self.attention_in(self.attention_norm(states), weights_first)
        packed = packed.astype(self.attention_in.weight[...].dtype)
        queries, keys, values = (
            part.reshape(*states.shape[:2], self.heads, -1).swapaxes(1, 2) for part in jnp.split(packed, 3, -1)
        )
        return queries, keys, values

    def finish(
        self, states: States, attended: States, tag: States, dropout: Dropout, weights_first: bool = False
    ) -> States:
        states = states + dropout.at(0).states(self.attention_out(attended, weights_first) + tag)
        inner = jax.nn.gelu(self.mlp_in(self.mlp_norm(states), weights_first), approximate=True)
        return states + dropout.at(1).states(self.mlp_out(inner, weights_first))


class Tower(nnx.Module):
    def __init__(self, architecture: Architecture, tensors: Tensors, form: Form = "joint") -> None:
        """`tensors` are under transformers' names. Tags start at zero, so the tower starts as the base model."""
        self.form = form
        self.embedding = nnx.Param(tensors["wte.weight"])
        self.position_embedding = nnx.Param(tensors["wpe.weight"])
        self.tags = nnx.Param(np.zeros((TAGS, architecture.width), np.float32))
        self.blocks = nnx.data([Block(architecture, tensors, f"h.{n}") for n in range(architecture.layers)])
        self.final_norm = LayerNorm(tensors, "ln_f", architecture.norm_epsilon)
        self.own_head = None if architecture.tied_head else nnx.Param(tensors["lm_head.weight"])

    @property
    def head(self) -> Float[Array, "vocabulary width"]:
        return (self.embedding if self.own_head is None else self.own_head)[...]

    @property
    def compute_type(self) -> jnp.dtype:
        return self.blocks[0].attention_in.weight[...].dtype

    def padded_head(self, platform: Platform) -> Float[Array, "padded_vocabulary width"]:
        """In the compute type. It is a copy, so make it once, outside any loop."""
        extra = -len(self.head) % platform.vocabulary_multiple
        return jnp.pad(self.head.astype(self.compute_type), ((0, extra), (0, 0)))

    def __call__(
        self, rows: Rows, places: Int[Array, " targets"], options: Options = PLAIN
    ) -> Float[Array, "targets width"]:
        """The final states at `places` in the flattened rows."""
        return self.read(rows, options, places)[0][0]

    def read(
        self, rows: Rows, options: Options = PLAIN, places: Int[Array, " targets"] | None = None
    ) -> tuple[States, KeysValues]:
        segments, positions = jnp.asarray(rows.segments), jnp.asarray(rows.positions)
        same = segments[:, :, None] == segments[:, None]
        causal = same & (positions[:, :, None] >= positions[:, None])
        dropout = Dropout(jnp.asarray(rows.noise), options.dropout).at(positions)
        tag = jnp.asarray(rows.tags) @ self.tags[...]
        stack = partial(self._stack, rows=rows, options=options)
        if self.form == "joint":
            return stack(self._embed(rows.tokens, positions), tag, (causal,), dropout, places)

        in_source = jnp.asarray(rows.target_positions) < 0
        encoded, _ = stack(self._embed(rows.tokens, positions), 0 * tag, (causal,), dropout.at(0))
        masks = (causal & ~in_source[:, None], same & in_source[:, None])
        states = self._embed(rows.tokens, jnp.maximum(rows.target_positions, 0))
        return stack(states, tag, masks, dropout.at(1), places, (in_source[..., None], encoded))

    def advance(
        self,
        tokens: Int[Array, " rows"],
        source_lengths: Int[Array, " rows"],
        tags: Float[Array, "rows 4"],
        cache: KeysValues,
        source_slots: int,
        step: Int[Array, ""],
        platform: Platform,
    ) -> tuple[Float[Array, "rows width"], KeysValues]:
        """One decoding step. In the cache, each source ends where `source_slots` does, and the target follows."""
        offsets = jnp.arange(cache[0][0].shape[2]) - source_slots
        source = ((offsets < 0) & (offsets >= -source_lengths[:, None]))[:, None]
        target = jnp.broadcast_to((offsets >= 0) & (offsets <= step), source.shape)
        masks = (source | target,) if self.form == "joint" else (target, source)
        positions = step + source_lengths * (self.form == "joint")
        states, tag = self._embed(tokens[:, None], positions[:, None]), (tags @ self.tags[...])[:, None]
        no_dropout = Dropout(jnp.zeros((), jnp.uint32))
        written = []
        for block, stored in zip(self.blocks, cache, strict=True):
            queries, *new = block.queries_keys_values(states, platform.weights_first)
            keys, values = (write_slot(old, part, source_slots + step) for old, part in zip(stored, new, strict=True))
            written.append((keys, values))
            attended = mean_attention(attend, queries, keys, values, masks)
            states = block.finish(states, attended, tag, no_dropout, platform.weights_first)
        return self.final_norm(states[:, 0]), written

    def _embed(self, tokens: Int[ArrayLike, "rows length"], positions: Int[ArrayLike, "rows length"]) -> States:
        return self.embedding[...][tokens] + self.position_embedding[...][positions]

    def _stack(
        self,
        states: States,
        tag: States,
        masks: Masks,
        dropout: Dropout,
        places: Int[Array, " targets"] | None = None,
        encoder: tuple[Bool[Array, "rows length 1"], States] | None = None,
        *,
        rows: Rows,
        options: Options,
    ) -> tuple[States, KeysValues]:
        def run(block: Block, states: States, dropout: Dropout, places: Array | None) -> tuple[States, tuple]:
            if encoder is not None:  # Every block's source keys and values come from the encoder's last states.
                states = jnp.where(*encoder, states)
            queries, keys, values = block.queries_keys_values(states, options.platform.weights_first)
            drop = partial(dropout.at(2).attention, key_positions=rows.positions)
            kernel = attend_fused if options.platform.fused_attention else partial(attend, drop=drop)
            inputs = (states, mean_attention(kernel, queries, keys, values, masks), tag, dropout)
            if places is not None:  # Nothing reads the last block's other positions.
                inputs = jax.tree.map(lambda array: array.reshape(1, -1, *array.shape[2:])[:, places], inputs)
            return block.finish(*inputs, options.platform.weights_first), (keys, values)

        # One jitted function for all blocks is traced once, not once a block.
        run = jax.jit(jax.checkpoint(run) if options.rematerialize else run, inline=True)
        states, cache = dropout.at(len(self.blocks)).states(states), []
        for number, block in enumerate(self.blocks):
            states, written = run(block, states, dropout.at(number), places if block is self.blocks[-1] else None)
            cache.append(written)
        return self.final_norm(states), cache


def mean_attention(kernel: Callable[..., Heads], queries: Heads, keys: Heads, values: Heads, masks: Masks) -> States:
    mixed = kernel(queries, keys, values, masks[0])
    for mask in masks[1:]:  # A source may be empty.
        mixed = (mixed + jnp.where(mask.any(-1)[:, None, :, None], kernel(queries, keys, values, mask), 0)) / 2
    return mixed.swapaxes(1, 2).reshape(len(mixed), mixed.shape[2], -1)
