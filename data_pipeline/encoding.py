"""Which encoding a text has, alike for files and streams."""

import codecs
import re

import chardet

from data_pipeline.errors import UserError

# Among all that it knows, the library takes short Western texts for rare ones.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp866", "koi8-r"),
    *("cp850", "iso-8859-2", "iso-8859-5", "mac-roman", "gb18030", "big5", "cp932", "euc-jp", "cp949"),
]
_ODDS = {"Windows-1252": 4.0, "IBM866": 0.1}  # A lone accent or © fits many code pages about equally well.
_LEAST_ODDS = 0.003  # Random bytes get less, and one short word gets more.
_NOT_ASCII = re.compile(r"[^\x00-\x7f\ufffd]")
_ASCII_LINES = re.compile(rb"^[\x01-\x09\x0b-\x7f]*\n", re.MULTILINE)
# No code page's text gives these when it is read as UTF-8.
_SURELY_UTF8 = re.compile(r"[A-Za-z][ß-ž]|[ß-ž][a-z]|[–-…€\U0001f300-\U0001faff]|[Ͱ-ӿ]{6}|[ぁ-鿿]{4}")


def encoding_of(content: bytes, name: object, first_line: int = 1) -> str:
    """Its name for `decoded`. UTF-8 with a stray byte is refused, since any other reading would garble all of it."""
    as_utf8, is_narrow = content.decode(errors="replace"), b"\0" not in content
    if is_narrow and as_utf8.encode() == content:
        return "UTF-8"
    # Lines of plain English fit every code page, and would drown the few that tell.
    sample = _ASCII_LINES.sub(b"", content) if is_narrow else content
    guesses = chardet.detect_all(sample, ignore_threshold=True, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)
    odds = {guess["encoding"]: guess["confidence"] * _ODDS.get(guess["encoding"] or "", 1) for guess in guesses}
    best = max(odds, key=odds.__getitem__)
    if best is None or best.lower() in ("ascii", "utf-8", "utf-8-sig"):
        return "UTF-8"
    if not is_wide(best) and (len(_NOT_ASCII.findall(as_utf8)) >= as_utf8.count("\ufffd") or is_utf8(content)):
        decoded(content, "UTF-8", name, first_line)
        return "UTF-8"
    if odds[best] < _LEAST_ODDS and not content.isascii():
        raise UserError(f"{name} is not text in UTF-8, UTF-16 or a common code page. Save the whole file as UTF-8.")
    return best.upper() if is_wide(best) else best


def is_utf8(content: bytes) -> bool:
    """Whether some of it plainly is, whatever the rest may be."""
    return bool(_SURELY_UTF8.search(content.decode(errors="replace")))


def is_wide(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))


def decoded(content: bytes, encoding: str, name: object, first_line: int = 1) -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        before = content[: error.start].decode(encoding, "replace")
        line, words = first_line + before.count("\n"), before.rpartition("\n")[2][-30:]
        raise UserError(
            f"{name}, line {line}: the text is {encoding}, but the byte 0x{content[error.start]:02X} after {words!r} "
            "is not. Retype or delete that character, and save the whole file as UTF-8."
        ) from error
