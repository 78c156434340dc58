"""What a printer adds to a text: the numbers of its pages, lines and verses, and the list of a play's persons."""

import re
from itertools import pairwise

from data_pipeline.records import Corpus

LEAST_VERSES = 4
LONGEST_CAST = 200  # Lines.
_PAGE = re.compile(r"[-–—\[(] ?(?:(?:Page|Pg\.?|p\.) ?)?\d{1,4} ?[-–—\])]|Page \d{1,4}(?: of \d+)?\.?|\d{1,4}[A-Z]?\.?")
_PAGE_INSIDE = re.compile(r" ?\[(?:Pg|Page|p)\.? ?[\divxl]{1,6}\]")
_LINE_NUMBER = re.compile(r"(?<=\S)(?:\s{2,}|\t)\d{0,3}[05]$")
_VERSE = re.compile(
    r"\s*(?:(?:\d ?)?[A-Z][a-z]+\.? (?=\d+:))?[\[(]?(?!0\d\D)(?:\d{1,3}[:.](?!0\d\D))?(\d{1,3})[\])]?[.:]?\s+(?=\S)"
)
_VERSE_INSIDE = re.compile(r"(?<=[.,;:?!)] )\d{1,3}:\d{1,3}(?: |$)|^\d{1,3}:\d{1,3}$")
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
    patterns = {"page number": _PAGE_INSIDE}
    if sum(bool(_LINE_NUMBER.search(line)) for line in lines[:2000]) >= max(len(lines[:2000]) / 50, 2):
        patterns["line number"] = _LINE_NUMBER
    for reason, pattern in patterns.items():
        lines = _without(pattern, reason, lines, corpus)
    return lines


def without_verse_numbers(lines: list[str], corpus: Corpus) -> list[str]:
    """They count upwards by one, and most lines or paragraphs begin with one."""
    found = {place: verse for place, line in enumerate(lines) if (verse := _VERSE.match(line))}
    numbers = [int(verse[1]) for verse in found.values()]
    starts = [place for place, (last, line) in enumerate(pairwise(["", *lines])) if line.strip() and not last.strip()]
    share = max(
        len(found) / max(sum(map(bool, map(str.strip, lines))), 1),
        sum(place in found for place in starts) / max(len(starts), LEAST_VERSES),
    )
    counted = sum(0 < second - first <= 3 for first, second in pairwise(numbers))
    if len(found) < LEAST_VERSES or share < 0.6 or counted < 0.7 * (len(found) - 1) or min(numbers) > 1:
        return lines
    corpus.skip("verse number", f"line {min(found) + 1}", len(found))
    lines = [line[found[place].end() :] if place in found else line for place, line in enumerate(lines)]
    has_chapters = sum(":" in verse[0].strip(": ") for verse in found.values()) > len(found) / 2
    return _without(_VERSE_INSIDE, "verse number", lines, corpus) if has_chapters else lines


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
