"""A book -> its sentences of speech, of narration, or both. What is not its story is left out."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from data_pipeline.readers.novel_speaker import read_speaker
from data_pipeline.readers.plain import is_long, paragraphs, without_italics
from data_pipeline.readers.speech import NARRATION, SPEECH, Paragraph, is_left_open, marks_of, split_paragraph
from data_pipeline.records import Corpus
from data_pipeline.text import CJK

ENOUGH_SPEECH = 200  # Sentences. A shorter text has enough if half of it is speech.
HEADING_WORDS = 14
_START = re.compile(r"\*{3} ?START OF TH(?:E|IS) PROJECT GUTENBERG|\*END\*THE SMALL PRINT", re.IGNORECASE)
_END = re.compile(r"(?:\*{3} ?)?END OF (?:THE |THIS )?PROJECT GUTENBERG", re.IGNORECASE)
_NUMBER_WORD = r"one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|last|first|\w+(?:teen|ty|th|ond|ird)"
_COUNT = rf"(?:\d+|[IVXLC]+|(?i:(?:the )?(?:{_NUMBER_WORD})(?:-\w+)?))"
_CHAPTER = re.compile(
    rf"(?:CHAPTER|Chapter|PART|Part|BOOK|Book|VOLUME|Volume|STAVE|Letter"
    rf"|(?i:Kapitel|Chapitre|Cap[ií]t[ou]lo|Глава)) {_COUNT}"
    r"(?:$|[.:—–-]| +[-—–A-Z])|第[\d〇一二三四五六七八九十百千]{1,6}[章回话話](?:$|\s)"
)
_ENTRY = re.compile(r"(?:\d+|[IVXLC]+)[.:]? +[“\"]?[A-Z]|.*(?:\. ?\. ?\. ?| {2})\d+$")
_CONTENTS = re.compile(r"(?:table of )?contents[.:]?", re.IGNORECASE)
_NOTE = re.compile(r"(?:Produced|E-?text prepared|Transcribed) (?:by|from) |\[?Transcriber['’]s [Nn]ote|\[[^\[\]]*\]$")
_OPENS_SPEECH = re.compile(
    r"\s*(?:[»„]|«.*[.!?,] ?»|[—–―] ?[^\W\d_].*[.!?…]\s*$|「.*(?:[。！？]」|」\s*$))"
    rf"|\s*“[{CJK}].*[，。！？]”|.*[{CJK}]：[“「]"
)
_TAGGED_SPEECH = re.compile(r"""[,?!]["”’'»] (?:[a-z]+ [A-Za-z]|[A-Z]\w+ (?:said|asked)\b)""")


def without_frame(lines: list[str], corpus: Corpus) -> list[str]:
    """Project Gutenberg's notice and licence become blank lines, so that the others keep their numbers."""
    start = next((number for number, line in enumerate(lines, 1) if _START.match(line)), 0)
    end = next((number for number in range(start, len(lines)) if _END.match(lines[number])), len(lines))
    if not start:
        return lines
    if not lines[start - 1].rstrip().endswith("*") and "".join(lines[start : start + 1]).rstrip().endswith("***"):
        start += 1  # A long title wraps.
    corpus.skip(
        "line of the Project Gutenberg frame", "line 1", sum(bool(s.strip()) for s in lines[:start] + lines[end:])
    )
    return [""] * start + lines[start:end]


def is_prose(lines: list[str]) -> bool:
    filled = [line for line in lines if line.strip()]
    return _is_wrapped(lines) or sum(map(is_long, filled)) >= len(filled) / 5 or is_story(lines)


def is_story(lines: list[str]) -> bool:
    """It has chapters, or says who spoke."""
    filled = [line for line in lines if line.strip()]
    tagged = sum(bool(_TAGGED_SPEECH.search(line)) for line in filled)
    opened = sum(bool(_OPENS_SPEECH.match(line)) for line in filled)
    if opened >= max(len(filled) / 10, 2):
        return True
    return tagged >= max(len(filled) / 10, 2) or sum(map(_is_chapter, filled)) >= max(len(filled) / 500, 2)


def read_book(lines: list[str], corpus: Corpus) -> None:
    blocks = list(_story(lines, corpus))
    marks = marks_of([text for _, text, _ in blocks])
    story = [
        Paragraph(where, list(split_paragraph(text, marks)), is_left_open(text, marks), is_first)
        for where, text, is_first in blocks
    ]
    if corpus.speaker:
        return read_speaker(story, corpus)
    kinds = Counter(kind for paragraph in story for kind, _ in paragraph.parts)
    speech, told = kinds[SPEECH], kinds[SPEECH] + kinds[NARRATION]
    wanted = corpus.reading.prose or (SPEECH if speech >= min(ENOUGH_SPEECH, max(told / 2, 1)) else "all")
    corpus.layout = f"prose, split into sentences; {'all of it' if wanted == 'all' else f'only its {wanted}'}"
    if not corpus.reading.prose:
        corpus.layout += f", since {speech:,} of its {told:,} sentences are speech (--prose chooses)"
    for paragraph in story:
        for kind, text in paragraph.parts:
            if kind in (SPEECH, NARRATION) and wanted in (kind, "all"):
                corpus.add([text], paragraph.where)
            else:
                corpus.skip(kind, paragraph.where)
    return None


def _story(lines: list[str], corpus: Corpus) -> Iterator[tuple[str, str, bool]]:
    """Its paragraphs, each with where it starts, and whether it follows a heading."""
    filled = [line.rstrip() for line in lines if line.strip()]
    cut = sum(line[-1].isalpha() and following[:1].islower() for line, following in pairwise(filled))
    wrapped = _is_wrapped(lines) or (cut >= len(filled) / 10 and max(map(len, filled), default=0) <= 100)
    after_chapter = after_heading = False
    for first, block in paragraphs(lines):
        block = [line.strip() for line in block]
        entries = sum(bool(_ENTRY.match(line) or _CHAPTER.match(line)) for line in block)
        if _CONTENTS.fullmatch(block[0]) or (
            entries > 1 and entries >= len(block) / 2 and not any(map(is_long, block))
        ):
            corpus.skip("line of the contents", f"line {first}", len(block))
            continue
        is_one_speech = block[0][0] in "—―" and any(line[0].islower() for line in block)
        parts = [(first, " ".join(block))] if wrapped or is_one_speech else list(enumerate(block, first))
        if wrapped and _is_chapter(block[0]) and block[1:]:
            parts = [(first, block[0]), (first + 1, " ".join(block[1:]))]
        for number, text in parts:
            if _NOTE.match(text):
                corpus.skip("editor's note", f"line {number}")
            elif _is_heading(text, after_chapter):
                corpus.skip("heading", f"line {number}")
                after_heading = True
            else:
                yield f"line {number}", without_italics(text), after_heading
                after_heading = False
            after_chapter = bool(_CHAPTER.fullmatch(text))


def _is_chapter(line: str) -> bool:
    return bool(_CHAPTER.match(line.strip())) and len(line.split()) <= HEADING_WORDS


def _is_heading(text: str, after_chapter: bool) -> bool:
    words = re.findall(r"[^\W\d_][\w'’]*", text)
    if not words or _is_chapter(text) or text.startswith("#"):
        return True
    if len(words) > HEADING_WORDS or text[0] in "\"“‘'«„»”「『—―":
        return False
    if text[-1] in ".!?,;:…—-\"”’'»«“。！？」』，：":
        return text.isupper() and text[-1] == "."
    titled = all(word[0].isupper() for word in words if len(word) > 4) and any(word[0].isupper() for word in words)
    return after_chapter or titled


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
    ended = sum(line.rstrip().rstrip("\"'”’)")[-1:] in ".!?" for _, block in paragraphs(lines) for line in block[-1:])
    is_written = ended > 0 or any(line[:1].isupper() for line in lines)  # Posts often have no capital and no last stop.
    wraps = 30 <= margin <= 200 and full >= 0.7 * len(breaks) and cut >= len(breaks) / 2
    return wraps and stops >= len(breaks) / 10 and is_written
