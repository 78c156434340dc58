"""Telling speech from narration in a paragraph of prose, by its quotation marks."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from data_pipeline.readers.plain import sentences
from data_pipeline.text import CJK

SPEECH, NARRATION, TAG = "speech", "narration", "words such as “said he”"
INNER_TAG = "words such as “says he” inside a speech"
_PAUSE = r"[,.!?;:…—–，。！？；：、-]"
# Each kind's closing marks, and a quotation in it. A speech that goes on in the next paragraph is not closed.
_QUOTATIONS = {
    '”"': r"""(?:“|(?<![\w,.!?])"(?=\S))([^“”"]*)(?:[”"]|$|(?=“))""",
    "’": rf"(?<!\w)‘([^‘]*?)(?:(?:(?<={_PAUSE})|(?<=[”\"]))’(?!\w)|’(?=[,.;:])|$)",
    "'": rf"(?<![^\s—-])'(?=\w)(.*?)(?:(?:(?<={_PAUSE})|(?<=[”\"]))'(?!\w)|$)",
    "»": r"«([^«»]*)(?:»|$)",
    "“": r"„([^„“]*)(?:“|$)",
}
# These are counted by their pairs, since a comma may stand outside, and a sentence may have no stop.
_PAIRED = {
    "«»": _QUOTATIONS["»"],
    "»«": r"»([^«»]*)(?:«|$)",
    "„“": _QUOTATIONS["“"],
    "„”": r"„([^„”]*)(?:”|$)",
    "””": r"”([^”]*)(?:”|$)",
    "»»": r"»([^»]*)(?:»|$)",
    "「」": r"「([^「」]*)(?:」|$)",
    "『』": r"『([^『』]*)(?:』|$)",
}
_IN_CHINESE = rf"“(?=[^“”]*?[{CJK}])([^“”]*)(?:”|$)"
_OPENING_DASH = re.compile(r"(?:[—–―]|--?) ?(?=[^\s—–―-])")
_INNER_DASH = re.compile(rf"\s[—–―-]\s?(?=[^\W\d])|(?<=\S)[—–―](?={_PAUSE}|$)|(?<=[,!?.])[—–―]")
VERBS = (
    "said|says|say|asked|asks|cried|cries|replied|replies|answered|returned|added|continued|shouted|whispered|called|"
    "exclaimed|muttered|murmured|remarked|observed|inquired|enquired|demanded|repeated|roared|growled|snapped|yelled"
)
_ATTRIBUTION = re.compile(rf"(?:[\w.'’-]+,? ){{1,4}}(?:{VERBS})\b")
_TAG_WORDS = (
    rf"(?:(?:{VERBS}) (?:s?he|I|you|they|the \w+|(?:M\w+\.? )?[A-Z]\w+)|(?:s?he|I|(?:M\w+\.? )?[A-Z]\w+) (?:{VERBS}))\b"
)
_FRENCH_VERBS = "dit|fit|répondit|demanda|reprit|s['’]écria|cria|murmura|ajouta|répliqua|continua|soupira|lança"
_IN_FRENCH = rf"\w+(?:-t)?-(?:il|elle|je)\b(?! *\?)|(?:{_FRENCH_VERBS}) [A-ZÀ-Þl]"
_IN_OTHERS = r"(?:sa|sade|frågade|svarade|ropade|sagde|spurgte|spurte|svarte|sagte|fragte|sanoi|kysyi) \w+(?=[.,])"
# Where dashes open speech, nothing may set a tag apart.
_BARE_TAG = re.compile(rf"(?<=[,!?]) ((?:{_TAG_WORDS}|{_IN_FRENCH}|{_IN_OTHERS})[^.!?,]*(?:[.,]|$))")
# Inside a speech that quotes another.
_INNER_TAG = re.compile(rf"""([,!?])(['’"”]) {_TAG_WORDS}(?:[,;] ['‘"“]|([.;,])|$)""")
_ELISION = re.compile(r"['‘’](?:[a-z]|T(?:is|was|were|would|will|ain)\b|Em\b)")
_OPEN_ENDS = (*",;:—–-，：、",)


class Marks(NamedTuple):
    """How a text sets its speech apart."""

    quotation: re.Pattern[str]
    speeches: int  # That are marked so.
    is_english: bool = True  # Then a closing mark follows the comma.
    by_dashes: bool = False


class Paragraph(NamedTuple):
    where: str
    parts: list[tuple[str, str]]  # (kind, sentence)
    is_left_open: bool  # Its last speech goes on in the next paragraph.
    follows_a_heading: bool

    def of(self, kind: str) -> list[str]:
        return [text for own, text in self.parts if own == kind]

    @property
    def ends_open(self) -> bool:
        return bool(self.parts) and self.parts[-1][1].endswith(_OPEN_ENDS)


def marks_of(paragraphs: Sequence[str]) -> Marks:
    """Those that most often close a speech."""
    text = " ".join(paragraphs)
    counts = {marks: len(re.findall(rf"[,.!?] ?[{marks}](?!\w)(?<! [\"'“])", text)) for marks in _QUOTATIONS}
    closing = max(counts, key=counts.__getitem__)
    found = [Marks(re.compile(_QUOTATIONS[closing]), counts[closing], closing not in "»“")]
    for pair, pattern in (*_PAIRED.items(), ("“”", _IN_CHINESE)):
        first, last = pair[0], pair[1]
        opening = rf"{first}(?=[^{last}]{{0,20}}[{CJK}])" if first in "「『“" else rf"(?<!\S){first}(?=[\w¿¡])"
        found.append(
            Marks(re.compile(pattern), len(re.findall(rf"{opening}[^{first}{last}]{{0,2000}}{last}", text)), False)
        )
    dashes = sum(bool(_OPENING_DASH.match(one)) for one in paragraphs)
    found.sort(key=lambda marks: marks.quotation.pattern != _PAIRED["””"])  # Its closing marks are English too.
    best = max(*found, Marks(re.compile(_PAIRED["「」"]), dashes, False, True), key=lambda marks: marks.speeches)
    return best if best.speeches else Marks(re.compile(_QUOTATIONS[closing]), 0)


def is_left_open(text: str, marks: Marks) -> bool:
    """Whether its last speech goes on in the next paragraph."""
    return not marks.by_dashes and any(quote.end(1) == len(text) for quote in marks.quotation.finditer(text))


def split_paragraph(text: str, marks: Marks) -> Iterator[tuple[str, str]]:
    """(kind, sentence), in order. A sentence of speech that a tag interrupts is joined again."""
    speech: list[str] = []
    position, text = 0, _with_marks(text) if marks.by_dashes else text
    for quote in marks.quotation.finditer(text):
        between, said, after = text[position : quote.start()].strip(), quote[1].strip(), text[quote.end() :][:1]
        if not marks.is_english and after in (",", ".") and said[-1:].isalnum():
            said += after
        if quote[0].startswith("«"):
            said = re.sub(rf"([,!?]) (?:{_IN_FRENCH})[^.!?,]*([.,]|$)", lambda tag: tag[1].strip(",") or tag[2], said)
        if re.search(f"[{CJK}]$", said) and re.match(f"(?![とっ])[{CJK}]", after):  # A title, or a quoted word.
            continue
        if not _is_speech(said, between, after, bool(speech)):
            continue
        told = list(_narration(between, speech[-1] if speech else None, True))
        interrupts = all(kind == TAG for kind, _ in told) and len(told) < 2 and not between.endswith((*".!?。",))
        if not interrupts or (speech and re.search(f"[{CJK}]", said) and not speech[-1].endswith((*"，、",))):
            yield from _speech(speech)
            speech = []
        yield from told
        speech.append(said)
        position = quote.end()
    yield from _speech(speech)
    yield from _narration(text[position:].strip(), speech[-1] if speech else None, False)


def _with_marks(text: str) -> str:
    """A paragraph that opens with a dash, with marks around its speech. Further dashes set a tag apart."""
    text = f"—{text[1:].strip()}" if text.startswith("«") else text  # In French, that opens the first speech,
    text = text.rstrip("» ") if text.count("»") > text.count("«") else text  # and this closes the last.
    if not (opening := _OPENING_DASH.match(text)):
        return text.replace("「", "").replace("」", "")
    text, parts, start = text[opening.end() :], list[str](), 0
    for dash in _INNER_DASH.finditer(text):
        before, after = text[start : dash.start()].strip(), text[dash.end() :]
        is_spaced_on_both_sides = dash[0][0] == dash[0][-1] == " "
        opens_a_tag = re.match("[,.!?…]", before[-1:]) or (after[:1].islower() and not is_spaced_on_both_sides)
        if len(parts) % 2 or opens_a_tag:
            stop = re.match(f"{_PAUSE}*", after) if len(parts) % 2 else None
            parts.append(before + (stop[0] if stop else ""))
            start = dash.end() + (stop.end() if stop else 0)
    parts = [*parts, text[start:].strip()] if parts else _BARE_TAG.split(text)
    ended = (
        part + "," * (place % 2 == 0 and part[-1:].isalnum() and place + 1 < len(parts))
        for place, part in enumerate(parts)
    )
    return " ".join(part if place % 2 else f"「{part.strip()}」" for place, part in enumerate(ended) if part.strip())


def _is_speech(said: str, before: str, after: str, resumes: bool) -> bool:
    """Otherwise it is a quoted phrase, such as the name of an inn."""
    if not re.search(r"\w", said):
        return False
    follows_a_pause = not before or bool(re.match(_PAUSE, before[-1]))
    starts_a_sentence = not said.lstrip("'‘’_.…—–- ")[:1].islower()
    ends = bool(re.match(_PAUSE, said.rstrip("'’\"” ")[-1:])) or not before or after in ("", "—", "-")
    return (follows_a_pause and resumes) or (starts_a_sentence and ends and (follows_a_pause or _says(before)))


def _says(before: str) -> bool:
    return bool(re.search(rf"\b(?:{VERBS})$", before[-20:]))


def _narration(text: str, speech_before: str | None, speech_follows: bool) -> Iterator[tuple[str, str]]:
    if not re.search(r"\w", text):
        return
    found = sentences(text)
    for number, sentence in enumerate(found):
        closes = number == 0 and speech_before is not None and _is_tag(sentence, speech_before)
        opens = number == len(found) - 1 and speech_follows and (sentence.endswith(_OPEN_ENDS) or _says(sentence))
        yield (TAG, sentence) if closes or opens else (NARRATION, _without_stray_marks(sentence))


def _is_tag(sentence: str, speech: str) -> bool:
    if speech.endswith(",") or not sentence[0].isupper():
        return True
    return not speech.endswith(".") and bool(_ATTRIBUTION.match(sentence))


def _speech(parts: list[str]) -> Iterator[tuple[str, str]]:
    gap, stop = ("", "。") if re.search(f"[{CJK}]", "".join(parts)) else (" ", ".")
    text, tags = _INNER_TAG.subn(_without_inner_tag, gap.join(parts))
    yield from [(INNER_TAG, "")] * tags
    for sentence in sentences(text[:-1] + stop if text.endswith((*",;:，、",)) else text):
        bare = _without_stray_marks(sentence)
        yield SPEECH, bare[:1].upper() + bare[1:] + (stop if bare[-1:].isalnum() else "")


def _without_inner_tag(found: re.Match[str]) -> str:
    """`'Go,' says he, 'and look.'` becomes `'Go, and look.'`, and `'Go,' says he.` becomes `'Go.'`."""
    resumes = found[0][-1] in "'‘\"“"
    mark = found[1] if found[1] != "," else "." if found[3] in (".", None) and not resumes else found[3] or ","
    return f"{mark} " if resumes else mark + found[2]


def _without_stray_marks(sentence: str) -> str:
    """Those of a quotation that begins or ends in another sentence."""
    if sentence.count("“") != sentence.count("”") or sentence.count('"') % 2:
        sentence = re.sub('[“”"]', "", sentence)
    opened = [
        mark.start()
        for mark in re.finditer(r"(?<!\S)['‘](?=\w)", sentence)
        if not _ELISION.match(sentence, mark.start())
    ]
    closed = [mark.start() for mark in re.finditer(rf"(?<={_PAUSE})['’](?!\w)", sentence)]
    if opened and not re.search(r"\S['’](?!\w)", sentence[opened[0] :]):
        return sentence[: opened[0]] + sentence[opened[0] + 1 :]
    if closed and not re.search(r"(?<!\w)['‘]\w", sentence[: closed[-1]]):
        return sentence[: closed[-1]] + sentence[closed[-1] + 1 :]
    return sentence
