"""Scripts, plays and transcripts: text with speaker labels and stage directions."""

import re
from collections import Counter
from typing import NamedTuple

from data_pipeline.readers.plain import paragraphs, without_italics
from data_pipeline.readers.printed import cast_list, is_page_number
from data_pipeline.records import Corpus, Turn
from data_pipeline.text import CJK

SURE_SHARE, DOUBTFUL_SHARE = 0.6, 0.25  # Of the lines, or the paragraphs, that have a label.
_ASIDES = r"(?: ?(?:\([^()]{0,80}\)|（[^（）]{0,80}）|\[[^\[\]]{0,80}\])){0,3}"
_CAPITAL_WORD = r"(?:Ma?c|D[ei]|L[ae])?[A-ZÀ-Þ][A-ZÀ-Þ0-9'’#-]{0,30}"
_CAPITALS = rf"{_CAPITAL_WORD}(?:(?:\.|,| and| &)? (?:{_CAPITAL_WORD}|#?\d{{1,3}})){{0,3}}"
_NAME = r"#?[^\W\d_][\w.'’#&-]{0,30}(?: [\w.'’#&-]{1,30}){0,3}"
_COLON = re.compile(
    rf"(?:\*\*|### ?)?({_NAME}){_ASIDES}(?:\*\*)? ?(?::(?:\*\*)?(?:\s+|$|(?<=[{CJK}]:))|：(?:\*\*)?\s*)(.*)"
)
_CORNERS = re.compile(rf"([{CJK}A-Za-z]{{1,10}}){_ASIDES}「([^「」]*)」")  # As Japanese scripts have it.
_STOP = re.compile(rf"({_CAPITALS}){_ASIDES}(?:\.|(?<=\]))(?:\s+|$)(.*)")
_MIXED_NAME = rf"_?((?:Mrs?\.? |Dr\.? )?[A-ZÀ-Þ][a-zß-ÿ]{{1,20}}(?: [A-Z][a-z]{{1,20}})?)_?{_ASIDES}"
_MIXED = re.compile(rf"{_MIXED_NAME}\._?\s+(.+)")
_MIXED_CUE = re.compile(rf"{_MIXED_NAME}\.?_?()")
_CUE = re.compile(rf"({_CAPITALS}){_ASIDES}\.?()")  # A screenplay's, on a line of its own.
_SCENE = re.compile(
    r"(?:\d+\w?\.? +)?(?:INT|EXT|I/E)[./ ]|[\[(]Scene\b|[-=*_ ]{3,}$|(?:ACT|SCENE|CHAPTER|EPISODE|PROLOGUE|EPILOGUE)\b|"
    r"# |(?:FIRST|SECOND|THIRD|FOURTH|FIFTH) ACT\b|第.{1,4}[幕场場]|"
    r"(?:Act|Scene|Episode)(?::| (?:\d+|[IVXL]+|One|Two|Three|Four|Five)\b)"
)
_DIRECTION = re.compile(
    r"(?:Enter|Re-enter|Exit) [A-Z]{2}|Exeunt\b|Exit\.?$|(?:FADE (?:IN|OUT)|[A-Z ]{0,20}(?:CUT|DISSOLVE|FADE) TO)\b|"
    r"(?:SETTING|TIME|PLACE|AT RISE):|"
    r"THE END\.?$|CONTINUED:?$|(?:\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）|【[^【】]*】)\.?$"
)
_BRACKETS = r"(?:\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）)"
_BRACKETED = re.compile(rf"(?:(?<=[.!?…])|^) *{_BRACKETS}[.,](?!\.)|{_BRACKETS}")  # A direction may have its own stop.
_ROLES = {"user", "human", "assistant", "gpt", "bot", "system", "q", "a"}  # Their brackets are their own words.
# Posts and replies begin with these, and nobody is called so.
_NO_NAMES = re.compile(
    r"note|update|reminder|tip|pro tip|edit|ps|psa|fyi|fact|fun fact|warning|breaking|pov|nobody|no one|confession|"
    r"hot take|mood|yes|no|yeah|ok|okay|oh|well|sure|thanks|sorry|right|good|hi|hello|mr|mrs|dr",
    re.IGNORECASE,
)


class Labels(NamedTuple):
    by_line: dict[int, tuple[str, str]]  # A speaker, and the rest of the line.
    share: float

    @property
    def names(self) -> Counter[str]:
        return Counter(name.casefold() for name, _ in self.by_line.values())


def is_script(lines: list[str], corpus: Corpus) -> bool:
    labels = _labels(lines)
    names, total = labels.names, len(labels.by_line)
    recurring = [count for count in names.values() if count > 1]
    if labels.share >= SURE_SHARE and (corpus.speaker or (len(names) > 1 and sum(recurring) >= total / 2)):
        return True
    if labels.share == 1 and len(names) > 1 and (corpus.kind == "dialogue" or total < 10):
        return True
    if labels.share >= DOUBTFUL_SHARE and len(recurring) > 1:
        number = min(labels.by_line)
        raise corpus.error(
            f"line {number}",
            f"{lines[number - 1].strip()[:80]!r} looks like a speaker's line, but many lines have no speaker. "
            "Give --layout script if this is a script, and else --layout lines or --layout prose.",
        )
    return False


def read_script(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "a script with speaker labels"
    labels, blocks, cast = _labels(lines), list(paragraphs(lines)), cast_list(lines)
    counts = [sum(number in labels.by_line for number in range(first, first + len(block))) for first, block in blocks]
    # Where a blank line follows each speech, it does not end the conversation.
    blank_line_ends = sum(count > 1 for count in counts) > sum(count == 1 for count in counts)
    scenes: list[list[tuple[int, str, list[str]]]] = [[]]
    for first, block in blocks:
        if blank_line_ends:
            scenes.append([])
        speech: list[str] | None = None
        indent = 0
        for number, line in enumerate(block, first):
            text, own_indent = line.strip(), len(line) - len(line.lstrip())
            if number in labels.by_line:
                name, words = labels.by_line[number]
                speech, indent = [words], 0
                scenes[-1].append((number, name, speech))
            elif number - 1 in cast:
                corpus.skip("line of the cast list", f"line {number}")
            elif is_page_number(text) and speech != [""]:
                corpus.skip("page number", f"line {number}")
            elif _SCENE.match(text):
                corpus.skip("scene heading", f"line {number}")
                speech = None
                scenes.append([])
            elif speech is None or _DIRECTION.match(text) or (indent and not own_indent):
                corpus.skip("stage direction", f"line {number}")
            else:
                indent = own_indent if speech == [""] else indent  # Under a cue, action stands at the margin.
                speech.append(text)
    is_chat = labels.names.keys() <= _ROLES
    in_capitals = all(name.isupper() and len(name) > 2 for name, _ in labels.by_line.values())
    if not (in_capitals or any(_SCENE.match(line.strip()) and line.strip(" -=*_") for line in lines)):
        corpus.chats.add(corpus.source)  # Without a sign of a play, these may be real people.
    for scene in scenes:
        turns = [Turn(without_italics(" ".join(speech)), f"line {number}", name) for number, name, speech in scene]
        said = turns if is_chat else filter(None, (spoken(turn, corpus) for turn in turns))
        corpus.add_conversation(said, scripted=not is_chat)


def starts_a_scene(text: str) -> bool:
    return bool(_SCENE.match(text))


def labelled_turns(text: str, where: str) -> list[Turn]:
    """Those of a field whose lines are `Name: text`. It is empty for any other text."""
    turns: list[tuple[str, list[str]]] = []
    for line in filter(None, map(str.strip, text.split("\n"))):
        if found := _COLON.fullmatch(line):
            turns.append((found[1], [found[2]]))
        elif not turns:
            return []
        elif not _DIRECTION.match(line):
            turns[-1][1].append(line)
    return [Turn(" ".join(said), where, name) for name, said in turns] if len(dict(turns)) > 1 else []


def spoken(turn: Turn, corpus: Corpus) -> Turn | None:
    """Without its stage directions, and None if that is all that it had."""
    text, count = _BRACKETED.subn(" ", turn.text)
    if count:
        corpus.skip("stage direction", turn.where, count)
    elif not text.strip():
        corpus.skip("label without a speech", turn.where)
    if not (re.search(r"\w", text) if count else text.strip()):
        return None
    return turn._replace(text=text, speaker=turn.speaker and (_BRACKETED.sub("", turn.speaker).strip() or turn.speaker))


def _labels(lines: list[str]) -> Labels:
    """Those of the kind that labels the most."""
    cast = cast_list(lines)
    texts = ["" if place in cast else line.strip() for place, line in enumerate(lines)]
    said = [
        (n, text)
        for n, text in enumerate(texts, 1)
        if text and not (_SCENE.match(text) or _DIRECTION.match(text) or is_page_number(text))
    ]
    starts = [number for number, _ in said if number == 1 or not texts[number - 2]]
    texts.append("")

    def of(pattern: re.Pattern[str]) -> Labels:
        matches = ((number, pattern.fullmatch(text)) for number, text in said)
        found = {number: (m[1], m[2]) for number, m in matches if m and (m[2] or texts[number])}
        found = _without_strays({number: one for number, one in found.items() if not _NO_NAMES.fullmatch(one[0])})
        opening = {number: one for number, one in found.items() if number == 1 or not texts[number - 2]}
        if pattern is _MIXED_CUE or (pattern is _MIXED and len(opening) > 0.95 * len(found)):
            found = opening  # A name may end a sentence at the start of a wrapped line.
        if pattern in (_MIXED, _MIXED_CUE, _CORNERS):  # Any sentence of one word looks like such a label.
            counts = Counter(name for name, _ in found.values())
            found = {number: one for number, one in found.items() if counts[one[0]] > 1}
        share = len(found) / max(len(said), 1)
        if len(starts) > 2:
            share = max(share, sum(number in found for number in starts) / len(starts))
        if pattern in (_MIXED, _MIXED_CUE, _CORNERS) and share < SURE_SHARE:
            return Labels({}, 0)
        # A cue takes a line of its own, and a screenplay has as many paragraphs of action.
        cues = sum(not text for _, text in found.values()) > len(found) / 2
        return Labels(found, min(share * 2, 1) if cues else share)

    return max(map(of, (_COLON, _CUE, _STOP, _MIXED, _MIXED_CUE, _CORNERS)), key=lambda labels: len(labels.by_line))


def _without_strays(found: dict[int, tuple[str, str]]) -> dict[int, tuple[str, str]]:
    """`Hear me: go` is no label, if it comes once and is not written as the names are."""
    counts = Counter(name for name, _ in found.values())

    def is_in_capitals(name: str) -> bool:
        return bool(re.fullmatch(_CAPITALS, name))

    def is_capitalised(name: str) -> bool:
        return not any(word[0].islower() for word in name.split())

    for written in (is_in_capitals, is_capitalised):
        if sum(count for name, count in counts.items() if written(name)) > len(found) / 2:
            return {number: one for number, one in found.items() if written(one[0]) or counts[one[0]] > 1}
    return {number: one for number, one in found.items() if " " not in one[0] or counts[one[0]] > 1}
