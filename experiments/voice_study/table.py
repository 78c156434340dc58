"""The study's one table of replies, and the blind sheet that fills in its labels."""

import csv
import io
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument

from data_pipeline.errors import UserError
from data_pipeline.files import read_text
from data_pipeline.storage import write_text
from mpdl_jax.evaluation.human.spreadsheets import as_cell, from_cell, read_sheet, require_new, write_sheet
from mpdl_jax.terminal import err

OURS, TEACHER = "ours", "teacher"
LABELS, SHOWN = ("sense", "voice"), ("text", "message", "reply")
TableFile = Annotated[Path, Argument(help="The table of replies and labels.")]


class Reply(NamedTuple):
    text: str  # Whose voice it is to have.
    system: str
    message: str
    reply: str
    nearness: str = ""  # A classifier's probability that the text has it.
    copies: str = ""  # 1 if it has eight words in a row from the text.
    remembers: str = ""  # Only in a chat: 1 if it has the fact.
    sense: str = ""
    voice: str = ""

    @property
    def shown(self) -> tuple[str, ...]:
        return tuple(as_cell(getattr(self, column)).strip() for column in SHOWN)

    @property
    def needs_labels(self) -> bool:
        return not (self.remembers or (self.sense and self.voice))


def read_table(path: Path) -> list[Reply]:
    rows = [row for row in csv.reader(io.StringIO(read_text(path)), delimiter="\t") if "".join(row).strip()]
    if rows[:1] != [list(Reply._fields)] or any(len(row) != len(Reply._fields) for row in rows):
        raise UserError(f"{path} must have just the columns {', '.join(Reply._fields)}. Give one that `reply` wrote.")
    return [Reply(*map(from_cell, row)) for row in rows[1:]]


def write_table(path: Path, replies: Sequence[Reply]) -> None:
    rows = ([*map(as_cell, reply[:4]), *reply[4:]] for reply in replies)
    csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n").writerows([Reply._fields, *rows])
    write_text(path, text.getvalue())


def sheet(table: TableFile, out: Annotated[Path, Argument(help="A new CSV file.")]) -> None:
    """Write the replies that have no labels yet, shuffled and without their systems."""
    require_new(out)
    shown = sorted({reply.shown for reply in read_table(table) if reply.needs_labels})
    random.Random(0).shuffle(shown)
    shown.sort(key=lambda row: row[0])
    write_sheet(out, (*SHOWN, *LABELS), [(*map(from_cell, row), "", "") for row in shown])
    err.print(
        f"Put 1 or 0 under {' and '.join(LABELS)} in the {len(shown):,} rows of that sheet, and then run `label`."
    )


def label(table: TableFile, filled: Annotated[Path, Argument(help="A sheet with its labels.")]) -> None:
    """Copy a sheet's labels into the table."""
    replies, labels = read_table(table), dict[tuple[str, ...], dict[str, str]]()
    known = {reply.shown for reply in replies}
    for where, cells in read_sheet(filled, (*SHOWN, *LABELS)):
        if not {cells[name] for name in LABELS} <= {"0", "1"}:
            raise UserError(f"{where}: put 1 or 0 under {' and '.join(LABELS)}.")
        if (shown := Reply(system="", **cells).shown) not in known:
            raise UserError(f"{where}: {table} has no such reply. Change nothing in a sheet but its labels.")
        labels[shown] = {name: cells[name] for name in LABELS}
    write_table(table, [row._replace(**labels.get(row.shown, {})) for row in replies])
