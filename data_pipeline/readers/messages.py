"""Rows that each hold one message, in a table or in JSON -> conversations."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

from data_pipeline.readers import chat_exports, scripts
from data_pipeline.readers.fields import Columns, plain_name
from data_pipeline.readers.values import name_of, text_of
from data_pipeline.records import Corpus, Turn

Rows = Sequence[tuple[str, Mapping[str, Any]]]  # Each with where it stands.
Keys = dict[str, list[str]]  # Columns, by their names.
_NUMBER = re.compile(r"\d{1,18}(?:\.\d+)?")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")
_OF_A_SCRIPT = re.compile("line|dialog|spoken|char|player")
_DIRECTION = re.compile(r"[\[(]?(?:(?:stage|scene)[ _]?directions?|scene)[\])]?", re.IGNORECASE)


def without_numbers(columns: Columns, rows: Sequence[Sequence[Any]]) -> Columns:
    """`line` may number the lines, and `dialogue` hold them."""

    def has_words(place: int) -> bool:
        cells = [str(row[place]).strip() for row in rows if place < len(row) and row[place] is not None]
        return not cells or not all(map(_NUMBER.fullmatch, filter(None, cells)))

    roles = columns.keys() & {"text", "speaker"}
    return columns | {role: list(filter(has_words, columns[role])) or columns[role] for role in roles}


def read_messages(rows: Rows, keys: Keys, corpus: Corpus) -> None:
    named = [plain_name(keys[role][0]) for role in ("text", "speaker") if role in keys]
    is_script = "speaker" in keys and any(map(_OF_A_SCRIPT.search, named)) and "quote" not in named

    def turn(where: str, row: Mapping[str, Any]) -> Turn | None:
        speaker = name_of(_first(row, keys.get("speaker", ())))
        text = text_of(_first(row, keys["text"]), where, corpus)
        if "utterance_idx" in row:  # EmpatheticDialogues
            text = text.replace("_comma_", ",")
        if _is_direction(row, speaker) or (is_script and not speaker):
            corpus.skip("stage direction", where)
            return None
        if is_script:
            return scripts.spoken(Turn(text, where, speaker), corpus)
        return chat_exports.from_row(Turn(text, where, speaker), row, corpus)

    if corpus.kind == "dialogue" and "id" in keys and _is_tree(rows, keys):
        turns = {_id(row, keys["id"]): turn(where, row) for where, row in rows}
        for where, row in rows:
            context, reply = (turns.get(_id(row, keys[role])) for role in ("parent", "id"))
            if context and reply:
                corpus.add_conversation([context, reply])
            elif reply and _id(row, keys["parent"]):
                corpus.skip("reply to a message that is not here", where)
        return
    for conversation in _conversations(rows, keys) if corpus.kind == "dialogue" else [rows]:
        corpus.add_conversation(filter(None, (turn(*row) for row in conversation)), scripted=is_script)


def _first(row: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((row[key] for key in keys if row.get(key) is not None), None)


def _id(row: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Reddit puts a kind before a parent's id, and pandas writes a column with gaps as floats."""
    found = _first(row, keys)
    return "" if found is None else re.sub(r"^t\d_|\.0$", "", str(found))


def _is_direction(row: Mapping[str, Any], speaker: str | None) -> bool:
    """The best-known table of Shakespeare's plays gives a direction the last speaker, but no line number."""
    return bool(_DIRECTION.fullmatch(speaker or "")) or row.get("actsceneline") == ""


def _is_tree(rows: Rows, keys: Keys) -> bool:
    """In a chat, few messages name the one that they answer. In a forum's tree, all but the roots do."""
    return sum(_first(row, keys["parent"]) not in (None, "") for _, row in rows) >= len(rows) / 2


def _conversations(rows: Rows, keys: Keys) -> list[Rows]:
    """An id gathers its rows from anywhere. A scene's name may come again, so it holds only for rows in a row."""
    names, last = keys.get("conversation", ()), dict[str, str]()

    def label(row: tuple[str, Mapping[str, Any]]) -> tuple[str, ...]:
        # A spreadsheet may give it only in the first row.
        last.update({name: str(row[1][name]).strip() for name in names if row[1].get(name) not in (None, "")})
        speaker = name_of(_first(row[1], keys.get("speaker", ())))
        if "speaker" in keys and (not speaker or _is_direction(row[1], speaker)):
            text = str(_first(row[1], keys["text"]))
            last.update({"": row[0]} if scripts.starts_a_scene(text) or str(speaker).lower() == "scene" else {})
        return tuple(last.get(name, "") for name in (*names, ""))

    gathered: dict[object, list] = {}
    by_id = any(plain_name(name).endswith("id") for name in names)
    for number, (name, run) in enumerate(groupby(rows, label)):
        gathered.setdefault(name if by_id else number, []).extend(run)
    return [_oldest_first(conversation, keys) for conversation in gathered.values()]


def _oldest_first(rows: Rows, keys: Keys) -> Rows:
    def values(role: str) -> list[str]:
        return [str(_first(row, keys[role])) for _, row in rows] if role in keys else [""]

    if all(map(_NUMBER.fullmatch, turns := values("order"))) and len(set(turns)) == len(turns):
        return [rows[place] for place in sorted(range(len(rows)), key=lambda place: float(turns[place]))]
    times: list[Any] = values("time")
    if all(map(_NUMBER.fullmatch, times)):
        times = list(map(float, times))
    elif not all(map(_ISO_TIME.match, times)):
        return rows
    return rows[::-1] if times[0] > times[-1] and all(first >= second for first, second in pairwise(times)) else rows
