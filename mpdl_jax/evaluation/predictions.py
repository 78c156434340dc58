"""SRJT's evaluation format: one JSON object for each context."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.errors import UserError
from data_pipeline.files import read_text
from data_pipeline.prepared import TestRow
from data_pipeline.readers.json_text import json_lines, parse_json
from data_pipeline.storage import write_text
from data_pipeline.text import restore

STYLES = (0, 1)
_CLEAN_UP = [(f" {mark}", mark) for mark in ".?!,"] + [
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" do not", " don't"),
]
_CLEAN_UP += [(f" {ending}", ending) for ending in ("'s", "'ve", "'re")]


class Row(NamedTuple):
    context: str
    references: tuple[list[str], list[str]]  # By style.
    predictions: tuple[list[str], list[str]]


def clean_up(text: str) -> str:
    """What SRJT's tokenizer does to all text before it is scored. Never for text that a user reads."""
    for old, new in _CLEAN_UP:
        text = text.replace(old, new)
    return text


def as_scored(text: str) -> str:
    """Read as a test file is, then cleaned up as by SRJT. To the end, so that cleaning twice changes nothing."""
    while (changed := clean_up(restore(text))) != text:
        text = changed
    return text


def cleaned(rows: Iterable[Row]) -> list[Row]:
    def clean(sides: tuple[list[str], list[str]]) -> tuple[list[str], list[str]]:
        return list(map(as_scored, sides[0])), list(map(as_scored, sides[1]))

    return group(Row(as_scored(row.context), clean(row.references), clean(row.predictions)) for row in rows)


def group(rows: Iterable[Row]) -> list[Row]:
    """Joins rows whose contexts are scored as one."""
    grouped: dict[str, Row] = {}
    for row in rows:
        joined = grouped.setdefault(as_scored(row.context), Row(row.context, ([], []), ([], [])))
        for style in STYLES:
            joined.references[style].extend(row.references[style])
            joined.predictions[style].extend(row.predictions[style])
    return list(grouped.values())


def in_style(style: int, texts: Sequence[str]) -> tuple[list[str], list[str]]:
    return ([], list(texts)) if style else (list(texts), [])


def unanswered(test: Iterable[TestRow]) -> list[Row]:
    return group(Row(context, in_style(style, [reply]), ([], [])) for style, context, reply in test)


def aligned(rows: Sequence[Row], test: Sequence[Row], style: int, name: str, test_name: str) -> list[Row]:
    """The predictions in one style, in the test's order and with its references. They must be for that very test."""
    wanted = [row for row in test if row.references[style]] or [row for row in test if row.predictions[style]] or test
    found, result = {as_scored(row.context): row for row in rows if row.predictions[style]}, []
    for row in wanted:
        if (own := found.get(as_scored(row.context))) is None:
            raise UserError(f"{name} lacks {test_name}'s context {row.context[:60]!r}. Compare on one test set.")
        ours, theirs = (sorted(map(as_scored, each.references[style])) for each in (own, row))
        if ours and ours != theirs:
            raise UserError(
                f"{name} has other references than {test_name} for {row.context[:60]!r}. Compare on one test set."
            )
        result.append(Row(row.context, in_style(style, row.references[style]), in_style(style, own.predictions[style])))
    if len(found) != len(wanted):
        raise UserError(
            f"{name} answers {len(found)} contexts, and {test_name} {len(wanted)}. Compare on one test set."
        )
    return result


def write_predictions(path: Path, rows: Sequence[Row]) -> None:
    objects = (
        {"post": row.context}
        | {f"resp_style{s}": row.references[s] for s in STYLES}
        | {f"pred_style{s}": row.predictions[s] for s in STYLES}
        for row in rows
    )
    write_text(path, "".join(json.dumps(item) + "\n" for item in objects))


def read_predictions(path: Path) -> list[Row]:
    return parse_predictions(read_text(path, long_lines=True), path)


class Predicted(NamedTuple):
    where: str
    prompt: str
    reply: str


def llama_factory_predictions(text: str, path: Path) -> list[Predicted]:
    """Those of a file whose objects have `predict`, and `prompt` or not. It is empty for any other file."""
    items = _items(text, path)
    if not any(isinstance(item, dict) and "predict" in item and "post" not in item for _, item in items[:1]):
        return []
    for where, item in items:
        if not (isinstance(item, dict) and isinstance(item.get("predict"), str)):
            raise UserError(f"{path}, {where}: expected an object with the text `predict`.")
        _row({"post": item["predict"]}, f"{path}, {where}")
    return [Predicted(where, str(item.get("prompt") or ""), item["predict"].strip()) for where, item in items]


def _items(text: str, path: Path) -> list[tuple[str, Any]]:
    if text.lstrip().startswith("["):
        return [(f"item {number}", item) for number, item in enumerate(parse_json(text, str(path)), 1)]
    return list(json_lines(text, str(path)))


def parse_predictions(text: str, path: Path) -> list[Row]:
    items = _items(text, path)
    rows = [_row(item, f"{path}, {where}") for where, item in items]
    if not any(any(row.predictions) for row in rows):
        raise UserError(f"{path} holds no predictions. Each line needs `post`, and `pred_style0` or `pred_style1`.")
    for style in (style for style in STYLES if any(row.predictions[style] for row in rows)):
        has_references = any(row.references[style] for row in rows)
        for (where, _), row in zip(items, rows, strict=True):
            if row.references[style] and not row.predictions[style]:
                raise UserError(f"{path}, {where}: a reference without a prediction. Fill in pred_style{style}.")
            if has_references and row.predictions[style] and not row.references[style]:
                raise UserError(f"{path}, {where}: a prediction without a reference. Fill in resp_style{style}.")
    return group(rows)


def _row(item: Any, where: str) -> Row:
    if not isinstance(item, dict) or not isinstance(item.get("post"), str):
        raise UserError(f"{where}: expected an object with the text `post`.")

    def texts(key: str) -> list[str]:
        value = item.get(key)
        listed = [] if value is None else [value] if isinstance(value, str) else value
        if not isinstance(listed, list) or not all(isinstance(text, str) for text in listed):
            raise UserError(f"{where}: `{key}` must be a list of texts.")
        try:
            "".join(listed).encode()
        except UnicodeEncodeError as error:
            raise UserError(f"{where}: `{key}` holds half of a \\u surrogate pair. Remove it.") from error
        return listed

    return Row(
        texts("post")[0],
        (texts("resp_style0"), texts("resp_style1")),
        (texts("pred_style0"), texts("pred_style1")),
    )
