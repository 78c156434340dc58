"""Plain text without labels: its paragraphs and sentences, one text a line, and one turn a line."""

import re
from collections.abc import Iterator
from itertools import groupby

import sentencex

from data_pipeline.records import Corpus, Turn

LONG_LINE_WORDS = 40
_LOWER_CASE_START = re.compile(r"""["'“‘(\[]*[a-z]""")
_SENTENCE_END = re.compile(r"""([.!?…]["'”’)\]]{0,3}) (?=["'“‘(\[]?[^\Wa-z])""")
_ABBREVIATION = re.compile(
    r"(?:^|[ (.])(?:Mr|Mrs|Ms|Dr|St|Prof|Capt|Col|Gen|Lt|Sgt|Rev|Jr|Sr|Mt|vs|e\.g|i\.e|[A-HJ-Z])\.$"
)
_ITALICS = re.compile(r"(?<![^\W_])_([^_]{1,300})_(?![^\W_])")
# A time or a name, as a log in a layout that we do not know has before each message.
_LOG_LINE = re.compile(
    r"""\W{0,2}[\d./, -]{0,14}\d:\d\d|.{0,50}[\[\s]\d\d?:\d\d(?: ?[AP]M)?\]?$|<\S+> |\{\{\w+\}\}:|"\d+" \""""
)


def require_no_log(lines: list[str], corpus: Corpus) -> None:
    filled = [(number, line.strip()) for number, line in enumerate(lines[:500], 1) if line.strip()]
    if len(found := [one for one in filled if _LOG_LINE.match(one[1])]) >= max(0.3 * len(filled), 3):
        raise corpus.error(
            f"line {found[0][0]}",
            f"many lines have a time or a name, as {found[0][1][:80]!r} has, in a layout that is not known. "
            "Write each message as `Name: text`, or give --layout lines to keep the lines as they are.",
        )


def read_lines(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "one text a line" + (", the longest split into sentences" if any(map(is_long, lines)) else "")
    for number, line in enumerate(lines, 1):
        for text in _cut_line(line) if is_long(line) else ([line] if line.strip() else []):
            corpus.add([text], f"line {number}")


def read_turns(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "one turn a line, with a blank line between conversations"
    for first, block in paragraphs(lines):
        corpus.add_conversation(Turn(line, f"line {number}") for number, line in enumerate(block, first))


def without_italics(text: str) -> str:
    return _ITALICS.sub(r"\1", text)


def is_long(text: str) -> bool:
    return len(text.split()) > LONG_LINE_WORDS


def sentences(paragraph: str) -> list[str]:
    """The splitter would also cut `Oh! what a day`, and take the mark of a following `'Tis` for a closing quote."""
    found: list[list[str]] = []
    mark = ""
    for part in filter(None, map(str.strip, sentencex.segment("en", " ".join(paragraph.split())))):
        part, mark = (mark + part[:-2], "'") if part.endswith(" '") else (mark + part, "")
        if found and _LOWER_CASE_START.match(part):
            found[-1].append(part)
        else:
            found.append([part])
    return list(map(" ".join, found))


def _cut_line(line: str) -> Iterator[str]:
    """Not by `sentences`: one other cut would change the checksum of a stored run's whole corpus."""
    line, start = " ".join(line.split()), 0
    for end in _SENTENCE_END.finditer(line):
        if not _ABBREVIATION.search(line[max(start, end.end(1) - 8) : end.end(1)]):
            yield line[start : end.end(1)]
            start = end.end()
    yield line[start:]


def paragraphs(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its first line."""
    for filled, group in groupby(enumerate(lines, 1), key=lambda numbered: bool(numbered[1].strip())):
        if filled:
            numbers, block = zip(*group, strict=True)
            yield numbers[0], list(block)
