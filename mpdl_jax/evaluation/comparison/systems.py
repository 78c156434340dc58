"""Any system's replies, from a run, a file in SRJT's format or plain lines, with what must be said about them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.corpora import locate
from data_pipeline.errors import UserError
from data_pipeline.files import read_text, split_lines
from data_pipeline.in_memory import as_json_lines
from data_pipeline.prepared import TestRow
from data_pipeline.spec import Reading
from data_pipeline.text import words_of
from mpdl_jax.evaluation.comparison.spelling import unlike
from mpdl_jax.evaluation.predictions import (
    STYLES,
    Predicted,
    Row,
    aligned,
    group,
    in_style,
    llama_factory_predictions,
    parse_predictions,
    read_predictions,
    unanswered,
)
from mpdl_jax.runs.results import PREDICTIONS, REPLIES, SCORES, Result, caveats
from mpdl_jax.settings.config import Config

_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


class InMemory(NamedTuple):
    """A reply for each test row, or records in SRJT's format."""

    name: str
    items: list[Any]


class Replies(NamedTuple):
    """Of one system under one seed."""

    path: Path
    rows: list[Row]
    result: Result | None  # If a run made them.
    wanted: Config | None = None  # The settings that they should have, if not the run's own.

    @property
    def checksum(self) -> str:
        return hashlib.sha256(json.dumps(self.rows).encode()).hexdigest()

    @property
    def origin(self) -> dict[str, Any]:
        return {"path": str(self.path)} | (self.result.origin if self.result else {"checksum": self.checksum})


Systems = Mapping[str, Sequence[Replies]]


@dataclass(frozen=True)
class TestFile:
    """It is read only if it is needed."""

    names: tuple[str, ...]
    data_dir: Path
    styles: tuple[str, str]
    reading: Reading | None = None

    def __str__(self) -> str:
        return " and ".join(self.names)

    @cached_property
    def rows(self) -> list[TestRow]:
        records = locate(self.names, "test", self.data_dir, self.styles, self.reading).read().records
        return [TestRow(int(style), context, reply) for style, context, reply in records]


def result_at(path: Path) -> Result | None:
    """A run's own file is still that run's, however it is named on the command line."""
    if path.is_dir():
        return Result.open(path)
    if path.name in (PREDICTIONS, REPLIES) and (path.parent / SCORES).is_file():
        return next(Result.readable([path.parent]), None)
    return None


def read_replies(path: Path | InMemory, test: TestFile | None = None, style: int | None = None) -> Replies:
    """`test` and `style` say what plain lines answer."""
    if isinstance(path, InMemory):
        name, items = Path(path.name), path.items
        if items and all(isinstance(item, Mapping) for item in items):
            return Replies(name, parse_predictions(as_json_lines(items), name), None)
        if not all(isinstance(item, str) for item in items):
            raise UserError(f"{name} must be a list of strings, or of dictionaries in SRJT's format.")
        return _answering(name, items, test, style)
    if (result := result_at(path)) or path.is_dir():
        return Replies(path, read_predictions(path / REPLIES if path.is_dir() else path), result)
    text = read_text(path, long_lines=True)
    if _JSON.match(text) or {".json", ".jsonl"} & set(path.suffixes):
        if predicted := llama_factory_predictions(text, path):
            return _answering_in_order(path, predicted, test, style)
        return Replies(path, parse_predictions(text, path), None)
    lines = split_lines(text)
    if ".csv" in path.suffixes or 2 * sum("\t" in line.strip() for line in lines) > len(lines):
        raise UserError(f"{path} has columns. Give only the replies, one a line in a text file, or SRJT's format.")
    return _answering(path, lines, test, style)


def _answering_in_order(path: Path, predicted: list[Predicted], test: TestFile | None, style: int | None) -> Replies:
    """Each prompt is rendered by a template, so it can only be checked to hold its context."""
    if test is None:
        raise UserError(
            f"{path} holds LLaMA-Factory's predictions. Name the test file that they answer, with --test FILE."
        )
    for row, (where, prompt, _) in zip(_asked(path, len(predicted), test, style), predicted, strict=True):
        if prompt and "".join(words_of(row.context)) not in "".join(words_of(prompt)):
            raise UserError(f"{path}, {where}: the prompt lacks {row.context[:60]!r}. Keep the order of {test}.")
    return _answering(path, [reply for *_, reply in predicted], test, style)


def _answering(path: Path, lines: list[str], test: TestFile | None, style: int | None) -> Replies:
    if test is None:
        raise UserError(f"{path} holds plain lines. Name the test file that they answer, with --test FILE.")
    asked = _asked(path, len(lines), test, style)
    rows = (Row(row.context, ([], []), in_style(row.style, [line])) for row, line in zip(asked, lines, strict=True))
    return on_test(Replies(path, group(rows), None), test)


def on_test(replies: Replies, test: TestFile) -> Replies:
    """With the test's references, and in its order. Replies to anything else are refused."""
    wanted = unanswered(test.rows)
    answered = [style for style in STYLES if any(row.predictions[style] for row in replies.rows)]
    rows = [row for style in answered for row in aligned(replies.rows, wanted, style, str(replies.path), str(test))]
    places = [Row(row.context, ([], []), ([], [])) for row in wanted]
    return replies._replace(rows=[row for row in group(places + rows) if any(row.predictions)])


def _asked(path: Path, count: int, test: TestFile, style: int | None) -> list[TestRow]:
    """The test rows that so many lines answer: all of them or one style's, by row or by context."""

    def readings(rows: list[TestRow]) -> list[list[TestRow]]:
        return [rows, list(dict.fromkeys(row._replace(reply="") for row in rows))]

    by_style = [[row for row in test.rows if row.style == number] for number in STYLES]
    fitting = [[found for found in readings(rows) if found and len(found) == count] for rows in (test.rows, *by_style)]
    if style is not None and (named := fitting[1 + style] or fitting[0]):
        return named[0]
    if style is None and len(possible := {tuple(found[0]) for found in fitting if found}) == 1:
        return list(possible.pop())
    each = ", ".join(f"{len(rows):,} in {name}" for name, rows in zip(test.styles, by_style, strict=True))
    raise UserError(
        f"{path} has {count:,} lines, and {test} has {len(test.rows):,} rows ({each}). Give one line for each row, "
        "in its order. If the lines are all in one style, name it with --style."
    )


def warnings_about(systems: Systems, data_dir: str | None = None) -> list[str]:
    """Whatever could mislead a reader of their scores."""
    every, found = [replies for seeds in systems.values() for replies in seeds], []
    for replies in every:
        if replies.result:
            differences = replies.result.differences(replies.wanted, data_dir)
            found += [f"{replies.path}: {caveat}" for caveat in caveats(differences)]
        styles = [style for style in STYLES if any(row.predictions[style] for row in replies.rows)]
        predictions, references = [], []
        for style in styles:
            for other in (replies, *every):
                if texts := [text for row in other.rows for text in row.references[style]]:
                    references += texts
                    predictions += [text for row in replies.rows for text in row.predictions[style]]
                    break
        found += [f"{replies.path} is not written like the references: {s}" for s in unlike(predictions, references)]
    for name, seeds in systems.items():
        if any(first.rows == second.rows for n, first in enumerate(seeds) for second in seeds[:n]):
            found.append(f"Two seeds of {name} have the very same replies. Copies make a difference look surer.")
        settings = [seed.result.settings for seed in seeds if seed.result]
        shared = [key for key in (settings or [{}])[0] if all(key in each for each in settings)]
        if keys := [key for key in shared if len({str(each[key]) for each in settings}) > 1]:
            found.append(f"The seeds of {name} also differ in {', '.join(keys)}.")
    return found
