"""What a reader returns: records, and an account of all that it left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from data_pipeline.errors import UserError
from data_pipeline.text import restore

Kind = Literal["dialogue", "transfer", "text", "test"]
FIELDS: dict[Kind, tuple[str, ...]] = {
    "dialogue": ("context", "reply"),
    "transfer": ("s0", "s1"),
    "text": ("text",),
    "test": ("style", "context", "reply"),
}
_STYLES = {
    "0": "0",
    "s0": "0",
    "informal": "0",
    "modern": "0",
    "1": "1",
    "s1": "1",
    "formal": "1",
    "shakespeare": "1",
}


@dataclass
class Corpus:
    kind: Kind
    source: str
    style_names: tuple[str, ...] = ()
    layout: str = ""  # How it was understood.
    records: list[tuple[str, ...]] = field(default_factory=list)
    conversations: list[int] = field(default_factory=list)  # For each record; -1 if it stands alone.
    left_out: Counter[str] = field(default_factory=Counter)
    first_left_out: dict[str, str] = field(default_factory=dict)  # reason -> where

    def add(self, cells: Sequence[str], where: str, conversation: int = -1) -> None:
        record = tuple(map(restore, cells))
        if not all(record):
            self.skip(f"empty {FIELDS[self.kind][record.index('')]}", where)
            return
        if self.kind == "test":
            record = (self._style(record[0], where), *record[1:])
        self.records.append(record)
        self.conversations.append(conversation)

    def add_conversation(self, turns: Sequence[str], where: str) -> None:
        number = len(self.records) if len(turns) > 2 else -1
        if len(turns) < 2:
            self.skip("conversation without a reply", where)
        for pair in pairwise(turns):
            self.add(pair, where, number)

    def skip(self, reason: str, where: str) -> None:
        self.left_out[reason] += 1
        self.first_left_out.setdefault(reason, where)

    def error(self, where: str, problem: str) -> UserError:
        return UserError(f"{self.source}, {where}: {problem}")

    def _style(self, label: str, where: str) -> str:
        styles = _STYLES | {name.lower(): str(number) for number, name in enumerate(self.style_names)}
        if (style := styles.get(label.lower().removesuffix(".0"))) is None:
            raise self.error(where, f"the style is {label[:40]!r}. Use 0 for the everyday style and 1 for the other.")
        return style
