"""Lines in and lines out, in constant memory."""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from data_pipeline.files import stream_lines
from mpdl_jax.terminal import printable

CHUNK_LINES = 64
PAUSE_SECONDS = 0.25  # Input that pauses this long is answered without waiting for a full chunk.


def read_chunks(input_file: Path | None) -> Iterator[list[str]]:
    """Opens the input at once, and then reads it in the background, a bounded way ahead."""
    # Its own reader for standard input: the interpreter cannot exit while a thread holds the lock of sys.stdin.
    stream = input_file.open("rb") if input_file else open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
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


def print_each(chunks: Iterator[list[str]], convert: Callable[[list[str], int], list[str]]) -> None:
    done = 0
    for lines in chunks:
        sys.stdout.write("".join(f"{printable(text)}\n" for text in convert(lines, done)))
        sys.stdout.flush()
        done += len(lines)


def typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from stream_lines(sys.stdin.buffer, "standard input")
        return
    import readline  # noqa: F401 (gives `input` its line editing)

    while True:
        try:
            yield input("you: ").encode(errors="replace").decode()
        except (EOFError, KeyboardInterrupt):
            return
