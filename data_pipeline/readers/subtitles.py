"""SubRip, WebVTT and SubStation subtitles -> conversations. A cue is a turn, unless it goes on with a sentence."""

import re
from collections.abc import Iterator
from itertools import pairwise

from data_pipeline.readers.plain import paragraphs
from data_pipeline.readers.scripts import spoken
from data_pipeline.records import Corpus, Turn

PAUSE_SECONDS = 30  # A longer silence ends a conversation.
_TIME = r"((?:\d{1,4}:)?\d\d?:\d\d)[,.]\d{1,3}"
_TIMING = re.compile(rf"\s*{_TIME} *--> *{_TIME}")
_EVENT = re.compile(rf"Dialogue: [^,]*,{_TIME},{_TIME},[^,]*,([^,]*),(?:[^,]*,){{4}}(.*)")
_TAG = re.compile(r"<[/\w][^<>]*>|\{[^{}]*\}")
_VOICE = re.compile(r"<v[\w.]* ([^<>]+)>")
_LABEL = re.compile(r"([A-Z][A-Z0-9 .'-]{1,30}): +")
_DASH = re.compile(r"[-–—](?![-–—]) ?|>> ?")
_ANY_LABEL = re.compile(r"([^\W\d_a-z][\w .'-]{1,30}): +")  # As a meeting's transcript has in every cue.
_CREDITS = re.compile(
    r"opensubtitles|^(?:sub(?:title)?s|synced|sync(?:ed)? (?:and|&) correct\w+|captions) by", re.IGNORECASE
)
Cue = tuple[int, str, str, list[str]]  # Its line, its start and end, and its text.


def is_subtitles(lines: list[str]) -> bool:
    start = [line for line in lines[:200] if line.strip()]
    declared = bool(start) and start[0].startswith(("WEBVTT", "[Script Info]"))
    return declared or any(map(_TIMING.match, start[:3]))


def read_subtitles(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "subtitles"
    conversations: list[list[list[Turn]]] = [[]]  # Each turn is a list of its parts.
    cues, last_end, last_line = list(_cues(lines, corpus)), 0, None
    labelled = sum(bool(_ANY_LABEL.match("".join(texts))) for *_, texts in cues) > 0.8 * len(cues)
    rolling = any("<c>" in line for line in lines[:200])  # YouTube's captions show each line again above the next.
    for number, start, end, texts in cues:
        if rolling:
            bare = [text for line in texts if (text := _TAG.sub("", line).strip())]
            texts, last_line = [text for text in bare if text != last_line], bare[-1] if bare else last_line
        if _seconds(start) - last_end > PAUSE_SECONDS:
            conversations.append([])
        last_end, turns = _seconds(end), conversations[-1]
        for part, is_new in _parts(texts, _ANY_LABEL if labelled else _LABEL, f"line {number}", corpus):
            if turns and not is_new and _goes_on(turns[-1][-1].text, part.text):
                turns[-1].append(part)
            else:
                turns.append([part])
    for turns in conversations:
        said = (parts[0]._replace(text=" ".join(part.text for part in parts)) for parts in turns)
        corpus.add_conversation(said, scripted=True)


def _cues(lines: list[str], corpus: Corpus) -> Iterator[Cue]:
    # YouTube writes a lone space inside a cue, which must not end it.
    for first, block in paragraphs(
        ["<c>" if line == " " and "-->" in last else line for last, line in pairwise(["", *lines])]
    ):
        timings = [(place, found) for place, line in enumerate(block) if (found := _TIMING.match(line))]
        events = [(place, found) for place, line in enumerate(block) if (found := _EVENT.fullmatch(line))]
        for place, event in events:
            voice = f"<v {event[3]}>" if event[3].strip() else ""
            yield first + place, event[1], event[2], re.split(r"\\[Nn]", voice + event[4].replace("\\h", " "))
        for number, (place, timing) in enumerate(timings):
            last = timings[number + 1][0] if number + 1 < len(timings) else None
            texts = block[place + 1 : last]
            numbered = last is not None and texts and texts[-1].strip().isdecimal()  # The next cue's number.
            yield first + place, timing[1], timing[2], texts[:-1] if numbered else texts
        unread = block[: timings[0][0]] if timings else [line for line in block if not _EVENT.fullmatch(line)]
        if count := sum(not line.strip().isdecimal() for line in unread):
            corpus.skip("line of a header or a note", f"line {first}", count)


def _parts(texts: list[str], labels: re.Pattern[str], where: str, corpus: Corpus) -> Iterator[tuple[Turn, bool]]:
    """What each speaker says in one cue, and whether the cue marks that a new speaker begins."""
    parts: list[tuple[str | None, bool, list[str]]] = []
    for line in texts:
        voice, text = _VOICE.search(line), _TAG.sub("", line).strip()
        text = text[dash.end() :] if (dash := _DASH.match(text)) else text
        text = text[label.end() :] if (label := labels.match(text)) else text
        named = voice or label
        if dash or named or not parts:
            parts.append((named[1].strip() if named else None, bool(dash or named), []))
        parts[-1][2].append(text)
    for speaker, is_new, said in parts:
        if re.search("[♪♫]", text := " ".join(said)):
            corpus.skip("song", where)
        elif _CREDITS.search(text):
            corpus.skip("credit", where)
        elif turn := spoken(Turn(text, where, speaker), corpus):
            yield turn._replace(text=turn.text.strip()), is_new


def _goes_on(before: str, text: str) -> bool:
    unended = before.endswith(("...", "…")) or before.rstrip("\"'”’")[-1:] not in ".!?"
    return before.endswith(",") or (unended and text.lstrip(".… ")[:1].islower())


def _seconds(time: str) -> int:
    return sum(int(part) * 60**place for place, part in enumerate(reversed(time.split(":"))))
