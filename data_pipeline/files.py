"""Bytes -> text, for files as people really save them."""

import gzip
import hashlib
import io
import logging
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from data_pipeline import limits
from data_pipeline.errors import UserError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # Among all that it knows, the library misreads short texts.
_UNMARKED = ["utf_16_le", "utf_16_be"]  # It takes `café` for Chinese in these, so they need a zero byte.
_OTHER_FORMATS = {
    b"PK\3\4": "a zip, Excel or Word file",
    b"%PDF-": "a PDF",
    b"PAR1": "a Parquet file",
    b"{\\rtf": "an RTF file",
}
_LONG_LINE = re.compile(rf"^[^\n]{{{limits.MAX_LINE_CHARACTERS + 1}}}", re.MULTILINE)
_log = logging.getLogger(__name__)


def read_text(path: Path, long_lines: bool = False) -> str:
    text, encoding = read_decoded(path)
    if encoding:
        _log.warning("%s is not UTF-8, and was read as %s.", path, encoding)
    if not long_lines:
        check_line_lengths(text, path)
    return text


def read_decoded(path: Path) -> tuple[str, str | None]:
    """With `\\n` line ends and no byte-order mark, and the name of its encoding unless that is UTF-8."""
    text, encoding = _decode(_read_bytes(path), path)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a zero byte, so this is not text. Save it as UTF-8 text.")
    return text, encoding


def check_line_lengths(text: str, path: Path | str) -> None:
    if long := _LONG_LINE.search(text):
        raise _too_long(path, text.count("\n", 0, long.start()) + 1)


def split_lines(text: str) -> list[str]:
    """Only `\\n` ends a line: `splitlines` would also cut at characters that tweets hold."""
    return text.removesuffix("\n").split("\n") if text else []


def stream_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """One line at a time, in constant memory. A line that is not UTF-8 is read as Windows-1252."""
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[type-var]
    try:
        if buffered.peek(2)[:2] == b"\x1f\x8b":
            buffered = io.BufferedReader(gzip.GzipFile(fileobj=buffered))  # type: ignore[type-var,arg-type]
        # Only wide encodings have zero bytes, and only they cannot be cut into lines first.
        wide = (
            _decode(start[: len(start) // 4 * 4], name)[1] if b"\0" in (start := buffered.peek(4096)[:4096]) else None
        )
        lines = io.TextIOWrapper(buffered, wide or "utf-8-sig", errors="surrogateescape")
        for number, line in enumerate(iter(lambda: lines.readline(limits.MAX_LINE_CHARACTERS + 2), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > limits.MAX_LINE_CHARACTERS:
                raise _too_long(name, number)
            text, encoding = (line, None) if line.isascii() else _decode(line.encode(errors="surrogateescape"), name)
            if encoding:
                _log.warning("%s, line %d is not UTF-8, and was read as %s.", name, number, encoding)
            yield text
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"Cannot read {name} ({error}). Give it UTF-8 text, one text a line.") from error


def checksum(paths: Iterable[Path]) -> str:
    """Of the content alone, so files may move."""
    digest = hashlib.sha256()
    for path in paths:
        with open_file(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
    return digest.hexdigest()


def open_file(path: Path) -> BinaryIO:
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is {'a folder' if path.is_dir() else 'not a plain file'}. Name a file.")
        if path.stat().st_size > limits.MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than {limits.MAX_FILE_BYTES // 2**30} GiB. Use a part of it.")
        return path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _read_bytes(path: Path) -> bytes:
    with open_file(path) as file:
        content = file.read()
    if content.startswith(b"\x1f\x8b"):
        most = min(limits.MAX_FILE_BYTES, max(limits.RATIO_FREE_BYTES, len(content) * limits.MAX_COMPRESSION_RATIO))
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(most + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error
        if len(content) > most:
            raise UserError(f"{path} unpacks to more than {most // 2**20} MiB. Unpack it and use a part of it.")
    for start, what in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise UserError(f"{path} is {what}. Save it as CSV, JSON or plain text.")
    return content


def _decode(content: bytes, name: Path | str) -> tuple[str, str | None]:
    possible = _ENCODINGS + _UNMARKED * (b"\0" in content)
    matches = charset_normalizer.from_bytes(content, threshold=math.inf, cp_isolation=possible)
    # The library ranks by how usual a text looks, so one odd character would turn valid UTF-8 into Windows-1252.
    best = next((match for match in matches if match.encoding == "utf_8" and b"\0" not in content), matches.best())
    if best is None:
        raise UserError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save the whole file as UTF-8.")
    names = {"utf_8": None, "cp1252": "Windows-1252"}
    return str(best), names.get(best.encoding, best.encoding.upper().replace("_", "-"))


def _too_long(name: Path | str, line: int) -> UserError:
    return UserError(f"{name}, line {line}: longer than {limits.MAX_LINE_CHARACTERS:,} characters. Break it up.")
