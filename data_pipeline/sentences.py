"""Long text -> parts that a model trained on short texts can take. Joined, the parts are the text again."""

import re
from collections.abc import Callable
from itertools import pairwise

import sentencex

_LINE_START = re.compile(r"(?<=\n)(?=[^\n])")
_CLAUSE_START = re.compile(r"(?<=[,;:—–]\s)(?=\S)|(?<=[，；、])")
_WORD_START = re.compile(r"(?<=\s)(?=\S)")
_LETTER = re.compile(r"[^\W\d_]")
# A list's marker and the spaces around a sentence belong to the page, not to its style.
_FRAMED = re.compile(r"(\s*(?:(?:[-*•>]|#+|\d{1,3}[.)])\s+)*)(.*\S|)(\s*)", re.DOTALL)


def split_sentences(text: str) -> list[str]:
    """Each with the spaces after it. A line break ends one too."""
    return [sentence for line in _LINE_START.split(text) for sentence in _sentences_of(line)]


def split_to_fit(text: str, fits: Callable[[str], bool], level: int = 0) -> list[str]:
    """As few parts as fit. It cuts between sentences where it can, and else between clauses, and else words."""
    if len(text.strip()) < 2 or fits(text.strip()):
        return [text]
    splitters = (split_sentences, _CLAUSE_START.split, _WORD_START.split, _halves)
    parts: list[str] = []
    for part in filter(None, splitters[min(level, len(splitters) - 1)](text)):
        if parts and fits((parts[-1] + part).strip()):
            parts[-1] += part
        else:
            parts += split_to_fit(part, fits, level + 1)
    return parts


def unframed(sentence: str) -> tuple[str, str, str]:
    """What stands before its words, the words, and what follows. One without a letter has no words."""
    found = _FRAMED.fullmatch(sentence)
    return (found[1], found[2], found[3]) if found and _LETTER.search(found[2]) else (sentence, "", "")


def _sentences_of(line: str) -> list[str]:
    starts, place = [0], 0
    for part in filter(None, map(str.strip, sentencex.segment("en", line))):
        if (start := line.find(part, place)) < 0:
            break
        place = start + len(part)
        if line[max(start - 2, 0) : start] == " '":  # The splitter takes the mark of 'Tis for a closing quote.
            start -= 1
        if _LETTER.search(line, starts[-1], start):  # A list's number is no sentence.
            starts.append(start)
    return [line[start:end] for start, end in pairwise([*starts, len(line)])]


def _halves(text: str) -> list[str]:
    return [text[: len(text) // 2], text[len(text) // 2 :]]
