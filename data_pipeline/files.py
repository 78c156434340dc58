"""Bytes -> text, for files as people really save them."""

import gzip
import hashlib
import io
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from data_pipeline import limits
from data_pipeline.encoding import decoded, encoding_of, is_utf8, is_wide
from data_pipeline.errors import UserError
from data_pipeline.storage import local_path

_SAMPLE_BYTES = 2**16
_OTHER_FORMATS = {
    b"PK\3\4": "a zip, Excel or Word file",
    b"\x89PNG": "a picture",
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
    content = _read_bytes(path)
    encoding = encoding_of(content, path)
    text = decoded(content, encoding, path).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a zero byte, so this is not text. Save it as UTF-8 text.")
    return text, None if encoding == "UTF-8" else encoding


def check_line_lengths(text: str, path: Path | str) -> None:
    if long := _LONG_LINE.search(text):
        raise _too_long(path, text.count("\n", 0, long.start()) + 1)


def split_lines(text: str) -> list[str]:
    """Only `\\n` ends a line: `splitlines` would also cut at characters that tweets hold."""
    return text.removesuffix("\n").split("\n") if text else []


def stream_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """One line at a time, in constant memory. The first text that is not ASCII settles the encoding."""
    buffered: Any = io.BufferedReader(stream, _SAMPLE_BYTES)  # type: ignore[type-var]
    try:
        if buffered.peek(2)[:2] == b"\x1f\x8b":
            buffered = io.BufferedReader(gzip.GzipFile(fileobj=buffered), _SAMPLE_BYTES)  # type: ignore[type-var]
        start = buffered.peek(_SAMPLE_BYTES)
        whole = start[: len(start) // 4 * 4] if b"\0" in start else start[: start.rfind(b"\n") + 1]
        encoding = None if whole.isascii() and b"\0" not in whole else _named_encoding(whole, name, 1)
        wide = encoding if encoding and is_wide(encoding) else None  # Only these cannot be cut into lines first.
        lines = io.TextIOWrapper(buffered, wide or "latin-1")
        for number, line in enumerate(iter(lambda: lines.readline(limits.MAX_LINE_CHARACTERS + 2), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > limits.MAX_LINE_CHARACTERS:
                raise _too_long(name, number)
            if not (wide or line.isascii()):
                encoding = encoding or _named_encoding(line.encode("latin-1"), name, number)
                if encoding != "UTF-8" and is_utf8(line.encode("latin-1")):
                    raise UserError(f"{name}, line {number}: this is UTF-8, but earlier lines are not. Make all UTF-8.")
                line = decoded(line.encode("latin-1"), encoding, name, number)
            yield line.removeprefix("\ufeff")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"Cannot read {name} ({error}). Give it UTF-8 text, one text a line.") from error


def _named_encoding(content: bytes, name: str, line: int) -> str:
    if (encoding := encoding_of(content, name, line)) != "UTF-8":
        _log.warning("%s is not UTF-8, and is read as %s.", name, encoding)
    return encoding


def checksum(paths: Iterable[Path]) -> str:
    """Of the content alone, so files may move."""
    digest = hashlib.sha256()
    for path in paths:
        with open_file(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
    return digest.hexdigest()


def open_file(path: Path) -> BinaryIO:
    local_path(path, "a file")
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
        most = limits.most_unpacked(len(content))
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


def _too_long(name: Path | str, line: int) -> UserError:
    return UserError(f"{name}, line {line}: longer than {limits.MAX_LINE_CHARACTERS:,} characters. Break it up.")
