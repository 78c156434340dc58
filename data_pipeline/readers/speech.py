"""Telling speech from narration in a paragraph of prose, by its quotation marks."""

import re
from collections.abc import Iterator

from data_pipeline.readers.plain import sentences

SPEECH, NARRATION, TAG = "speech", "narration", "words such as “said he”"
_PAUSE = r"[,.!?;:…—–-]"
# Each kind's closing marks, and a quotation in it. A speech that goes on in the next paragraph is not closed.
_QUOTATIONS = {
    '”"': r"""(?:“|(?<![\w,.!?])"(?=\S))([^“”"]*)(?:[”"]|$|(?=“))""",
    "’": rf"(?<!\w)‘([^‘]*?)(?:(?<={_PAUSE})’(?!\w)|’(?=[,.;:])|$)",
    "'": rf"(?<![^\s—-])'(?=\w)(.*?)(?:(?<={_PAUSE})'(?!\w)|$)",
    "»": r"«([^«»]*)(?:»|$)",
    "“": r"„([^„“]*)(?:“|$)",
}
_VERBS = (
    "said|says|say|asked|asks|cried|cries|replied|replies|answered|returned|added|continued|shouted|whispered|called|"
    "exclaimed|muttered|murmured|remarked|observed|inquired|enquired|demanded|repeated|roared|growled|snapped|yelled"
)
_ATTRIBUTION = re.compile(rf"(?:[\w.'’-]+,? ){{1,4}}(?:{_VERBS})\b")
_ELISION = re.compile(r"['‘’](?:[a-z]|T(?:is|was|were|would|will|ain)\b|Em\b)")
_OPEN_ENDS = (",", ";", ":", "—", "–", "-")


def quotation_pattern(text: str) -> re.Pattern[str]:
    """That of the marks that most often close a speech in this text."""
    closing = max(_QUOTATIONS, key=lambda marks: len(re.findall(rf"[,.!?] ?[{marks}](?!\w)(?<! [\"'“])", text)))
    return re.compile(_QUOTATIONS[closing])


def split_paragraph(text: str, quotation: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    """(kind, sentence), in order. A sentence of speech that a tag interrupts is joined again."""
    speech: list[str] = []
    position = 0
    for quote in quotation.finditer(text):
        between, said = text[position : quote.start()].strip(), quote[1].strip()
        if not _is_speech(said, between, text[quote.end() : quote.end() + 1], bool(speech)):
            continue
        told = list(_narration(between, speech[-1] if speech else None, True))
        interrupts = all(kind == TAG for kind, _ in told) and len(told) < 2 and not between.endswith((".", "!", "?"))
        if not interrupts:
            yield from _speech(speech)
            speech = []
        yield from told
        speech.append(said)
        position = quote.end()
    yield from _speech(speech)
    yield from _narration(text[position:].strip(), speech[-1] if speech else None, False)


def _is_speech(said: str, before: str, after: str, resumes: bool) -> bool:
    """Otherwise it is a quoted phrase, such as the name of an inn."""
    if not re.search(r"\w", said):
        return False
    follows_a_pause = not before or bool(re.match(_PAUSE, before[-1]))
    starts_a_sentence = not said.lstrip("'‘’_.…—–- ")[:1].islower()
    ends = bool(re.match(_PAUSE, said.rstrip("'’\"” ")[-1:])) or not before or after in ("", "—", "-")
    return (follows_a_pause and resumes) or (starts_a_sentence and ends and (follows_a_pause or _says(before)))


def _says(before: str) -> bool:
    return bool(re.search(rf"\b(?:{_VERBS})$", before[-20:]))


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
    text = " ".join(parts)
    for sentence in sentences(text[:-1] + "." if text.endswith((",", ";", ":")) else text):
        bare = _without_stray_marks(sentence)
        yield SPEECH, bare[:1].upper() + bare[1:] + ("." if bare[-1:].isalnum() else "")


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
