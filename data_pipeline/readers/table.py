"""Rows of cells -> records."""

import re
from collections import Counter
from collections.abc import Sequence

from data_pipeline.readers.delimited import Row
from data_pipeline.readers.fields import find_fields
from data_pipeline.records import FIELDS, Corpus

_NUMBER = re.compile(r"[\d\s.,:/+TZ-]*")  # Ids, scores and dates.
_LABEL = re.compile(r"[\w ()/#:-]{0,30}")


def is_header(cells: Sequence[str], corpus: Corpus) -> bool:
    return None not in find_fields(cells, corpus)


def read_table(rows: list[Row], corpus: Corpus) -> None:
    if not rows:
        return
    first, columns, width = _find_header(rows, corpus) or _guess_columns(rows, corpus)
    for row in rows[:first]:
        corpus.skip("title or header", f"line {row.line}")
    header = [cell.strip() for cell in rows[first - 1].cells] if first else None
    for line, cells in rows[first:]:
        if _width(cells) > width:
            raise corpus.error(
                f"line {line}",
                f"{_width(cells)} cells, but the table has {width} columns. "
                "Put quotes around text that holds the separator.",
            )
        if len(cells) <= max(columns):
            corpus.skip("too few cells", f"line {line}")
        elif cells == header:
            corpus.skip("title or header", f"line {line}")
        else:
            corpus.add([cells[column] for column in columns], f"line {line}")


def _find_header(rows: list[Row], corpus: Corpus) -> tuple[int, list[int], int] | None:
    """(first data row, the fields' columns, the table's width)"""
    in_data = False
    for number, (line, cells) in enumerate(rows[:10]):
        places = find_fields(cells, corpus)
        named = [column for column, cell in enumerate(cells) if cell.strip()]
        others = [column for column in named if column not in places]
        # A header such as `modern, pirate`: one known name, and one column left for the other field.
        if not in_data and len(named) == len(places) == 2 and len(others) == 1 and _LABEL.fullmatch(cells[others[0]]):
            places = [others[0] if place is None else place for place in places]
        if columns := [place for place in places if place is not None and None not in places]:
            for column in columns:
                if [cell.strip().lower() for cell in cells].count(cells[column].strip().lower()) > 1:
                    raise corpus.error(f"line {line}", f"two columns are named {cells[column]!r}. Rename one.")
            corpus.layout += f", columns {' and '.join(repr(cells[column].strip()) for column in columns)}"
            return number + 1, columns, len(cells)
        in_data = in_data or len(named) > 1
    return None


def _guess_columns(rows: list[Row], corpus: Corpus) -> tuple[int, list[int], int]:
    fields = FIELDS[corpus.kind]
    widths = Counter(_width(row.cells) for row in rows)
    width = max(widths, key=lambda width: (width >= len(fields), widths[width], -width))
    first = next(number for number, row in enumerate(rows) if _width(row.cells) >= min(width, 2))
    sample = [row.cells for row in rows[first : first + 1000] if _width(row.cells) == width]
    columns = list(range(width))
    if width > len(fields):
        columns = [c for c in columns if not all(_NUMBER.fullmatch(cells[c]) for cells in sample)]
        if corpus.kind == "test" and len(columns) == 2:
            columns.insert(0, max(columns[0] - 1, 0))
    if len(set(columns)) != len(fields):
        raise corpus.error(
            f"line {rows[first].line}",
            f"{len(columns)} columns of text and no known header, but a {corpus.kind} file needs {len(fields)}. "
            f"Add a header row that names {', '.join(fields)}.",
        )
    corpus.layout += f", no header, columns {' and '.join(str(column + 1) for column in columns)}"
    return first, columns, width


def _width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
