"""Lines in and lines out. A pipe is answered as it comes, in constant memory."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from data_pipeline.files import read_text, split_lines, stream_lines
from data_pipeline.storage import local_path
from mpdl_jax.terminal import err, printable

CHUNK_LINES = 64
PAUSE_SECONDS = 0.25  # Input that pauses this long is answered without waiting for a full chunk.
SECONDS_BETWEEN_LINES = 5  # Of progress.


class Lines(NamedTuple):
    chunks: Iterator[list[str]]
    total: int | None = None  # Of a file.


def read_lines(input_file: Path | None) -> Lines:
    """A file is read whole, so that a fault in it shows before the first reply."""
    if input_file is None or not local_path(input_file, "--input").is_file():
        return Lines(_streamed_chunks(input_file))
    lines = split_lines(read_text(input_file.expanduser()))
    return Lines((lines[start : start + CHUNK_LINES] for start in range(0, len(lines), CHUNK_LINES)), len(lines))


def _streamed_chunks(input_file: Path | None) -> Iterator[list[str]]:
    """Opens the input at once, and then reads it in the background, a bounded way ahead."""
    # Its own reader for standard input: the interpreter cannot exit while a thread holds the lock of sys.stdin.
    stream = input_file.open("rb", 0) if input_file else open(sys.stdin.fileno(), "rb", 0, closefd=False)  # noqa: SIM115
    waiting: queue.Queue[str | Exception | None] = queue.Queue(4 * CHUNK_LINES)

    def read() -> None:
        try:
            for line in stream_lines(stream, str(input_file or "standard input")):
                waiting.put(line)
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    def gather() -> Iterator[list[str]]:
        chunk: list[str] = []
        while True:
            try:
                item = waiting.get(timeout=PAUSE_SECONDS if chunk else None)
            except queue.Empty:
                yield chunk
                chunk = []
                continue
            if isinstance(item, str):
                chunk.append(item)
            if chunk and (len(chunk) == CHUNK_LINES or not isinstance(item, str)):
                yield chunk
                chunk = []
            if isinstance(item, Exception):
                raise item
            if item is None:
                return

    threading.Thread(target=read, daemon=True).start()
    return gather()


def print_each(lines: Lines, convert: Callable[[list[str], int], list[str]]) -> None:
    """One line for each. Once there is more than a chunk, the progress goes to standard error."""
    done, began, shown = 0, time.monotonic(), 0.0
    for some in lines.chunks:
        sys.stdout.write("".join(f"{printable(text)}\n" for text in convert(some, done)))
        sys.stdout.flush()
        done, now = done + len(some), time.monotonic()
        if done >= CHUNK_LINES and (not shown or now - shown > SECONDS_BETWEEN_LINES or done == lines.total):
            left = timedelta(seconds=round((now - began) * ((lines.total or done) - done) / done))
            err.print(f"{done:,} of {lines.total:,} lines, about {left} left" if lines.total else f"{done:,} lines")
            shown = now


def typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from stream_lines(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer), "standard input")
        return
    import readline  # noqa: F401 (gives `input` its line editing)

    while True:
        try:
            yield input("you: ").encode(errors="replace").decode()
        except (EOFError, KeyboardInterrupt):
            return
