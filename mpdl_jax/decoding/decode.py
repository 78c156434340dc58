"""Sources in, a tower's texts out: one program, with a key-value cache and no host callback."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from data_pipeline.packing import Rows, row_length
from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.beam import beam_search
from mpdl_jax.decoding.loop import Logits, Loop, Text
from mpdl_jax.decoding.sampling import Keys, sample
from mpdl_jax.models.layers import project
from mpdl_jax.models.tower import KeysValues, Options, Tower
from mpdl_jax.settings.config import Decoding

SHED_TO = (16, 8, 4, 1)  # Each is one more loop to compile. Two rows take a CPU no less time than four.
Tags = Float[Array, "rows 4"]


class Prompts(NamedTuple):
    sources: Text
    tags: Tags
    keys: Keys


class Cache(NamedTuple):
    source_lengths: Int[Array, " rows"]
    tags: Tags
    keys_values: KeysValues


def decode(tower: Tower, prompts: Prompts, settings: Decoding, loop: Loop) -> Text:
    """An empty or unfinished source gives an empty text at no cost, so empty rows can pad a batch."""
    if tower.head.size >= loop.platform.skip_padding_from:
        loop = loop._replace(shed_to=SHED_TO)
    cache, head = _prefill(tower, prompts, loop), tower.padded_head(loop.platform)
    wanted = cache.source_lengths > 0

    def advance(tokens: Int[Array, " rows"], cache: Cache, step: Int[Array, ""]) -> tuple[Logits, Cache]:
        logits, cache = _advance(tower, head, loop, tokens, cache, step)
        return _without_padding(logits, len(tower.head)), cache

    if settings.beams > 1:
        return beam_search(advance, cache, wanted, settings, loop)
    return sample(advance, cache, prompts.keys, wanted, [settings], loop)


def decode_stacked(
    towers: Sequence[Tower], prompts: Sequence[Prompts], settings: Sequence[Decoding], loop: Loop
) -> list[Text]:
    """The same texts as `decode` gives for each tower, from one loop. Not for beam search."""
    heads = jnp.stack([tower.padded_head(loop.platform) for tower in towers])
    tower, stacked = (jax.tree.map(lambda *parts: jnp.stack(parts), *trees) for trees in (towers, prompts))
    cache = jax.vmap(partial(_prefill, loop=loop))(tower, stacked)

    def advance(tokens: Int[Array, " rows"], cache: Cache, step: Int[Array, ""]) -> tuple[Logits, Cache]:
        each = jax.vmap(lambda tower, head, tokens, cache: _advance(tower, head, loop, tokens, cache, step))
        logits, cache = each(tower, heads, tokens.reshape(len(towers), -1), cache)
        return _without_padding(logits.reshape(len(tokens), -1), len(towers[0].head)), cache

    text = sample(advance, cache, stacked.keys.reshape(-1, 2), cache.source_lengths.ravel() > 0, settings, loop)
    return [Text(*parts) for parts in zip(*(jnp.split(array, len(towers)) for array in text), strict=True)]


def _prefill(tower: Tower, prompts: Prompts, loop: Loop) -> Cache:
    sources = prompts.sources._replace(lengths=prompts.sources.lengths * prompts.sources.finished)
    read = _read_packed if loop.shed_to else _read_padded
    stored = read(tower, sources, prompts.tags, Options(platform=replace(loop.platform, fused_attention=False)))
    room = ((0, 0), (0, 0), (0, loop.steps), (0, 0))
    stored = jax.tree.map(lambda part: jnp.pad(part, room), stored)
    return Cache(sources.lengths, prompts.tags, stored)


def _advance(
    tower: Tower,
    head: Float[Array, "padded_vocabulary width"],
    loop: Loop,
    tokens: Int[Array, " rows"],
    cache: Cache,
    step: Int[Array, ""],
) -> tuple[Logits, Cache]:
    source_slots = cache.keys_values[0][0].shape[2] - loop.steps
    states, stored = tower.advance(tokens, *cache, source_slots, step, loop.platform)
    return project(states, head, loop.platform.weights_first, precise=True), cache._replace(keys_values=stored)


def _without_padding(logits: Logits, vocabulary: int) -> Logits:
    """In place: a `where` would read and write all the logits once more."""
    never = jnp.full((len(logits), logits.shape[1] - vocabulary), -jnp.inf)
    return jax.lax.dynamic_update_slice(logits, never, (0, vocabulary)) if never.size else logits


def as_text(sentences: Sequence[Tokens], rows: int, width: int, end_id: int) -> Text:
    """On the host, with empty rows up to `rows`."""
    tokens, lengths = np.full((rows, width), end_id, np.int32), np.zeros(rows, np.int32)
    if len(sentences):
        lengths[: len(sentences)] = list(map(len, sentences))
        tokens[np.arange(width) < lengths[:, None]] = np.concatenate(sentences)
    return Text(tokens, lengths, np.ones(rows, bool))  # type: ignore[arg-type]


def as_sentences(text: Text) -> list[Tokens]:
    return [
        row[:length] for row, length in zip(np.asarray(text.tokens), np.asarray(text.lengths).tolist(), strict=True)
    ]


def _aligned_right(sources: Text, tags: Tags) -> Rows:
    count, width = sources.tokens.shape
    from_end = jnp.broadcast_to(jnp.arange(-width, 0), (count, width))
    positions = from_end + sources.lengths[:, None]
    segments = jnp.where(positions >= 0, jnp.arange(1, count + 1)[:, None], 0)
    positions = jnp.maximum(positions, 0)
    tokens = jnp.take_along_axis(sources.tokens, positions, 1)
    tags = jnp.repeat(tags[:, None], width, 1)
    return Rows(tokens, segments, positions, from_end, tags, jnp.zeros((count, width), jnp.uint32))


def _read_padded(tower: Tower, sources: Text, tags: Tags, options: Options) -> KeysValues:
    return tower.read(_aligned_right(sources, tags), options)[1]


def _read_packed(tower: Tower, sources: Text, tags: Tags, options: Options) -> KeysValues:
    """The same without the padding, which is most of the work: sources are packed, and read a row at a time."""
    count, width = sources.tokens.shape
    length = row_length(width)
    most_rows = -(-count // 2)  # Any two sources fit a row.

    def first_fit(used: Array, size: Array) -> tuple[Array, Array]:
        row = jnp.argmax(used + size <= length)
        return used.at[row].add(size), row * length + used[row]

    used, starts = jax.lax.scan(first_fit, jnp.zeros(most_rows, jnp.int32), sources.lengths)
    padded = _aligned_right(sources, tags)
    places = jnp.where(padded.segments != 0, starts[:, None] + padded.positions, most_rows * length)

    def pack(array: Array) -> Array:
        flat = jnp.zeros((most_rows * length, *array.shape[2:]), array.dtype).at[places].set(array, mode="drop")
        return flat.reshape(most_rows, 1, length, *array.shape[2:])

    packed = jax.tree.map(pack, padded)

    def read_row(row: Array, cache: KeysValues) -> KeysValues:
        _, written = tower.read(jax.tree.map(lambda array: array[row], packed), options)
        return jax.tree.map(lambda whole, part: whole.at[row].set(part[0]), cache, written)

    heads = tower.blocks[0].heads
    blank = jnp.zeros((most_rows, heads, length, tower.head.shape[1] // heads), tower.compute_type)
    cache = jax.lax.fori_loop(0, (used > 0).sum(), read_row, [(blank, blank) for _ in tower.blocks])
    rows, columns = jnp.divmod(jnp.minimum(places, most_rows * length - 1), length)
    return jax.tree.map(lambda whole: whole[rows, :, columns].swapaxes(1, 2), cache)
