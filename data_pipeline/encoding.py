"""Which encoding a text has, alike for files and streams."""

import codecs
import re

import chardet

from data_pipeline.errors import UserError

# Among all that it knows, the library takes short Western texts for rare ones.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp866", "koi8-r"),
    *("iso-8859-2", "iso-8859-5", "mac-roman", "gb18030", "big5", "cp932", "euc-jp", "cp949"),
]
_ODDS = {"Windows-1252": 4.0}  # A lone accent fits many code pages about equally well.
_LEAST_ODDS = 0.003  # Random bytes get less, and one short word gets more.
_NOT_ASCII = re.compile(r"[^\x00-\x7f\ufffd]")


def encoding_of(content: bytes, name: object, first_line: int = 1) -> str:
    """Its name for `decoded`. UTF-8 with a stray byte is refused, since any other reading would garble all of it."""
    guesses = chardet.detect_all(
        content, ignore_threshold=True, max_bytes=len(content) + 1, include_encodings=_ENCODINGS
    )
    odds = {guess["encoding"]: guess["confidence"] * _ODDS.get(guess["encoding"] or "", 1) for guess in guesses}
    best = max(odds, key=odds.__getitem__)
    if best is None or best.lower() in ("ascii", "utf-8", "utf-8-sig"):
        return "UTF-8"
    as_utf8 = content.decode(errors="replace")
    if not is_wide(best) and (len(_NOT_ASCII.findall(as_utf8)) >= as_utf8.count("\ufffd") or "’" in as_utf8):
        decoded(content, "UTF-8", name, first_line)
        return "UTF-8"
    if odds[best] < _LEAST_ODDS and not content.isascii():
        raise UserError(f"{name} is not text in UTF-8, UTF-16 or a common code page. Save the whole file as UTF-8.")
    return best.upper() if is_wide(best) else best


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
