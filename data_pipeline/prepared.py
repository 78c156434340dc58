"""The corpora of a run, ready to train on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipeline.spec import DataSpec
from data_pipeline.tokenizer import Tokenizer, Tokens


@dataclass(frozen=True)
class Sentences:
    """Token sequences end to end in one array, which can be a memory map."""

    tokens: Int[np.ndarray, " total"]
    starts: Int[np.ndarray, " count"]
    lengths: Int[np.ndarray, " count"]
    utf8: "Sentences | None" = None  # The bytes of their texts, which tokens need not give back.

    @classmethod
    def of(cls, sentences: Sequence[Tokens]) -> Self:
        lengths = np.array([len(sentence) for sentence in sentences], np.int64)
        return cls(np.concatenate([np.empty(0, np.int32), *sentences]), np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, rows: Int[np.ndarray, " chosen"]) -> list[Tokens]:
        spans = zip(self.starts[rows].tolist(), self.lengths[rows].tolist(), strict=True)
        tokens = np.asarray(self.tokens)  # A plain view is sliced several times faster than a memory map.
        return [tokens[start : start + length].astype(np.int32, copy=False) for start, length in spans]

    def every(self) -> list[Tokens]:
        return self.take(np.arange(len(self)))

    def texts(self, most: int | None = None) -> list[str]:
        """In order. With `most`, a random part of them, which is the same for sides of equal length."""
        rows = np.sort(np.random.default_rng(0).permutation(len(self))[:most])
        if not len(rows):
            return []
        assert self.utf8 is not None
        return [text.astype(np.uint8).tobytes().decode() for text in self.utf8.take(rows)]

    def subset(self, rows: Int[np.ndarray, " chosen"]) -> "Sentences":
        return Sentences(self.tokens, self.starts[rows], self.lengths[rows], self.utf8 and self.utf8.subset(rows))


class History(NamedTuple):
    """Where a split's contexts stand in the whole dialogue corpus."""

    turns: Sentences  # Every context of the corpus, in its order.
    follows: Bool[np.ndarray, " turns"]  # Whether a turn answers the one before it.
    places: Int[np.ndarray, " contexts"]

    def up_to(self, context: int, earlier: int) -> list[Tokens]:
        """The context, after at most so many earlier turns. They start with the context's speaker."""
        first = last = self.places[context]
        while last - first < earlier and self.follows[first] and self.follows[first - 1]:
            first -= 2
        return self.turns.take(np.arange(first, last + 1))


@dataclass(frozen=True)
class Corpora:
    """One split. `contexts` aligns with `replies`, and `transfer_s0` with `transfer_s1` (both may be empty)."""

    contexts: Sentences
    replies: Sentences
    transfer_s0: Sentences
    transfer_s1: Sentences
    style_text: Sentences
    history: History | None = None
    styled_pairs: tuple[Sentences, Sentences] | None = None  # Contexts, and replies that have the style.
    styled_weights: Float[np.ndarray, " pairs"] | None = None

    def conversations(self, rows: Int[np.ndarray, " chosen"], tokenizer: Tokenizer, spec: DataSpec) -> list[Tokens]:
        """These contexts as sources, each with the earlier turns that `spec` asks for and has room for."""
        if not (spec.history and self.history):
            return self.contexts.take(rows)
        return [tokenizer.join_latest(self.history.up_to(row, spec.history), spec.max_tokens)[0] for row in rows]


class TestRow(NamedTuple):
    style: int  # 0 or 1
    context: str
    reply: str


class RewriteCase(NamedTuple):
    source: str
    references: tuple[str, ...]


class CorpusStatistics(NamedTuple):
    role: str  # dialogue, transfer, style_text, test, or the kind of styled replies
    source: str
    train_rows: int
    validation_rows: int
    mean_words: float
    left_out: dict[str, int]  # reason -> rows
    layout: str = ""
    samples: Sequence[Sequence[str]] = ()
    contacts: Sequence[str] | None = None  # Who speaks in it, if it is a chat.

    def __str__(self) -> str:
        held_out = f", {self.validation_rows:,} held out" if self.validation_rows else ""
        reasons = ", ".join(f"{count:,} ({reason})" for reason, count in self.left_out.items())
        return f"{self.role}: {self.source}, {self.train_rows:,} rows{held_out}{reasons and f'; left out: {reasons}'}"

    def lines(self) -> list[str]:
        """With how it was understood."""
        return [str(self), f"  read as: {self.layout}", *(f"  {'  |  '.join(record)}" for record in self.samples)]


class Overlap(NamedTuple):
    """Test texts that a training corpus has too."""

    role: str
    test: str  # test, or rewriting test
    found: int
    of: int

    def __str__(self) -> str:
        return (
            f"{self.found:,} of {self.of:,} {self.test} texts are also in the {self.role} training data, "
            "which flatters the scores."
        )


@dataclass(frozen=True)
class PreparedData:
    train: Corpora
    validation: Corpora
    whole: Corpora  # `train` before any subset was taken. The judges learn from it.
    test: list[TestRow]  # Empty when there is no test file.
    rewrite_test: tuple[list[RewriteCase], list[RewriteCase]]  # Into S0, into S1. Either may be empty.
    statistics: list[CorpusStatistics]
    checksums: dict[str, str]  # role -> SHA-256 of the source's content
    warnings: list[str]
    validation_rows: Sequence[TestRow] = ()  # Like `test`, where the test corpus has a validation part.
    overlaps: Sequence[Overlap] = ()
