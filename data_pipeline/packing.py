"""Examples of any length -> micro-batches of a few fixed shapes, with little padding."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int, UInt32

from data_pipeline.spec import TAGS
from data_pipeline.template import Template
from data_pipeline.tokenizer import Tokens

TARGET_SHARE = 0.54  # Every pair is trained in both directions, so about half of all positions are targets.
PREFIX_SLOTS = 3  # The tags in one micro-batch, where a template has a prefix. The paper's forward tower has three.
NO_TAG = -1.0


class Examples(NamedTuple):
    """Pairs under one tag. Each of the last three is one value for all pairs, or one for each."""

    sources: Sequence[Tokens]
    targets: Sequence[Tokens]
    tag: tuple[float, ...]  # How much of each tag vector.
    weights: Float[ArrayLike, "*pairs"]  # Of each target token. A pair of weight 0 is left out.
    groups: Int[ArrayLike, "*pairs"]  # The caller's number for it, which comes back with each of its targets.
    noise: Int[ArrayLike, "*pairs"] = 0  # Seeds its dropout, wherever it is placed.


class Rows(NamedTuple):
    """Examples side by side, each as `source suffix target`. The prefix, which all share, is left out."""

    tokens: Int[ArrayLike, "rows length"]
    segments: Int[ArrayLike, "rows length"]  # One number for each example; 0 is padding.
    positions: Int[ArrayLike, "rows length"]
    target_positions: Int[ArrayLike, "rows length"]  # From the suffix's last token, so negative in the source.
    tags: Float[ArrayLike, "rows length tags"]
    noise: UInt32[ArrayLike, "rows length"]


class Targets(NamedTuple):
    places: Int[ArrayLike, " targets"]  # In the flattened rows: where each token is predicted.
    tokens: Int[ArrayLike, " targets"]
    weights: Float[ArrayLike, " targets"]  # 0 for padding.
    groups: Int[ArrayLike, " targets"]


class MicroBatch(NamedTuple):
    rows: Rows
    targets: Targets
    prefix_tags: Float[ArrayLike, "slots tags"] | None  # The prefix is read once under each of these.


class Placement(NamedTuple):
    """One device's part of one micro-batch."""

    rows: int
    examples: list[int]
    starts: list[int]  # In the flattened rows.


class Columns(NamedTuple):
    """Examples as arrays, so that filling a micro-batch loops over none of them."""

    tokens: Int[np.ndarray, " total"]  # Each example as `source suffix target end`.
    offsets: Int[np.ndarray, " examples"]
    source_lengths: Int[np.ndarray, " examples"]  # With all of the suffix but its last token.
    target_lengths: Int[np.ndarray, " examples"]  # With the end.
    tags: Float[np.ndarray, "examples tags"]
    weights: Float[np.ndarray, " examples"]
    groups: Int[np.ndarray, " examples"]
    noise: UInt32[np.ndarray, " examples"]


def row_length(max_tokens: int, template: Template) -> int:
    return -(-(2 * max_tokens + len(template.suffix) + 1) // 32) * 32


@dataclass(frozen=True)
class Packer:
    row_length: int
    sizes: tuple[int, ...]  # The rows that a device may get at once. Each size is one compiled program.
    devices: int
    template: Template
    tags: int = TAGS

    def target_slots(self, rows: int) -> int:
        return -(-int(rows * self.row_length * TARGET_SHARE) // 8) * 8

    def pack(self, examples: Sequence[Examples], devices: Sequence[int] | None = None) -> Iterator[MicroBatch]:
        """Each micro-batch has the rows of `devices` (by default all), one after another. All hosts plan alike."""
        examples = [group for group in examples if len(group.sources) and np.any(group.weights)]
        tags = list(dict.fromkeys(group.tag for group in examples))
        together = PREFIX_SLOTS if self.template.prefix else max(len(tags), 1)
        for some in (tags[start : start + together] for start in range(0, len(tags), together)):
            columns = self._columns([group for group in examples if group.tag in some])
            for placements in self._plan(columns.source_lengths + columns.target_lengths, columns.target_lengths):
                batch = self._fill(columns, placements if devices is None else [placements[n] for n in devices])
                if batch.prefix_tags is not None:
                    np.reshape(batch.prefix_tags, (-1, PREFIX_SLOTS, self.tags))[:, : len(some)] = some
                yield batch

    def blank(self, rows: int) -> MicroBatch:
        """Nothing but padding, with `rows` for each device."""
        shape, slots = (self.devices * rows, self.row_length), self.devices * self.target_slots(rows)
        tokens, segments, positions, target_positions = np.zeros((4, *shape), np.int32)
        tags, noise = np.zeros((*shape, self.tags), np.float32), np.zeros(shape, np.uint32)
        places, next_tokens, groups = np.zeros((3, slots), np.int32)
        return MicroBatch(
            Rows(tokens, segments, positions, target_positions, tags, noise),
            Targets(places, next_tokens, np.zeros(slots, np.float32), groups),
            np.full((self.devices * PREFIX_SLOTS, self.tags), NO_TAG, np.float32) if self.template.prefix else None,
        )

    def _columns(self, examples: Sequence[Examples]) -> Columns:
        def column(field: str, kind: type) -> np.ndarray:
            each = [np.broadcast_to(getattr(group, field), len(group.sources)) for group in examples]
            return np.concatenate(each).astype(kind)

        sentences = list(chain.from_iterable(chain(*(zip(g.sources, g.targets, strict=True) for g in examples))))
        lengths = np.fromiter(map(len, sentences), int)
        suffix, pairs = self.template.suffix, len(lengths) // 2
        added, marks = np.tile([len(suffix), 1], pairs), np.tile([*suffix, self.template.end_id], pairs)
        tokens = np.insert(np.concatenate(sentences, dtype=np.int32), lengths.cumsum().repeat(added), marks)
        tags = np.repeat(np.array([g.tag for g in examples], np.float32), [len(g.sources) for g in examples], 0)
        weights, groups, noise = column("weights", np.float32), column("groups", np.int32), column("noise", np.uint32)
        each = (
            _starts(lengths + added)[::2],
            lengths[::2] + len(suffix) - 1,
            lengths[1::2] + 1,
            tags,
            weights,
            groups,
            noise,
        )
        return Columns(tokens, *(values[weights != 0] for values in each))

    def _plan(
        self, lengths: Int[np.ndarray, " examples"], targets: Int[np.ndarray, " examples"]
    ) -> list[list[Placement]]:
        """For each micro-batch, each device's part."""
        if lengths.max() > self.row_length or targets.max() > self.target_slots(min(self.sizes)):
            raise ValueError(f"An example does not fit a row of {self.row_length} tokens.")
        rows = -(-int(max(lengths.sum(), targets.sum() / TARGET_SHARE - 8)) // (self.row_length * self.devices))
        while True:
            sizes = self._sizes_for(max(rows, 1))
            if (parts := self._place(lengths, targets, np.repeat(sizes, self.devices).tolist())) is not None:
                return [parts[start : start + self.devices] for start in range(0, len(parts), self.devices)]
            rows = sum(sizes) + 1 + rows // 32

    def _fill(self, columns: Columns, placements: Sequence[Placement]) -> MicroBatch:
        rows = placements[0].rows
        size, slots = rows * self.row_length, self.target_slots(rows)
        batch = replace(self, devices=len(placements)).blank(rows)
        chosen = np.array([example for part in placements for example in part.examples], int)
        starts = np.array([start for part in placements for start in part.starts], int)
        device = np.repeat(np.arange(len(placements)), [len(part.examples) for part in placements])
        offsets, sources, targets, tags, weights, groups, noise = (column[chosen] for column in columns[1:])

        spread, positions = _spans(sources + targets)
        where = spread(device * size + starts) + positions
        tokens = columns.tokens[spread(offsets) + positions]
        segments = spread(np.arange(1, len(chosen) + 1))
        filled = Rows(tokens, segments, positions, positions - spread(sources), spread(tags), spread(noise))
        for array, values in zip(batch.rows, filled, strict=True):
            array.reshape(-1, *array.shape[2:])[where] = values  # type: ignore[union-attr, index]

        spread, positions = _spans(targets)
        earlier = _starts(targets)
        where = spread(device * slots + earlier - earlier[np.searchsorted(device, device)]) + positions
        tokens = columns.tokens[spread(offsets + sources + 1) + positions]
        wanted = Targets(spread(starts + sources) + positions, tokens, spread(weights), spread(groups))
        for array, values in zip(batch.targets, wanted, strict=True):
            array[where] = values  # type: ignore[index]
        return batch

    def _sizes_for(self, rows: int) -> list[int]:
        """The cheapest sizes that hold `rows`. Adding up one more gradient costs about as much as a row."""
        best: list[list[int]] = [[]]
        for count in range(1, rows + 1):
            options = ([*best[max(count - size, 0)], size] for size in self.sizes)
            best.append(min(options, key=lambda sizes: sum(sizes) + len(sizes)))
        return best[rows]

    def _place(
        self, lengths: Int[np.ndarray, " examples"], targets: Int[np.ndarray, " examples"], sizes: list[int]
    ) -> list[Placement] | None:
        """Row by row, always the longest example that fits. None if some are left over."""
        order = np.argsort(lengths, kind="stable")
        waiting, waiting_lengths, target_counts = order.tolist(), lengths[order].tolist(), targets.tolist()
        placements = [Placement(size, [], []) for size in sizes]
        for rows, examples, starts in placements:
            slots = self.target_slots(rows)
            for end in range(self.row_length, (rows + 1) * self.row_length, self.row_length):
                room, index = self.row_length, len(waiting)
                while (index := bisect_right(waiting_lengths, room, 0, index) - 1) >= 0:
                    if target_counts[waiting[index]] <= slots:
                        examples.append(waiting.pop(index))
                        starts.append(end - room)
                        room -= waiting_lengths.pop(index)
                        slots -= target_counts[examples[-1]]
                if room == self.row_length:  # Nothing is left that this device has target slots for.
                    break
        return None if waiting else placements


def _starts(lengths: Int[np.ndarray, " spans"]) -> Int[np.ndarray, " spans"]:
    return lengths.cumsum() - lengths


def _spans(lengths: Int[np.ndarray, " spans"]) -> tuple[Callable[[np.ndarray], np.ndarray], Int[np.ndarray, " total"]]:
    """A function that repeats a value of each span over its tokens, and each token's position in its span."""
    spread = partial(np.repeat, repeats=lengths, axis=0)
    return spread, np.arange(lengths.sum()) - spread(_starts(lengths))
