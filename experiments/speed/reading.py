"""Times the reading of each layout, and of ten times as much."""

import gc
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import repeat
from typing import Annotated

from typer import Argument

from data_pipeline.readers import read_files
from data_pipeline.records import Kind, Speaker
from experiments.speed.corpus_files import FORMATS, NAMES, Conversations, book, random_conversations, write

REPEATS = 3
CASES: dict[str, tuple[Callable[[Conversations], str | bytes], Kind, Speaker | None]] = {
    **{name: (each.write, "dialogue", None) for name, each in FORMATS.items()},
    "book.txt": (book, "text", None),
    "guillemets.txt": (partial(book, marks="»«"), "text", None),
    "dashes.txt": (partial(book, marks="—"), "text", None),
    "one-speaker.txt": (book, "text", Speaker(NAMES[0])),
}


def time_reading(count: Annotated[int, Argument(min=1, help="Conversations.")] = 1000) -> None:
    """Time the reading of each layout, and of ten times as much."""
    talks = random_conversations(random.Random(0), 10 * count)
    gc.freeze()  # Or the collector would walk through these while a file is read.
    print(f"{'layout':24}{count:>9,}{10 * count:>9,}{'ratio':>7}   (conversations; the least CPU seconds of {REPEATS})")
    for name, (content, kind, speaker) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            paths = [write(Path(scratch, f"{size}-{name}"), content(talks[:size])) for size in (count, 10 * count)]
            small, large = (
                min(
                    repeat(partial(read_files, [path], kind, speaker=speaker), gc.enable, time.process_time, REPEATS, 1)
                )
                for path in paths
            )
        print(f"{name:24}{small:9.3f}{large:9.3f}{large / small:7.1f}")
