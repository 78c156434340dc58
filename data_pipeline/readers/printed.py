"""What a printer adds to a text: the numbers of its pages, lines and verses, and the list of a play's persons."""

import re
from itertools import pairwise

from data_pipeline.records import Corpus

LEAST_VERSES = 4
LONGEST_CAST = 200  # Lines.
_PAGE = re.compile(r"[-–—\[(] ?(?:(?:Page|Pg\.?|p\.) ?)?\d{1,4} ?[-–—\])]|Page \d{1,4}(?: of \d+)?\.?|\d{1,4}[A-Z]?\.?")
_PAGE_INSIDE = re.compile(r" ?\[(?:Pg|Page|p)\.? ?[\divxl]{1,6}\]")
_AOZORA = re.compile(r"《[ぁ-ヿ]{1,20}》|［＃[^］]{1,80}］|｜(?=[^《]{1,20}《)")
_LINE_NUMBER = re.compile(r"(?<=\S)(?:\s{2,}|\t)\d{0,3}[05]$")
# No verse is written with two digits of which the first is 0, and a time of day often is.
_VERSE = re.compile(
    r"(?:^\s*(?:(?:\d ?)?[A-Z][a-z]+\.? (?=\d+:))?|(?<=[.,;:?!)”’] ))"
    r"[\[(]?(?!0\d\D)(?:(\d{1,3})[:.](?!0\d\D))?(\d{1,3})[\])]?[.:]?(?:\s+(?=\S)|(?(1)$|(?!)))"
)
_CAST = re.compile(
    r"(?:the )?(?:persons|characters|cast|dramatis person(?:ae|æ))"
    r"(?: (?:of|in) (?:the play|characters|order of appearance)| represented| list)?[.:]?",
    re.IGNORECASE,
)
_FIRST_SCENE = re.compile(
    r"(?:(?:the )?first act|act (?:i|1|one)\b|scene (?:i|1|one)\b|prologue|induction)", re.IGNORECASE
)


def is_page_number(line: str) -> bool:
    return bool(_PAGE.fullmatch(line.strip()))


def without_margins(lines: list[str], corpus: Corpus) -> list[str]:
    """Without the numbers that stand inside or beside a line."""
    patterns = {"page number": _PAGE_INSIDE, "reading aid or editor's note": _AOZORA}
    if sum(bool(_LINE_NUMBER.search(line)) for line in lines[:2000]) >= max(len(lines[:2000]) / 50, 2):
        patterns["line number"] = _LINE_NUMBER
    for reason, pattern in patterns.items():
        lines = _without(pattern, reason, lines, corpus)
    return _across_pages(lines, corpus)


def _across_pages(lines: list[str], corpus: Corpus) -> list[str]:
    """A sentence that a page's number interrupts is moved together again."""
    lines, filled = list(lines), [place for place, line in enumerate(lines) if line.strip()]
    for before, place, after in zip(filled, filled[1:], filled[2:], strict=False):
        is_broken = re.search(r"[\w,;]$", lines[before].rstrip()) and lines[after].lstrip()[:1].islower()
        if is_broken and is_page_number(lines[place]):
            corpus.skip("page number", f"line {place + 1}")
            end = next((end for end in range(after, len(lines)) if not lines[end].strip()), len(lines))
            rest = [f"{lines[before].rstrip()} {lines[after].strip()}", *lines[after + 1 : end]]
            lines[before:end] = rest + [""] * (end - before - len(rest))
    return lines


def without_verse_numbers(lines: list[str], corpus: Corpus) -> list[str]:
    """They count upwards by one, and most lines or paragraphs begin with one."""
    verses, last = list[tuple[int, re.Match[str]]](), 0
    for place, line in enumerate(lines):
        for found in _VERSE.finditer(line):
            if not found.start() or int(found[2]) == last + 1 or (found[1] and int(found[2]) == 1):
                verses.append((place, found))
                last = int(found[2])
    numbers, begun = [int(found[2]) for _, found in verses], {place for place, found in verses if not found.start()}
    starts = {
        place for place, (before, line) in enumerate(pairwise(["", *lines])) if line.strip() and not before.strip()
    }
    filled = sum(map(bool, map(str.strip, lines)))
    if (
        len(verses) < LEAST_VERSES
        or max(len(begun) / filled, len(begun & starts) / max(len(starts), 2)) < 0.6
        or sum(second - first == 1 for first, second in pairwise(numbers)) < 0.7 * (len(verses) - 1)
        or sum(lines[place][found.end() :][:1].islower() for place, found in verses) > 0.6 * len(verses)
    ):
        return lines
    corpus.skip("verse number", f"line {verses[0][0] + 1}", len(verses))
    lines = list(lines)
    for place, found in reversed(verses):
        lines[place] = lines[place][: found.start()] + lines[place][found.end() :]
    return lines


def cast_list(lines: list[str]) -> range:
    """The places of its lines, from its heading to the first scene. A second list, such as of scenes, belongs to it."""
    texts = [line.strip(" #_*") for line in lines[:1000]]
    start = next((place for place, text in enumerate(texts) if _CAST.fullmatch(text)), None)
    if start is None:
        return range(0)
    following = range(start + 1, min(start + LONGEST_CAST, len(texts)))
    is_alone = (not "".join(texts[place + 1 : place + 2]) or len(texts[place].split()) < 4 for place in following)
    scenes = (
        place for place, alone in zip(following, is_alone, strict=True) if alone and _FIRST_SCENE.match(texts[place])
    )
    ends = (place for place in following[1:] if not texts[place])
    return range(start, next(scenes, None) or next(ends, start + 1))


def _without(pattern: re.Pattern[str], reason: str, lines: list[str], corpus: Corpus) -> list[str]:
    changed = [pattern.subn("", line) for line in lines]
    for number, (_, count) in enumerate(changed, 1):
        if count:
            corpus.skip(reason, f"line {number}", count)
    return [line for line, _ in changed]
