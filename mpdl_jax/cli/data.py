"""`mpdl data`."""

import json
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from data_pipeline.corpora import locate
from data_pipeline.errors import UserError
from data_pipeline.readers import describe_speakers
from data_pipeline.records import FIELDS, Corpus, Speaker
from data_pipeline.spec import Reading
from mpdl_jax.cli.reading_options import Columns, Header, Layout, Markup, Private, Prose, SpeakerName
from mpdl_jax.cli.train_options import StyleNames
from mpdl_jax.terminal import err, out, printable, warn

SAMPLES = 5


class Kind(StrEnum):
    dialogue = "dialogue"
    transfer = "transfer"
    text = "text"
    test = "test"


def data(
    files: Annotated[list[str], Argument(help="Files or folders, a corpus's name, or tfds:NAME.")],
    kind: Annotated[Kind, Option(help="What it should hold.")],
    dump: Annotated[bool, Option("--dump", help="Print the records, one JSON array a line.")] = False,
    data_dir: Annotated[Path, Option(envvar="MPDL_DATA_DIR", help="Holds the named corpora.")] = Path("data"),
    styles: StyleNames = None,
    history: Annotated[
        int, Option(min=0, help="With --dump, a context is a list with up to N earlier turns.", metavar="N")
    ] = 0,
    speaker: SpeakerName = None,
    columns: Columns = None,
    header: Header = None,
    layout: Layout = None,
    prose: Prose = None,
    markup: Markup = None,
    private: Private = None,
) -> None:
    """Show what is understood of a corpus."""
    if history and kind != Kind.dialogue:
        raise UserError("Only dialogue has earlier turns. Leave out --history.")
    given = {"columns": columns or (), "header": header, "layout": layout, "prose": prose, "markup": markup}
    whose = None if speaker is None else Speaker(speaker)
    reading = Reading.model_validate(given)
    corpus = locate(files, kind.value, data_dir, styles or (), reading, whose, private != "keep").read()  # type: ignore[arg-type]
    left_out = [
        f"{count:,} ({reason}; first at {corpus.first_left_out[reason]})" for reason, count in corpus.left_out.items()
    ]
    if dump:
        for row, record in enumerate(corpus.records):
            first: object = int(record[0]) if kind == Kind.test else record[0]
            sys.stdout.write(_as_json([corpus.turns_before(row, history) if history else first, *record[1:]]) + "\n")
        err.print(printable(f"Read as: {corpus.layout}"))
        for line in left_out:
            warn(f"Left out {line}")
    else:
        _describe(corpus, left_out)


def _as_json(record: list) -> str:
    """Readable, but with whatever could steer a terminal escaped."""
    text = json.dumps(record, ensure_ascii=False)
    return text if text.isprintable() else re.sub(r"[^ -~]", lambda odd: json.dumps(odd[0])[1:-1], text)


def _describe(corpus: Corpus, left_out: list[str]) -> None:
    records, fields = corpus.records, FIELDS[corpus.kind]
    means = [
        f"{name} {sum(len(record[n].split()) for record in records) / len(records):.1f}"
        for n, name in enumerate(fields)
        if name != "style"
    ]
    lines = [
        f"{corpus.source}: {corpus.layout}",
        f"{len(records):,} {corpus.kind} records; mean words: {', '.join(means)}",
    ]
    lines += [f"Left out {line}" for line in left_out] or ["Nothing was left out."]
    lines += [f"Speakers: {describe_speakers(corpus)}"] if corpus.speakers else []
    for record in corpus.samples(SAMPLES):
        lines += ["", *(f"  {line}" for line in record)]
    out.print("\n".join(map(printable, lines)))
