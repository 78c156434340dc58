"""What every reader fills: records, made from pairs or from conversations, and an account of all that was left out."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from data_pipeline.errors import UserError
from data_pipeline.private import PATIENCE, open_question, secret_in
from data_pipeline.spec import Reading
from data_pipeline.text import restore, restore_lines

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
_TOOLS = {"developer", "tool", "function", "observation", "function_call"}
_CHAT_ROLES = {"user", "human", "assistant", "gpt"}


class Turn(NamedTuple):
    text: str
    where: str
    speaker: str | None = None


class Speaker(NamedTuple):
    """Whose lines and replies to keep."""

    name: str
    others: bool = False  # Everyone else's instead.


@dataclass
class Corpus:
    kind: Kind
    source: str
    style_names: tuple[str, ...] = ()
    reading: Reading = field(default_factory=Reading)
    speaker: Speaker | None = None
    drops_private: bool = False
    layout: str = ""  # How it was understood.
    records: list[tuple[str, ...]] = field(default_factory=list)
    conversations: list[int] = field(default_factory=list)  # For each record; -1 if it stands alone.
    places: dict[int, tuple[list[Turn], int]] = field(default_factory=dict)  # A record's reply, among its turns.
    weights: dict[int, float] = field(default_factory=dict)  # Of the records whose file gives one.
    speakers: Counter[str] = field(default_factory=Counter)  # Their messages, kept or not.
    chats: set[str] = field(default_factory=set)  # The files that hold real people's messages, for all we know.
    with_breaks: dict[str, str] = field(default_factory=dict)  # A record's text -> the same with its line breaks.
    style_labels: dict[str, str] = field(default_factory=dict)  # 0 or 1 -> the word that a test file has for it.
    last_texts: deque[str] = field(default_factory=lambda: deque(maxlen=PATIENCE))  # One may ask for a secret.
    names: dict[str, str] = field(default_factory=dict)  # Of speakers by their id, where another file lists them.
    seen: set[str] = field(default_factory=set)  # The values of the present file that have been read or counted.
    left_out: Counter[str] = field(default_factory=Counter)
    first_left_out: dict[str, str] = field(default_factory=dict)  # reason -> where

    @property
    def takes_conversations(self) -> bool:
        return self.kind in ("dialogue", "text")

    def add(self, cells: Sequence[str], where: str, conversation: int = -1, speaker: str | None = None) -> None:
        """`speaker` said the last cell."""
        earlier = list(self.last_texts)
        if self.kind == "text" or conversation >= 0:
            self.last_texts.append(cells[0])
        if self.speaker and (_same_name(speaker) == _same_name(self.speaker.name)) == self.speaker.others:
            self.skip("said by the chosen speaker" if self.speaker.others else "said by another speaker", where)
            return
        record = tuple(map(restore, cells))
        if not all(record):
            self.skip(f"empty {FIELDS[self.kind][record.index('')]}", where)
            return
        if self.drops_private and (secret := self._secret_in(record, earlier)):
            self.skip(f"holds {secret}, which --private keep would train on", where)
            return
        self.with_breaks |= {
            text: restore_lines(cell) for text, cell in zip(record, cells, strict=True) if "\n" in cell
        }
        if self.kind == "test":
            record = (self._style(record[0], where), *record[1:])
        self.records.append(record)
        self.conversations.append(conversation)

    def add_conversation(self, messages: Iterable[Turn], scripted: bool = False) -> None:
        """As dialogue, each turn with the next. As style text, each message. One that is not `scripted` is a chat."""
        spoken, messages = [], list(messages)
        if self.kind != "text":
            self.last_texts.clear()
        silent = _not_speakers(messages)
        for message in messages:
            if not self.takes_conversations:
                raise self.error(
                    message.where,
                    f"this is a conversation, but a {self.kind} record needs {', '.join(FIELDS[self.kind])}. "
                    "Use the file as dialogue or as style text.",
                )
            if _same_name(message.speaker) in silent:
                self.skip("system or tool message", message.where)
            else:
                spoken.append(message)
        self.speakers.update(message.speaker for message in spoken if message.speaker)
        if not scripted and (self.kind == "dialogue" or any(message.speaker for message in spoken)):
            self.chats.add(self.source)
        if self.kind == "text":
            for message in spoken:
                self.add([message.text], message.where, speaker=message.speaker)
            return
        turns = _merged(spoken)
        if len(turns) == 1:
            self.skip("conversation without a reply", turns[0].where)
        number = len(self.records) if len(turns) > 2 else -1
        for place, (context, reply) in enumerate(pairwise(turns), 1):
            row = len(self.records)
            self.add((context.text, reply.text), reply.where, number, reply.speaker)
            if self.speaker and len(self.records) > row:
                self.places[row] = turns, place

    def turns_before(self, row: int, earlier: int) -> list[str]:
        """A record's context, after at most so many earlier turns."""
        if row in self.places:  # The records between one speaker's replies are not kept.
            turns, place = self.places[row]
            first = place - 1
            while first > max(place - 1 - earlier, 0) and not (
                self.drops_private
                and secret_in(
                    turns[first - 1].text,
                    open_question([turn.text for turn in turns[max(first - 1 - PATIENCE, 0) : first - 1]]),
                )
            ):
                first -= 1
            return [*(restore(turn.text) for turn in turns[first : place - 1]), self.records[row][0]]
        first = row
        while row - first < earlier and self.follows(first):
            first -= 1
        return [record[0] for record in self.records[first : row + 1]]

    def follows(self, row: int) -> bool:
        """Whether its context is the reply of the record before it, in one conversation."""
        numbers, records = self.conversations, self.records
        return row > 0 and numbers[row] == numbers[row - 1] >= 0 and records[row][0] == records[row - 1][-1]

    def samples(self, count: int) -> list[list[str]]:
        """Evenly spaced records, each as lines to show."""
        rows = sorted({number * len(self.records) // count for number in range(count)})
        named = (zip(FIELDS[self.kind], self.records[row], strict=True) for row in rows)
        return [[f"{name}: {text[:300]}{'…' if text[300:] else ''}" for name, text in record] for record in named]

    def has_speaker(self, name: str) -> bool:
        return _same_name(name) in map(_same_name, self.speakers)

    def skip(self, reason: str, where: str, count: int = 1) -> None:
        self.left_out[reason] += count
        self.first_left_out.setdefault(reason, where)

    def error(self, where: str, problem: str) -> UserError:
        return UserError(f"{self.source}, {where}: {problem}")

    def style_number(self, label: str) -> str | None:
        styles = _STYLES | {name.lower(): str(number) for number, name in enumerate(self.style_names)}
        return styles.get(label.lower().removesuffix(".0"))

    def _secret_in(self, record: Sequence[str], earlier: list[str]) -> str | None:
        found = (secret_in(text, open_question([*earlier, *record[:place]])) for place, text in enumerate(record))
        return next(filter(None, found), None)

    def _style(self, label: str, where: str) -> str:
        advice = "Use 0 for the everyday style and 1 for the other"
        if (style := self.style_number(label)) is None:
            raise self.error(where, f"the style is {label[:40]!r}. {advice}.")
        is_word = label.lower().removeprefix("s").removesuffix(".0") != style
        if is_word and (first := self.style_labels.setdefault(style, label.lower())) != label.lower():
            raise self.error(where, f"{first!r} and {label!r} would be one style. {advice}, and leave out a third.")
        return style


def unnamed(texts: Iterable[str], where: str) -> list[Turn]:
    return [Turn(text, where) for text in texts]


def _same_name(speaker: str | None) -> str:
    return " ".join((speaker or "").casefold().split())


def _not_speakers(messages: Sequence[Turn]) -> set[str]:
    """In task-oriented corpora the system is the one who replies, and a play may have a Developer."""
    names = [_same_name(message.speaker) for message in messages]
    replies = len(set(names) - {"system"}) == 1 and "system" in names[1:] and names[0] != "system"
    return (set() if replies else {"system"}) | (_TOOLS if _CHAT_ROLES.intersection(names) else set())


def _merged(messages: Sequence[Turn]) -> list[Turn]:
    """Messages in a row from one speaker are one turn."""
    runs = groupby(enumerate(messages), lambda numbered: _same_name(numbered[1].speaker) or numbered[0])
    turns = ([message for _, message in run] for _, run in runs)
    return [turn[0]._replace(text=" ".join(message.text for message in turn)) for turn in turns]
