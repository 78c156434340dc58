"""Text -> rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from data_pipeline import limits
from data_pipeline.errors import UserError
from data_pipeline.files import split_lines

SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"\t]|"")*+"(?![^\t\n])')
_DECLARED = re.compile(r'"?sep=([^"\n ])"?(?=\n)', re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


def guess_separator(text: str, is_header: Callable[[Sequence[str]], bool]) -> tuple[str | None, bool]:
    """The likeliest separator, and whether it is certain because the file declares it or has a known header."""
    if declared := _DECLARED.match(text):
        return declared[1], True
    scores: dict[str, tuple[int, float]] = {}
    for separator in SEPARATORS:
        rows = sample_rows(text, separator)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        headed = any(len(cells) > 1 and is_header([cell.strip('"') for cell in cells]) for cells in rows[:10])
        if widths and (headed or sum(widths.values()) >= len(rows) / 2):
            # Tabs hardly occur inside text, so they need not be as regular as commas.
            scores[separator] = (headed, 2 if separator == "\t" else max(widths.values()) / len(rows))
    best = max(scores, key=scores.__getitem__, default=None)
    return best, best is not None and bool(scores[best][0])


def sample_rows(text: str, separator: str) -> list[list[str]]:
    """Those of the text's start, read without complaint."""
    quoting = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text[: 2**17]), delimiter=separator, quoting=quoting)  # type: ignore[arg-type]
    return [cells for cells in reader if any(cells)]


def read_rows(text: str, separator: str, name: str) -> list[Row]:
    """Blank rows are left out."""
    if declared := _DECLARED.match(text):
        text = text[declared.end() :]
    if separator == "\t" and '"' in _QUOTED_CELL.sub("", text):
        # Stray quotes: this was written with no quoting, so a quote never joins lines.
        rows = [Row(n, [_unquote(cell) for cell in line.split("\t")]) for n, line in enumerate(split_lines(text), 1)]
    else:
        csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))
        reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=separator != "\t")
        rows, line = [], 1
        try:
            for cells in reader:
                rows.append(Row(line, cells))
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{name}, line {line}: a quoted cell does not end where it should ({error}). "
                'Write a quote inside one as "".'
            ) from error
    return [row for row in rows if any(cell.strip() for cell in row.cells)]


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if '""' in cell and _QUOTED_CELL.fullmatch(cell) else cell
