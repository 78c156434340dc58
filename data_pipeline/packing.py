"""Examples of any length -> micro-batches of a few fixed shapes, with little padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int, UInt32

from data_pipeline.tokenizer import Tokens

TAGS = 4  # reply, rewrite, S0, S1
TARGET_SHARE = 0.54  # Every pair is trained in both directions, so about half of all positions are targets.


class Example(NamedTuple):
    source: Tokens
    target: Tokens
    tag: tuple[float, ...]  # How much of each tag vector.
    weight: float  # Of each target token.
    term: int  # The sum that its loss is added to.
    noise: int = 0  # Seeds its dropout, wherever it is placed.


class Rows(NamedTuple):
    """Examples side by side, each as `source <end> target`."""

    tokens: Int[ArrayLike, "rows length"]
    segments: Int[ArrayLike, "rows length"]  # One number for each example; 0 is padding.
    positions: Int[ArrayLike, "rows length"]
    target_positions: Int[ArrayLike, "rows length"]  # Counted from <end>, so negative in the source.
    tags: Float[ArrayLike, "rows length 4"]
    noise: UInt32[ArrayLike, "rows length"]


class Targets(NamedTuple):
    places: Int[ArrayLike, " targets"]  # In the flattened rows: where each token is predicted.
    tokens: Int[ArrayLike, " targets"]
    weights: Float[ArrayLike, " targets"]  # 0 for padding.
    terms: Int[ArrayLike, " targets"]


class MicroBatch(NamedTuple):
    rows: Rows
    targets: Targets


class Share(NamedTuple):
    """One device's part of one micro-batch."""

    rows: int
    placed: list[tuple[int, int]]  # (example, place in the flattened rows)


def row_length(max_tokens: int) -> int:
    return -(-(2 * max_tokens + 2) // 32) * 32


@dataclass(frozen=True)
class Packer:
    row_length: int
    sizes: tuple[int, ...]  # The rows that a device may get at once. Each size is one compiled program.
    devices: int
    end_id: int

    def target_slots(self, rows: int) -> int:
        return -(-int(rows * self.row_length * TARGET_SHARE) // 8) * 8

    def plan(self, examples: Sequence[Example]) -> list[list[Share]]:
        """For each micro-batch, each device's share. It reads lengths only, and all hosts get the same plan."""
        targets = np.array([len(example.target) + 1 for example in examples], int)
        lengths = np.array([len(example.source) for example in examples], int) + targets
        if (lengths > self.row_length).any() or (targets > self.target_slots(min(self.sizes))).any():
            raise ValueError(f"An example does not fit a row of {self.row_length} tokens.")
        rows = -(-int(lengths.sum()) // (self.row_length * self.devices))
        while True:
            sizes = self._sizes_for(rows)
            if (shares := self._place(lengths, targets, np.repeat(sizes, self.devices))) is not None:
                return [shares[start : start + self.devices] for start in range(0, len(shares), self.devices)]
            rows = sum(sizes) + 1 + rows // 32

    def fill(self, examples: Sequence[Example], share: Share) -> MicroBatch:
        size, slots = share.rows * self.row_length, self.target_slots(share.rows)
        tokens, segments, positions, target_positions = np.zeros((4, size), np.int32)
        tags, noise = np.zeros((size, TAGS), np.float32), np.zeros(size, np.uint32)
        places, next_tokens, terms = np.zeros((3, slots), np.int32)
        weights = np.zeros(slots, np.float32)
        slot = 0
        for segment, (index, start) in enumerate(share.placed, 1):
            example = examples[index]
            source, count = len(example.source), len(example.target) + 1
            span, chosen = slice(start, start + source + count), slice(slot, slot + count)
            tokens[span] = np.concatenate([example.source, [self.end_id], example.target])
            segments[span], tags[span], noise[span] = segment, example.tag, example.noise
            positions[span], target_positions[span] = np.arange(source + count), np.arange(-source, count)
            places[chosen] = np.arange(start + source, span.stop)
            next_tokens[chosen] = np.append(example.target, self.end_id)
            weights[chosen], terms[chosen] = example.weight, example.term
            slot += count
        flat = (tokens, segments, positions, target_positions, tags, noise)
        rows = Rows(*(array.reshape(share.rows, self.row_length, *array.shape[1:]) for array in flat))
        return MicroBatch(rows, Targets(places, next_tokens, weights, terms))

    def _sizes_for(self, rows: int) -> list[int]:
        """The cheapest sizes that hold `rows`. Adding up one more gradient costs about as much as a row."""
        best: list[list[int]] = [[]]
        for count in range(1, rows + 1):
            options = ([*best[max(count - size, 0)], size] for size in self.sizes)
            best.append(min(options, key=lambda sizes: sum(sizes) + len(sizes)))
        return best[rows]

    def _place(
        self,
        lengths: Int[np.ndarray, " examples"],
        targets: Int[np.ndarray, " examples"],
        sizes: Int[np.ndarray, " shares"],
    ) -> list[Share] | None:
        """Longest first, each into the fullest row that has room. None if they do not all fit."""
        shares = [Share(int(size), []) for size in sizes]
        owners = np.array([share for share, size in enumerate(sizes) for _ in range(size)], int)
        first_rows = np.cumsum(sizes) - sizes
        room = np.full(len(owners), self.row_length)
        slots = np.array([self.target_slots(size) for size in sizes], int)
        for example in np.argsort(-lengths, kind="stable"):
            fits = np.flatnonzero((room >= lengths[example]) & (slots[owners] >= targets[example]))
            if not len(fits):
                return None
            row = fits[room[fits].argmin()]
            owner = owners[row]
            shares[owner].placed.append((example, (row - first_rows[owner] + 1) * self.row_length - room[row]))
            room[row] -= lengths[example]
            slots[owner] -= targets[example]
        return shares
