"""Plain text -> records: lines, prose, turns, and DialoGPT's training format."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from data_pipeline.records import Corpus

LONG_LINE_WORDS = 40
_SENTENCE_END = re.compile(r"""([.!?…]["'”’)\]]{0,3}) (?=["'“‘(\[]?[^\Wa-z])""")
_ABBREVIATION = re.compile(
    r"(?:^|[ (.])(?:Mr|Mrs|Ms|Dr|St|Prof|Capt|Col|Gen|Lt|Sgt|Rev|Jr|Sr|Mt|vs|e\.g|i\.e|[A-HJ-Z])\.$"
)
_WEIGHTED_TURN = re.compile(r"[01]\.0 ")


def read_texts(lines: list[str], corpus: Corpus) -> None:
    """One text a line, unless the lines are wrapped or are whole paragraphs."""
    wrapped = _is_wrapped(lines)
    if wrapped:
        blocks = [(number, " ".join(block)) for number, block in _paragraphs(lines)]
    else:
        blocks = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    long = [len(block.split()) > LONG_LINE_WORDS for _, block in blocks]
    prose = wrapped or sum(long) >= len(blocks) / 5
    corpus.layout = "prose, split into sentences" if prose else "one text a line"
    if any(long) and not prose:
        corpus.layout += ", the longest split into sentences"
    for (number, block), is_long in zip(blocks, long, strict=True):
        for text in sentences(block) if prose or is_long else [block]:
            corpus.add([text], f"line {number}")


def read_turns(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "one turn a line, with a blank line between conversations"
    for number, turns in _paragraphs(lines):
        corpus.add_conversation(turns, f"line {number}")


def is_dialogpt_format(lines: list[str]) -> bool:
    start = [line for line in lines[:50] if line.strip()]
    weighted = [_WEIGHTED_TURN.match(line) and _WEIGHTED_TURN.match(line.rpartition("\t")[2]) for line in start]
    return bool(start) and all(line.count("\t") == 1 for line in start) and (all(weighted) or " EOS " in "".join(start))


def read_dialogpt_format(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "DialoGPT's training format"
    for number, line in enumerate(lines, 1):
        if line.strip():
            turns = [turn[4:] if _WEIGHTED_TURN.match(turn) else turn for turn in re.split(r"\t| EOS ", line)]
            corpus.add_conversation(turns, f"line {number}")


def sentences(paragraph: str) -> Iterator[str]:
    paragraph, start = " ".join(paragraph.split()), 0
    for end in _SENTENCE_END.finditer(paragraph):
        if not _ABBREVIATION.search(paragraph[max(start, end.end(1) - 8) : end.end(1)]):
            yield paragraph[start : end.end(1)]
            start = end.end()
    yield paragraph[start:]


def _paragraphs(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    for filled, group in groupby(enumerate(lines, 1), key=lambda numbered: bool(numbered[1].strip())):
        if filled:
            numbers, block = zip(*group, strict=True)
            yield numbers[0], list(block)


def _is_wrapped(lines: list[str]) -> bool:
    """Lines stop near one margin, in the middle of sentences, in a text that does end its sentences."""
    breaks = [
        (line.rstrip(), following.split()[0])
        for line, following in pairwise(lines)
        if line.strip() and following.strip()
    ]
    if not breaks:
        return False
    margin = sorted(len(line) for line, _ in breaks)[len(breaks) * 95 // 100]
    full = sum(len(line) + 1 + len(word) > 0.85 * margin for line, word in breaks)
    cut = sum(line.rstrip("\"'”’)")[-1:] not in ".!?" for line, _ in breaks)
    stops = sum(bool(re.search(r"[.!?](\W|$)", line)) for line in lines)
    return 30 <= margin <= 200 and full >= 0.7 * len(breaks) and cut >= len(breaks) / 2 and stops >= len(breaks) / 10
