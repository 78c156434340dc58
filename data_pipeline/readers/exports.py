"""The known exports, as exports.yaml describes them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jmespath
import yaml
from jmespath.exceptions import JMESPathTypeError
from pydantic import BaseModel, ConfigDict

from data_pipeline.readers.values import lowered
from data_pipeline.records import Corpus, Turn

Row = Mapping[str, Any]
ROLES = ("text", "speaker", "id", "parent", "conversation")


class Export(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    has: frozenset[str]  # The keys by which its messages are known,
    when: str | None = None  # if this holds too.
    messages: str | None = None  # From an item of the file to one conversation's messages.
    last: str | None = None  # From that item to the id of the message that ends the branch in use.
    text: str | None = None  # A role that is not given is looked for under its usual names.
    speaker: str | None = None
    id: str | None = None
    parent: str | None = None
    conversation: str | None = None
    leave_out: dict[str, str] = {}  # Each of these three is by the reason that is reported.
    notices: dict[str, re.Pattern[str]] = {}  # Whole texts that nobody typed.
    strip: dict[str, re.Pattern[str]] = {}  # A group named `keep` stays.
    empty: str | None = None  # Whether a message without text is an attachment.
    bytes_as_characters: bool = False  # Each byte of UTF-8 is written as a character.

    def roles(self, row: Row) -> dict[str, Any]:
        return {role: search(path, row) for role in ROLES if (path := getattr(self, role))}


@cache
def known_exports() -> list[Export]:
    described = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
    return [Export(name=name, **fields) for name, fields in described.items()]


def exports_of(row: Row) -> list[Export]:
    return [export for export in _with_keys(tuple(row)) if not export.when or search(export.when, row)]


def messages_in(item: Any) -> tuple[Export, list[Row]] | None:
    """If the item is a known export's whole conversation."""
    for export in _with_messages():
        found = search(export.messages or "", item)
        rows = [lowered(row) for row in found if isinstance(row, dict)] if isinstance(found, list) else []
        if any(export in exports_of(row) for row in rows):
            return export, rows
    return None


def reason_to_leave_out(row: Row, exports: list[Export]) -> str | None:
    return next((why for export in exports for why, path in export.leave_out.items() if search(path, row)), None)


def as_typed(turn: Turn, row: Row, exports: list[Export], corpus: Corpus) -> Turn | None:
    """Without what the program added. None if that is all of it."""
    if any(export.bytes_as_characters for export in exports):
        with suppress(UnicodeError):
            text, speaker = (part.encode("latin-1").decode() for part in (turn.text, turn.speaker or ""))
            turn = turn._replace(text=text, speaker=speaker)
    for why in _notices(turn.text.strip(), exports):
        corpus.skip(why, turn.where)
        return None
    text = turn.text
    for why, pattern in (each for export in exports for each in export.strip.items()):
        text, count = pattern.subn(lambda found: found.groupdict().get("keep") or "", text)
        if count:
            corpus.skip(why, turn.where, count)
    if not text.strip() and (text != turn.text or any(one.empty and search(one.empty, row) for one in exports)):
        corpus.skip("attachment", turn.where)
        return None
    return turn._replace(text=text)


def search(path: str, value: Any) -> Any:
    """None where the value has another shape than the path expects."""
    try:
        return _compiled(path).search(value)
    except JMESPathTypeError:
        return None


def _notices(text: str, exports: list[Export]) -> Iterator[str]:
    return (why for export in exports for why, pattern in export.notices.items() if pattern.fullmatch(text))


@lru_cache
def _with_keys(keys: tuple[str, ...]) -> list[Export]:
    return [export for export in known_exports() if export.has.issubset(keys)]


@cache
def _with_messages() -> list[Export]:
    return [export for export in known_exports() if export.messages]


_compiled = cache(jmespath.compile)
