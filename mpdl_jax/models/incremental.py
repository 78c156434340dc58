"""Towers as the token loop needs them: `prefill` reads the sources, and `advance` gives the next token's logits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from data_pipeline.packing import Rows, row_length
from data_pipeline.template import Template
from mpdl_jax.models.backbone import Attention, Backbone, KeysValues, Options
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.models.lora import concatenate_adapters
from mpdl_jax.models.matrices import is_sharded, partition_specs
from mpdl_jax.models.products import project
from mpdl_jax.models.tower import Prefix, Tower
from mpdl_jax.runtime.devices import AXIS
from mpdl_jax.runtime.platform import Platform

# A decoder's batch shrinks to each of these sizes as its rows finish. Each is one more loop to compile, so a deep
# model gets fewer. Two rows take a CPU no less time than four.
SHED_TO, DEEP_SHED_TO = (16, 8, 4, 1), (8,)
Sources = Int[Array, "rows width"]
Lengths = Int[Array, " rows"]


class KVCache(NamedTuple):
    """Each row has the prefix, then its source up to the last source slot, and then room for the target."""

    source_lengths: Lengths
    per_token: Float[Array, "rows 1 features"]  # Of the steering.
    keys_values: KeysValues


class Incremental:
    """One tower. The rows fall into equal groups, one for each of `tags`."""

    def __init__(
        self, tower: Tower, tags: Float[Array, "groups tags"], template: Template, platform: Platform, steps: int
    ) -> None:
        self.tower, self.tags, self.template, self.steps = tower, tags, template, steps
        self.options = Options(platform=replace(platform, fused_attention=False))
        self.head, self.steering = tower.backbone.padded_head(platform), tower.steering(tags[:, None], platform)
        self.lockstep = is_sharded(tower.backbone)
        self.skips_padding = tower.backbone.head.size >= platform.skip_padding_from
        self.shed_to = (DEEP_SHED_TO if tower.backbone.sizes.is_deep else SHED_TO) if self.skips_padding else ()

    def prefill(self, sources: Sources, lengths: Lengths) -> KVCache:
        tower, each = self.tower, len(lengths) // len(self.tags)
        prefix = tower.read_prefix(self.tags, self.options) if tower.prefix else None
        rows, lengths = _aligned_right(sources, lengths, self.template.suffix[:-1], self.tags.repeat(each, 0))
        if self.skips_padding:
            stored = self._read_packed(rows, lengths, prefix)
        else:
            stored = tower.read(rows, prefix, self.options)[1]
        before = [jax.tree.map(lambda part: part.repeat(each, 0), prefix.keys_values)] if prefix else []
        room = tower.backbone.init_cache(len(lengths), self.steps, self.options.platform)
        stored = jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), *before, stored, room)
        return KVCache(
            lengths, self.steering.per_token.repeat(each, 0), tower.backbone.token_cache(stored, self.options.platform)
        )

    def advance(
        self, tokens: Int[Array, " rows"], cache: KVCache, step: Int[Array, ""]
    ) -> tuple[Float[Array, "rows padded_vocabulary"], KVCache]:
        logits, cache = self.padded_logits(tokens, cache, step)
        return _without_padding(logits, len(self.tower.backbone.head)), cache

    def padded_logits(self, tokens: Int[Array, " rows"], cache: KVCache, step: Int[Array, ""]) -> tuple[Array, KVCache]:
        """At step 0, the template's last token is read in place of `tokens`."""
        tower, slots = self.tower, cache.keys_values[0][0].shape[2]
        offsets = jnp.arange(slots) - (slots - self.steps)
        source = (offsets < 0) & (offsets >= -cache.source_lengths[:, None]) | (jnp.arange(slots) < len(tower.prefix))
        target = jnp.broadcast_to((offsets >= 0) & (offsets <= step), source.shape)
        masks = (source | target,) if tower.form == "joint" else (target, source)
        positions = step + (len(tower.prefix) + cache.source_lengths) * (tower.form == "joint")
        attention = Attention(tuple(m[:, None] for m in masks), cache=cache.keys_values, slot=slots - self.steps + step)
        tokens = jnp.where(step == 0, self.template.suffix[-1], tokens)
        steering = self.steering._replace(per_token=cache.per_token)
        states, stored = tower.backbone(tokens[:, None], positions[:, None], attention, steering, self.options)
        logits = project(states[:, 0], self.head, self.options.platform, precise=True)
        return logits, cache._replace(keys_values=stored)

    def _read_packed(self, padded: Rows, lengths: Lengths, prefix: Prefix | None) -> KeysValues:
        """Padding would be most of the work, so the sources are packed, and read a row at a time.

        A source that repeats the one before it, as when several replies are sampled, is not read again.
        """
        count, width = jnp.shape(padded.tokens)
        length = row_length(width, Template.plain(0))
        most_rows = -(-count // 2)  # Any two sources fit a row.

        def first_fit(used: Array, size: Array) -> tuple[Array, Array]:
            row = jnp.argmax(used + size <= length)
            return used.at[row].add(size), row * length + used[row]

        described = jnp.column_stack([padded.tokens, lengths, padded.tags[:, 0]])  # type: ignore[index]
        new = jnp.append(True, (described[1:] != described[:-1]).any(1))
        used, starts = jax.lax.scan(first_fit, jnp.zeros(most_rows, jnp.int32), lengths * new)
        read = (padded.segments != 0) & new[:, None]
        places = jnp.where(read, starts[:, None] + padded.positions, most_rows * length)

        def pack(array: Array) -> Array:
            flat = jnp.zeros((most_rows * length, *array.shape[2:]), array.dtype).at[places].set(array, mode="drop")
            return flat.reshape(most_rows, 1, length, *array.shape[2:])

        packed = jax.tree.map(pack, padded)

        def read_row(row: Array, cache: KeysValues) -> KeysValues:
            _, written = self.tower.read(jax.tree.map(lambda array: array[row], packed), prefix, self.options)
            return jax.tree.map(lambda whole, part: whole.at[row].set(part[0]), cache, written)

        filled = jax.lax.pmax((used > 0).sum(), AXIS) if self.lockstep else (used > 0).sum()
        blank = self.tower.backbone.init_cache(most_rows, length, self.options.platform)
        cache = jax.lax.fori_loop(0, filled, read_row, blank)
        originals = jax.lax.cummax(jnp.arange(count) * new)
        rows, columns = jnp.divmod(jnp.minimum(places[originals], most_rows * length - 1), length)
        return jax.tree.map(lambda whole: whole[rows, :, columns].swapaxes(1, 2), cache)


class Stacked:
    """Several whole towers as one, each with an equal group of the rows. Its cache cannot shed rows."""

    shed_to, lockstep = (), False

    def __init__(
        self, towers: Sequence[Tower], tags: Array, template: Template, platform: Platform, steps: int
    ) -> None:
        self.vocabulary, self.count = len(towers[0].backbone.head), len(towers)
        heads = jax.tree.map(lambda *parts: jnp.stack(parts), *(t.backbone.padded_head(platform) for t in towers))
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *towers)

        def on_each(method: Callable[..., Any], *inputs: Any) -> Any:
            def one(tower: Tower, head: Array, tag: Array, *inputs: Any) -> Any:
                model = Incremental(tower, tag[None], template, platform, steps)
                model.head = head  # Made once, outside the token loop.
                return method(model, *inputs)

            return jax.vmap(one)(stacked, heads, tags, *inputs)

        self._on_each = on_each

    def prefill(self, sources: Sources, lengths: Lengths) -> KVCache:
        return self._on_each(Incremental.prefill, self._by_tower(sources), self._by_tower(lengths))

    def advance(self, tokens: Int[Array, " rows"], cache: KVCache, step: Int[Array, ""]) -> tuple[Array, KVCache]:
        logits, cache = self._on_each(
            lambda model, *own: model.padded_logits(*own, step), self._by_tower(tokens), cache
        )
        return _without_padding(logits.reshape(len(tokens), -1), self.vocabulary), cache

    def _by_tower(self, array: Array) -> Array:
        return array.reshape(self.count, -1, *array.shape[1:])


class Decodable(NamedTuple):
    """What one token loop runs. Each tower has an equal group of its rows."""

    towers: Sequence[Tower]
    base: Backbone | None  # The frozen backbone under adapters.

    def cast(self, compute_type: str) -> "Decodable":
        return self._replace(towers=cast_linears(self.towers, compute_type, frozen=True))

    def partition_specs(self) -> Any:
        return partition_specs(self)

    def incremental(
        self, tags: Float[Array, "towers tags"], template: Template, platform: Platform, steps: int
    ) -> Incremental | Stacked:
        first, count = self.towers[0], len(self.towers)
        if count == 1:
            return Incremental(first.on(self.base), tags, template, platform, steps)
        if self.base is None:
            return Stacked(self.towers, tags, template, platform, steps)
        # One batch and one pass over the base serve them all.
        joined = Tower(
            self.base, None, concatenate_adapters([t.adapters for t in self.towers]), first.form, first.prefix
        )
        return Incremental(joined, (jnp.eye(count)[..., None] * tags).reshape(count, -1), template, platform, steps)


def _aligned_right(sources: Sources, lengths: Lengths, suffix: Sequence[int], tags: Array) -> tuple[Rows, Lengths]:
    """Each source with `suffix` after it, and their lengths. An empty source stays empty."""
    count, width = len(sources), sources.shape[1] + len(suffix)
    from_end = jnp.broadcast_to(jnp.arange(-width, 0), (count, width))
    lengths = jnp.where(lengths > 0, lengths + len(suffix), 0)
    positions = from_end + lengths[:, None]
    segments = jnp.where(positions >= 0, jnp.arange(1, count + 1)[:, None], 0)
    positions = jnp.maximum(positions, 0)
    tokens = jnp.take_along_axis(sources, positions[:, : sources.shape[1]], 1)
    tokens = jnp.concatenate([tokens, jnp.tile(jnp.array(suffix, tokens.dtype), (count, 1))], 1)
    tags = jnp.repeat(tags[:, None], width, 1)
    return Rows(tokens, segments, positions, from_end, tags, jnp.zeros((count, width), jnp.uint32)), lengths


def _without_padding(logits: Float[Array, "rows padded_vocabulary"], vocabulary: int) -> Array:
    """In place: a `where` would read and write all the logits once more."""
    never = jnp.full((len(logits), logits.shape[1] - vocabulary), -jnp.inf)
    return jax.lax.dynamic_update_slice(logits, never, (0, vocabulary)) if never.size else logits
