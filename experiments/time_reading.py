"""Times the reading of each layout, and of ten times as much: time_reading.py [CONVERSATIONS]"""

if __name__ == "__main__":
    from environment import enter

    enter(__file__)

import gc
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from timeit import repeat

from data_pipeline.readers import read_files
from data_pipeline.records import Kind
from experiments.speed.corpus_files import FORMATS, book, random_conversations, write

REPEATS = 3


def main(count: int) -> None:
    talks = random_conversations(random.Random(0), 10 * count)
    gc.freeze()  # Or the collector would walk through these while a file is read.
    print(f"{'layout':24}{count:>9,}{10 * count:>9,}{'ratio':>7}   (conversations; the least CPU seconds of {REPEATS})")
    for name, content in ({name: each.write for name, each in FORMATS.items()} | {"book.txt": book}).items():
        kind: Kind = "text" if content is book else "dialogue"
        with tempfile.TemporaryDirectory() as scratch:
            paths = [write(Path(scratch, f"{size}-{name}"), content(talks[:size])) for size in (count, 10 * count)]
            small, large = (
                min(repeat(partial(read_files, [path], kind), gc.enable, time.process_time, REPEATS, 1))
                for path in paths
            )
        print(f"{name:24}{small:9.3f}{large:9.3f}{large / small:7.1f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
