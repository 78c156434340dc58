"""Rows that each hold one message, in a table or in JSON -> conversations."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

from data_pipeline.readers import exports, scripts
from data_pipeline.readers.fields import FLAGS, Columns, plain_name
from data_pipeline.readers.unread import leave_out
from data_pipeline.readers.values import name_of, text_of
from data_pipeline.records import Corpus, Turn

Rows = Sequence[tuple[str, Mapping[str, Any]]]  # Each with where it stands.
Keys = dict[str, list[str]]  # Columns, by their names.
_NUMBER = re.compile(r"\d{1,18}(?:\.\d+)?")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")
_IF_FALSE = {"user": "assistant", "assistant": "user", "me": "the other"}
_OF_A_SCRIPT = re.compile("line|dialog|spoken|char|player")
_DIRECTION = re.compile(r"[\[(]?(?:(?:stage|scene)[ _]?directions?|scene)[\])]?", re.IGNORECASE)


def without_numbers(columns: Columns, rows: Sequence[Sequence[Any]]) -> Columns:
    """`line` may number the lines, and `dialogue` hold them."""

    def has_words(place: int) -> bool:
        cells = [str(row[place]).strip() for row in rows if place < len(row) and row[place] is not None]
        return not cells or not all(map(_NUMBER.fullmatch, filter(None, cells)))

    roles = columns.keys() & {"text", "speaker"}
    return columns | {role: list(filter(has_words, columns[role])) or columns[role] for role in roles}


def read_messages(rows: Rows, keys: Keys, corpus: Corpus, last: object = None, is_tree: bool = False) -> None:
    """`last` is the id of the message that ends the only branch that is wanted."""
    rows, keys = _with_known_roles(rows, keys, corpus)
    named = [plain_name(keys[role][0]) for role in ("text", "speaker") if role in keys]
    is_script = "speaker" in keys and any(map(_OF_A_SCRIPT.search, named)) and "quote" not in named

    def turn(where: str, row: Mapping[str, Any]) -> Turn | None:
        if reason := exports.reason_to_leave_out(row, known := exports.exports_of(row)):
            leave_out(row, reason, where, corpus)
            return None
        speaker, text = _speaker(row, keys, corpus), text_of(_first(row, keys["text"]), where, corpus)
        if "utterance_idx" in row:  # EmpatheticDialogues
            text = text.replace("_comma_", ",")
        if _is_direction(row, speaker) or (is_script and not speaker):
            corpus.skip("stage direction", where)
            return None
        if is_script:
            return scripts.spoken(Turn(text, where, speaker), corpus)
        return exports.as_typed(Turn(text, where, speaker), row, known, corpus)

    if last is not None:
        rows = _branch(rows, keys, str(last), corpus)
    elif corpus.kind == "dialogue" and "id" in keys and (is_tree or _is_tree(rows, keys)):
        return _add_tree(rows, [turn(*row) for row in rows], keys, corpus)
    for conversation in _conversations(rows, keys, corpus) if corpus.kind == "dialogue" else [rows]:
        corpus.add_conversation(filter(None, (turn(*row) for row in conversation)), scripted=is_script)
    return None


def _with_known_roles(rows: Rows, keys: Keys, corpus: Corpus) -> tuple[Rows, Keys]:
    """Each gets a key that no file has."""
    known = (export for _, row in rows[:2] for export in exports.exports_of(row) if export.text or export.speaker)
    if corpus.reading.columns or not (export := next(known, None)):
        return rows, keys
    if f"as {export.name} exports" not in corpus.layout:
        corpus.layout += f"; as {export.name} exports it"
    keys = keys | {role: [f"={role}"] for role in exports.ROLES if getattr(export, role)}
    return [(at, {**row, **{f"={role}": value for role, value in export.roles(row).items()}}) for at, row in rows], keys


def _speaker(row: Mapping[str, Any], keys: Keys, corpus: Corpus) -> str | None:
    key = next((key for key in keys.get("speaker", ()) if row.get(key) is not None), "")
    name = name_of(row.get(key), corpus)
    if name and (if_true := FLAGS.get(plain_name(key))):
        return if_true if name.lower() in ("true", "1", "1.0", "yes") else _IF_FALSE[if_true]
    return name


def _add_tree(rows: Rows, turns: list[Turn | None], keys: Keys, corpus: Corpus) -> None:
    by_id = {_id(row, keys["id"]): turn for (_, row), turn in zip(rows, turns, strict=True)}
    pairs = [(by_id.get(_id(row, keys["parent"])), turn) for (_, row), turn in zip(rows, turns, strict=True)]
    answered = {id(context) for context, reply in pairs if reply}
    for (where, row), (context, reply) in zip(rows, pairs, strict=True):
        if context and reply:
            corpus.add_conversation([context, reply])
        elif reply and _id(row, keys["parent"]):
            corpus.skip("reply to a message that is not here", where)
        elif reply and id(reply) not in answered:
            corpus.skip("conversation without a reply", where)


def _branch(rows: Rows, keys: Keys, last: str, corpus: Corpus) -> Rows:
    others, branch = {_id(row, keys["id"]): (where, row) for where, row in rows}, []
    while last in others:
        branch.append(others.pop(last))
        last = _id(branch[-1][1], keys["parent"])
    for where, row in others.values():
        leave_out(row, "message of another branch", where, corpus)
    return branch[::-1]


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


def _conversations(rows: Rows, keys: Keys, corpus: Corpus) -> list[Rows]:
    """An id gathers its rows from anywhere. A scene's name may come again, so it holds only for rows in a row."""
    names, last = keys.get("conversation", ()), dict[str, str]()

    def label(row: tuple[str, Mapping[str, Any]]) -> tuple[str, ...]:
        # A spreadsheet may give it only in the first row.
        last.update({name: str(row[1][name]).strip() for name in names if row[1].get(name) not in (None, "")})
        speaker = _speaker(row[1], keys, corpus)
        if "speaker" in keys and (not speaker or _is_direction(row[1], speaker)):
            text = str(_first(row[1], keys["text"]))
            last.update({"": row[0]} if scripts.starts_a_scene(text) or str(speaker).lower() == "scene" else {})
        return tuple(last.get(name, "") for name in (*names, ""))

    gathered: dict[object, list] = {}
    by_id = any(plain_name(name).endswith("id") or name == "=conversation" for name in names)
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
