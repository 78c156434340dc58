"""CSV sheets that people fill in with a spreadsheet program."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.files import read_text
from data_pipeline.readers.delimited import guess_separator, read_rows
from data_pipeline.storage import local_path, write_text
from mpdl_jax.terminal import printable

# A formula, or what a spreadsheet would turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(r"\s*(['=+\-@＝＋－＠]|[\d\s.,:/%$()eE-]+$|(?i:true|false)$)")


def as_cell(text: str) -> str:
    text = printable(text)
    return f"'{text}" if _NOT_TEXT.match(text) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _NOT_TEXT.match(cell[1:]) else cell


def require_new(*paths: Path) -> None:
    for path in paths:
        if local_path(path, "--out").exists():
            raise UserError(f"{path} exists, and may hold someone's work. Name a new file.")


def write_sheet(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """With a byte-order mark, without which Excel does not take it for UTF-8."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(
        [header, *([as_cell(cell) for cell in row] for row in rows)]
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "\ufeff" + text.getvalue())


def read_sheet(
    path: Path, columns: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, str]]]:
    """(where, cells by column), in any of the encodings and separators that spreadsheets save."""

    def names(cells: Sequence[str]) -> list[str]:
        return [cell.strip().lower() for cell in cells]

    text = read_text(path)
    separator, _ = guess_separator(text, lambda cells: set(columns) <= set(names(cells)))
    rows = read_rows(text, separator or ",", str(path))
    first = next((number for number, row in enumerate(rows) if set(columns) <= set(names(row.cells))), None)
    if first is None:
        raise UserError(
            f"{path} has no header row with {', '.join(columns)}. Keep the sheet's first row, and save it as CSV."
        )
    header = names(rows[first].cells)
    for line, cells in rows[first + 1 :]:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(f"{path}, line {line}: more cells than the header has columns. Save it as CSV again.")
        found = dict(zip(header, cells, strict=False))
        yield f"{path}, line {line}", {name: from_cell(found.get(name, "")).strip() for name in (*columns, *optional)}
