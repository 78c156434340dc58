"""Bytes -> text, for files as people really save them."""

import codecs
import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from data_pipeline import limits
from data_pipeline.errors import UserError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"PK\3\4": "a zip, Excel or Word file",
    b"%PDF-": "a PDF",
    b"PAR1": "a Parquet file",
    b"{\\rtf": "an RTF file",
}
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_LONG_LINE = re.compile(rf"^[^\n]{{{limits.MAX_LINE_CHARACTERS + 1}}}", re.MULTILINE)


def read_text(path: Path, long_lines: bool = False) -> str:
    """With `\\n` line ends and no byte-order mark."""
    text = _decode(_read_bytes(path), path).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a zero byte, so this is not text. Save it as UTF-8 text.")
    if not long_lines:
        check_line_lengths(text, path)
    return text


def check_line_lengths(text: str, path: Path) -> None:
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
        encoding = _wide_encoding(buffered.peek(4096)[:4096]) or "utf-8-sig"
        lines = io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
        for number, line in enumerate(iter(lambda: lines.readline(limits.MAX_LINE_CHARACTERS + 2), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > limits.MAX_LINE_CHARACTERS:
                raise _too_long(name, number)
            yield line if line.isascii() else _decode(line.encode(errors="surrogateescape"), name, number)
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


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 20:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _decode(content: bytes, name: Path | str, first_line: int = 1) -> str:
    encoding = _wide_encoding(content[:4096]) or "utf-8"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + first_line
        problem = f"{name}, line {line}: this is not valid {encoding.upper()}"
    if encoding == "utf-8" and not _UTF8_SEQUENCE.search(content):
        # Western text has an accent here and there. Other alphabets have long runs of high bytes.
        if not re.search(rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{5}", content):
            return content.decode("cp1252")
        if guess := charset_normalizer.from_bytes(content[: 2**16]).best():
            problem += f" (it may be {guess.encoding})"
    raise UserError(f"{problem}. Save the whole file as UTF-8.")


def _too_long(name: Path | str, line: int) -> UserError:
    return UserError(f"{name}, line {line}: longer than {limits.MAX_LINE_CHARACTERS:,} characters. Break it up.")
