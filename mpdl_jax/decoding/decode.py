"""Sources in, a tower's texts out: one program, with a key-value cache and no host callback."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from data_pipeline.packing import Rows, row_length
from data_pipeline.tokenizer import Tokens
from mpdl_jax.config import Decoding
from mpdl_jax.decoding.beam import beam_search
from mpdl_jax.decoding.loop import Logits, Loop, Text
from mpdl_jax.decoding.sampling import Keys, sample
from mpdl_jax.model.tower import KeysValues, Tower

Tags = Float[Array, "rows 4"]
Cache = tuple[Int[Array, " rows"], Tags, KeysValues]


def decode(tower: Tower, sources: Text, tags: Tags, keys: Keys, settings: Decoding, loop: Loop) -> Text:
    """An empty or unfinished source gives an empty text at no cost, so empty rows can pad a batch."""
    sources = sources._replace(lengths=sources.lengths * sources.finished)
    source_slots = sources.tokens.shape[1]

    def advance(tokens: Int[Array, " rows"], cache: Cache, step: Int[Array, ""]) -> tuple[Logits, Cache]:
        lengths, tags, stored = cache
        logits, stored = tower.advance(tokens, lengths, tags, stored, source_slots, step)
        return logits, (lengths, tags, stored)

    read = _read_packed if loop.shed_rows else _read_padded
    room = ((0, 0), (0, 0), (0, loop.steps), (0, 0))
    cache = (
        sources.lengths,
        tags,
        jax.tree.map(lambda part: jnp.pad(part, room), read(tower, sources, tags)),
    )
    if settings.beams > 1:
        return beam_search(advance, cache, sources.lengths > 0, settings, loop)
    return sample(advance, cache, keys, sources.lengths > 0, settings, loop)


def as_text(sentences: Sequence[Tokens], rows: int, width: int, end_id: int) -> Text:
    """On the host, with empty rows up to `rows`."""
    tokens, lengths = np.full((rows, width), end_id, np.int32), np.zeros(rows, np.int32)
    for row, sentence in enumerate(sentences):
        tokens[row, : len(sentence)], lengths[row] = sentence, len(sentence)
    return Text(tokens, lengths, np.ones(rows, bool))  # type: ignore[arg-type]


def as_sentences(text: Text) -> list[Tokens]:
    return [row[:length] for row, length in zip(np.asarray(text.tokens), np.asarray(text.lengths), strict=True)]


def _aligned_right(sources: Text, tags: Tags) -> Rows:
    count, width = sources.tokens.shape
    from_end = jnp.broadcast_to(jnp.arange(-width, 0), (count, width))
    positions = from_end + sources.lengths[:, None]
    segments = jnp.where(positions >= 0, jnp.arange(1, count + 1)[:, None], 0)
    positions = jnp.maximum(positions, 0)
    tokens = jnp.take_along_axis(sources.tokens, positions, 1)
    tags = jnp.repeat(tags[:, None], width, 1)
    return Rows(tokens, segments, positions, from_end, tags, jnp.zeros((count, width), jnp.uint32))


def _read_padded(tower: Tower, sources: Text, tags: Tags) -> KeysValues:
    return tower.read(_aligned_right(sources, tags))[1]


def _read_packed(tower: Tower, sources: Text, tags: Tags) -> KeysValues:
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
        _, written = tower.read(jax.tree.map(lambda array: array[row], packed))
        return jax.tree.map(lambda whole, part: whole.at[row].set(part[0]), cache, written)

    heads = tower.blocks[0].heads
    blank = jnp.zeros((most_rows, heads, length, tower.head.shape[1] // heads), tower.head.dtype)
    cache = jax.lax.fori_loop(0, (used > 0).sum(), read_row, [(blank, blank) for _ in tower.blocks])
    rows, columns = jnp.divmod(jnp.minimum(places, most_rows * length - 1), length)
    return jax.tree.map(lambda whole: whole[rows, :, columns].swapaxes(1, 2), cache)
