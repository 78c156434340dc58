"""Rows of cells -> records."""

import re
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from data_pipeline.readers.delimited import Row
from data_pipeline.readers.fields import Columns, columns_advice, describe_columns, find, find_columns, find_fields
from data_pipeline.readers.messages import read_messages, without_numbers
from data_pipeline.readers.styles import in_one_style, is_style_column
from data_pipeline.readers.transcripts import add_record, transcript
from data_pipeline.readers.unread import count_unread
from data_pipeline.records import FIELDS, Corpus

SAMPLE_ROWS = 1000
_NUMBER = re.compile(r"[\d\s.,:/+TZ-]*")  # Ids, scores and dates.
_LABEL = re.compile(r"[^\W\d][\w/#-]{0,30}(?: [\w(/#)-]{1,20}){0,2}:?")
# No column is called by one of these words, and a short message usually has one.
_SPOKEN = re.compile(
    r"\b(?:i|you|u|we|he|she|it|me|my|your|is|are|am|was|do|not|no|yes|yeah|ok|okay|hi|hello|hey|yo|bye|goodbye|"
    r"thanks|please|sorry|good|sure|well|what|why|how|lol|oh)\b",
    re.IGNORECASE,
)


class Header(NamedTuple):
    first: int  # The first row of data.
    names: list[str]  # Without a header row, the columns' numbers.
    columns: Columns


def is_header(cells: Sequence[str], corpus: Corpus) -> bool:
    numbered = any(item.rpartition("=")[2].strip().isdecimal() for item in corpus.reading.columns)
    return corpus.reading.header is not False and not numbered and find_columns(cells, corpus) is not None


def read_table(rows: list[Row], corpus: Corpus) -> None:
    if not rows:
        return
    first, names, columns = _known_header(rows, corpus) or _other_header(rows, corpus)
    if "text" in columns and not corpus.reading.columns:
        columns = without_numbers(columns, [row.cells for row in rows[first : first + SAMPLE_ROWS]])
    columns = {role: places if role in ("context", "conversation") else places[:1] for role, places in columns.items()}
    corpus.layout += f"; {describe_columns(columns, names)}"
    for row in rows[:first]:
        corpus.skip("title or header", f"line {row.line}")
    needed = max(
        max(places) for role, places in columns.items() if role in (*FIELDS[corpus.kind], "text", "transcript")
    )
    data, header = [], [name.strip() for name in names]
    for line, cells in rows[first:]:
        if _width(cells) > len(names):
            raise corpus.error(
                f"line {line}",
                f"{_width(cells)} cells, but the table has {len(names)} columns. "
                "Put quotes around text that holds the separator.",
            )
        if len(cells) <= needed:
            corpus.skip("too few cells", f"line {line}")
        elif first and cells == header:
            corpus.skip("title or header", f"line {line}")
        else:
            data.append((f"line {line}", cells + [""] * (len(names) - len(cells))))
    for place in [place for place, name in enumerate(header) if is_style_column(name)][:1]:
        if not any(place in places for places in columns.values()):
            data = list(in_one_style(data, itemgetter(place), corpus))
    _add_rows(data, header, columns, corpus)
    others = [place for place in range(len(header)) if not any(place in places for places in columns.values())]
    count_unread(((where, {header[n]: cells[n] for n in others}) for where, cells in data if others), corpus)


def _add_rows(data: list[tuple[str, list[str]]], names: list[str], columns: Columns, corpus: Corpus) -> None:
    if "text" in columns:
        keys = [name.lower() + " " * names[:place].count(name) for place, name in enumerate(names)]
        by_name = {role: [keys[place] for place in places] for role, places in columns.items()}
        read_messages([(where, dict(zip(keys, cells, strict=False))) for where, cells in data], by_name, corpus)
        return
    for where, cells in data:
        values = {role: " ".join(cells[place] for place in places) for role, places in columns.items()}
        if "transcript" not in values:
            add_record(
                [values[field] for field in FIELDS[corpus.kind]], where, corpus, values.get("speaker", "").strip()
            )
        elif turns := transcript(values["transcript"], where):
            corpus.add_conversation(turns)
        else:
            corpus.skip("no labelled conversation", where)


def _known_header(rows: list[Row], corpus: Corpus) -> Header | None:
    for number, (line, cells) in enumerate(rows[:10] if corpus.reading.header is not False else ()):
        columns = find_columns(cells, corpus) if is_header(cells, corpus) else None
        if corpus.takes_conversations and not corpus.reading.columns and "reply" not in (columns or ()):
            below = [row.cells for row in rows[number + 1 : number + 4] if len(row.cells) == len(cells)]
            for place in find("transcript", cells) if below and "speaker" not in (columns or ()) else ():
                if all(transcript(row[place], "") for row in below):
                    return Header(number + 1, cells, {"transcript": [place]})
        if columns:
            for name in (cells[places[0]] for places in columns.values()):
                if [cell.strip().lower() for cell in cells].count(name.strip().lower()) > 1:
                    raise corpus.error(f"line {line}", f"two columns are named {name!r}. Rename one.")
            return Header(number + 1, cells, columns)
    return None


def _other_header(rows: list[Row], corpus: Corpus) -> Header:
    """For a table whose first row is data, or names columns that we do not know."""
    fields, reading = FIELDS[corpus.kind], corpus.reading
    widths = Counter(_width(row.cells) for row in rows)
    width = max(widths, key=lambda width: (width >= len(fields), widths[width], -width))
    first = next(number for number, row in enumerate(rows) if _width(row.cells) >= min(width, 2))
    top, where = rows[first].cells[: _width(rows[first].cells)], f"line {rows[first].line}"
    below = [row.cells for row in rows[first + 1 : first + SAMPLE_ROWS] if _width(row.cells) == width]
    if columns := _half_known_columns(top, where, corpus):
        return Header(first + 1, rows[first].cells, columns)

    doubtful = reading.header is None and _may_be_a_header(top, below, corpus)
    names = (
        top if reading.header or doubtful else [str(n + 1) for n in range(max(widths) if reading.columns else width)]
    )
    if not reading.columns:
        sample = below + ([top] if len(top) == width and names is not top else [])
        columns = _columns_in_order(sample, len(names), top, where, corpus)
    elif (columns := find_columns(names, corpus)) is None:
        raise corpus.error(
            where, f"--columns {','.join(reading.columns)} names a column that is not among {_shown(top)}."
        )
    if doubtful:
        wanted = ",".join(fields).upper()
        order = "" if reading.columns else f" to take the columns in order, or --columns {wanted} with their names"
        raise corpus.error(
            where,
            f"the first row is {_shown(top)}, which may be a header or data. "
            f"Give --no-header if it is data. If not, give --header{order}.",
        )
    return Header(first + bool(reading.header), names, columns)


def _half_known_columns(top: list[str], where: str, corpus: Corpus) -> Columns | None:
    """One known name settles the other column, as in `modern, pirate`."""
    if corpus.reading.header is False or corpus.reading.columns:
        return None
    known = find_fields(top, corpus)
    if corpus.kind == "test" and known[0] is None and None not in known[1:]:
        raise corpus.error(
            where,
            f"the columns are {_shown(top)}, and none is the style. Add a column `style`, with 0 for a reply in "
            "the everyday style and 1 for the other, or name yours with --columns STYLE,CONTEXT,REPLY.",
        )
    fitting = [[0, None], [None, 1], *([[1, None], [None, 0]] if corpus.kind == "transfer" else [])]
    if known not in fitting or len(top) != 2 or not all(map(_is_label, top)):
        return None
    places = (0, 1) if known in fitting[:2] else (1, 0)
    return {field: [place] for field, place in zip(FIELDS[corpus.kind], places, strict=True)}


def _columns_in_order(sample: list[list[str]], width: int, top: list[str], where: str, corpus: Corpus) -> Columns:
    """Those that hold text, if they are as many as a record needs."""
    fields = FIELDS[corpus.kind]

    def column(place: int) -> list[str]:
        return [cells[place] for cells in sample if place < len(cells)]

    numbers = [place for place in range(width) if column(place) and all(map(_NUMBER.fullmatch, column(place)))]
    texts = [place for place in range(width) if width <= len(fields) or place not in numbers]
    if corpus.kind == "test" and len(texts) == 2 < width and texts[0]:
        texts.insert(0, texts[0] - 1)
    if len(texts) != len(fields):
        advice = f"Choose with {columns_advice(corpus)}." if width >= len(fields) else "Add what is missing."
        raise corpus.error(
            where,
            f"{len(texts)} column{'' if len(texts) == 1 else 's'} of text, starting {_shown(top)}, "
            f"but a {corpus.kind} record is {', '.join(fields)}. {advice}",
        )
    if corpus.kind == "dialogue" and _are_names(column(texts[0])) and not _are_names(column(texts[1])):
        one, other = (place + 1 for place in texts)
        raise corpus.error(
            where,
            f"the rows start {_shown(top)}, and column {one} may hold speakers. If so, give --columns "
            f"speaker={one},text={other}. If it holds contexts, give --columns {one},{other}.",
        )
    return {field: [place] for field, place in zip(fields, texts, strict=True)}


def _may_be_a_header(top: list[str], below: list[list[str]], corpus: Corpus) -> bool:
    """It has a known name and no sentence, or it is a row of labels above rows that are not."""
    short = all(len(cell) <= 30 and not cell.rstrip().endswith((".", "!", "?")) for cell in top)
    if short and any(place is not None for place in find_fields(top, corpus)):
        return True
    alike = sum(all(_LABEL.fullmatch(cell.strip()) for cell in cells if cell.strip()) for cells in below)
    return all(_is_label(cell) for cell in top if cell.strip()) and alike < len(below) / 2


def _shown(cells: list[str]) -> str:
    return ", ".join(repr(cell.strip()[:40]) for cell in cells[:12])


def _is_label(cell: str) -> bool:
    return bool(_LABEL.fullmatch(cell.strip())) and not _SPOKEN.search(cell)


def _are_names(cells: list[str]) -> bool:
    return len(cells) > 2 and all(map(_is_label, cells)) and len(set(cells)) <= max(len(cells) / 2, 2)


def _width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
