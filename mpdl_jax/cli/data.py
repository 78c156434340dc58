"""`mpdl data`."""

import json
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from data_pipeline.corpora import locate
from data_pipeline.records import FIELDS, Corpus
from mpdl_jax.cli.train_options import StyleNames
from mpdl_jax.terminal import out, printable, warn

SAMPLES = 5


class Kind(StrEnum):
    dialogue = "dialogue"
    transfer = "transfer"
    text = "text"
    test = "test"


def data(
    file: Annotated[str, Argument(help="A file, a corpus's name, or tfds:NAME.")],
    kind: Annotated[Kind, Option(help="What it should hold.")],
    file2: Annotated[str | None, Argument(help="The second of two line-aligned files.")] = None,
    dump: Annotated[bool, Option("--dump", help="Print the records, one JSON array a line.")] = False,
    data_dir: Annotated[Path, Option(envvar="MPDL_DATA_DIR", help="Holds the named corpora.")] = Path("data"),
    styles: StyleNames = None,
) -> None:
    """Show what is understood of a corpus."""
    names = [file, file2] if file2 else [file]
    corpus = locate(names, kind.value, data_dir, styles or ()).read()  # type: ignore[arg-type]
    left_out = [
        f"{count:,} ({reason}; first at {corpus.first_left_out[reason]})" for reason, count in corpus.left_out.items()
    ]
    if dump:
        for record in corpus.records:
            sys.stdout.write(_as_json([int(record[0]), *record[1:]] if kind == Kind.test else list(record)) + "\n")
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
    for row in sorted({number * len(records) // SAMPLES for number in range(SAMPLES)}):
        lines += [
            "",
            *(
                f"  {name}: {text[:300]}{'…' * (len(text) > 300)}"
                for name, text in zip(fields, records[row], strict=True)
            ),
        ]
    out.print("\n".join(map(printable, lines)))
