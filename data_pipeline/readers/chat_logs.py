"""Chat logs in plain text: WhatsApp's, any with a time before each message, and those of chat_logs.yaml."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import yaml
from pydantic import BaseModel

from data_pipeline.readers.exports import as_typed, known_exports
from data_pipeline.records import Corpus, Turn

NOTICE, ATTACHMENT = "system notice", "attachment"
_DATE = r"\d{1,4}\u200f?[./-] ?\d{1,2}\u200f?[./-] ?\d{1,4}\.?|\d{1,2}[ -][^\W\d]{3,9}\.?[ -]\d{2,4}"
_HALF = r"(?:[AaPp]\.?\s?[Mm]\.?|[上下中]午|[晚早]上|[凌清]晨|傍晚|午[前後]|오[전후]|[صم]|vorm\.|nachm\.)"
_TIME = rf"(?:{_HALF}\s?)?\d{{1,2}}[:.]\d\d(?:[:.]\d\d)?(?:\s?{_HALF})?"
_WHEN = rf"(?:{_DATE})[,،]?(?: à| um| at| klo)?(?:\s+|T){_TIME}|{_TIME},?\s(?:{_DATE})"
_STAMP = re.compile(
    rf"[\u200e\u200f]?(?:\[(?:{_WHEN}|{_TIME})\]:?(?:\s-)?|(?:{_WHEN})(?:\s[-–]|:)?|{_TIME}(?= <))\s(.*)"
)
_SAID = re.compile(r"<([^<>]{1,40})> (.*)|([^:]{1,60}):(?:\s(.*)|$)")
_EVENT = re.compile(r" (?:changed|created|added|removed|pinned) |Messages and calls are end-to-end")
_MEDIA = re.compile(
    r"<[^<>]*(?:[ :][^<>]*|省略)>|(?:image|video|audio|sticker|GIF|document|Contact card) omitted|null|"
    r"\S+\.\w{2,4} \([^()]+\)|[Ll]ocation: https?://\S+|\w+: https://maps\.google\S+",
)
_POLL = re.compile("(?:POLL|UMFRAGE|ENCUESTA|SONDAGE|ENQUETE|SONDAGGIO|PEILING|ОПРОС) ?:")
_INVISIBLE = re.compile("[\u200e\u200f\u202a-\u202e\u2066-\u2069]")


class Log(BaseModel):
    sign: re.Pattern[str]
    start: re.Pattern[str]
    other_lines: re.Pattern[str] | None = None
    extras: re.Pattern[str] | None = None
    next_chat: re.Pattern[str] | None = None
    quoted: bool = False  # A message of several lines stands in quotation marks.
    export: str | None = None  # The entry of exports.yaml whose rules apply.


class Known(NamedTuple):
    logs: dict[str, Log]
    notices: re.Pattern[str]
    edited: re.Pattern[str]


@cache
def _known() -> Known:
    described = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
    return Known(
        {name: Log(**fields) for name, fields in described["logs"].items()},
        re.compile(rf"(?:{'|'.join(described['notices'])})[.。]?"),
        re.compile(rf"\u200e<[^<>]*>$|(?<!\S)<[^<>]{{0,40}}(?:{described['edited']})[^<>]{{0,40}}>$"),
    )


def known_log(lines: list[str]) -> str | None:
    start = "\n".join(lines[:50]).strip()
    return next((name for name, log in _known().logs.items() if log.sign.search(start)), None)


def is_log(lines: list[str]) -> bool:
    start = [line for line in lines[:200] if line.strip()]
    stamped = [found[1] for line in start if (found := _STAMP.fullmatch(line))]
    said = sum(bool(_SAID.fullmatch(rest)) for rest in stamped)
    return said >= max(len(stamped) / 4, len(start) / 20, 1) and any(map(_STAMP.fullmatch, start[:3]))


def read_log(lines: list[str], corpus: Corpus) -> None:
    name = known_log(lines)
    corpus.layout, log = f"a chat log from {name}" if name else "a chat log", _known().logs.get(name or "")
    entries: list[tuple[str, re.Match[str], list[str]]] = []
    for number, line in enumerate(lines, 1):
        line = line.rstrip(" ") if log else line
        if start := (log.start if log else _STAMP).fullmatch(line):
            entries.append((f"line {number}", start, []))
        elif log and log.next_chat and log.next_chat.fullmatch(line):
            corpus.skip("title or header", f"line {number}")
            _add(entries, log, corpus)
            entries = []
        elif log and log.other_lines and log.other_lines.fullmatch(line):
            corpus.skip(NOTICE, f"line {number}")
        elif entries:  # A line without a time belongs to the message before it.
            entries[-1][2].append(line)
        elif line.strip():
            corpus.skip("title or header", f"line {number}")
    _add(entries, log, corpus)


def _add(entries: list[tuple[str, re.Match[str], list[str]]], log: Log | None, corpus: Corpus) -> None:
    turns = (
        _described(log, start, rest, where, corpus) if log else _message([start[1], *rest], where, corpus)
        for where, start, rest in entries
    )
    corpus.add_conversation(filter(None, turns))


def _described(log: Log, start: re.Match[str], rest: list[str], where: str, corpus: Corpus) -> Turn | None:
    found = start.groupdict()
    speaker, *rest = [found["speaker"], *rest] if "speaker" in found else rest or [""]
    end = next((place for place, line in enumerate(rest) if log.extras and log.extras.fullmatch(line)), len(rest))
    if extras := sum(bool(line.strip()) for line in rest[end + 1 :]):
        corpus.skip("line of an attachment or a reaction", where, extras)
    text = "\n".join([found.get("text", ""), *rest[:end]]).strip()
    if log.quoted and "\n" in text and text[0] == text[-1] == '"':
        text = text[1:-1].replace('""', '"')
    if not (speaker or "").strip() or _known().notices.fullmatch(text):
        return _left_out(NOTICE, where, corpus)
    if not text:
        return _left_out(ATTACHMENT, where, corpus)
    exports = [export for export in known_exports() if export.name == log.export or not export.has]
    return as_typed(Turn(text, where, speaker.strip()), {}, exports, corpus)


def _message(entry: list[str], where: str, corpus: Corpus) -> Turn | None:
    said, (_, notices, edited) = _SAID.fullmatch(entry[0]), _known()
    if not said or _EVENT.search(speaker := said[1] or said[3]):
        return _left_out(NOTICE, where, corpus)
    first = edited.sub("", said[2] or said[4] or "")
    bare = _INVISIBLE.sub("", first).strip()
    if _MEDIA.fullmatch(bare) or _POLL.fullmatch(bare) or ("\u200e" in first and bare.endswith(("omitted", ">"))):
        corpus.skip(ATTACHMENT, where)
        if _POLL.fullmatch(bare) or not "".join(entry[1:]).strip():
            return None
        first = ""  # The other lines are its caption.
    elif first.startswith("\u200e") or notices.fullmatch(bare):  # An iPhone marks so what nobody typed.
        return _left_out(NOTICE, where, corpus)
    text = _INVISIBLE.sub("", edited.sub("", "\n".join([first, *entry[1:]]).rstrip()))
    if not text.strip():
        return _left_out(ATTACHMENT, where, corpus)
    return Turn(text, where, _INVISIBLE.sub("", speaker).strip().removeprefix("~").strip())


def _left_out(reason: str, where: str, corpus: Corpus) -> Turn | None:
    corpus.skip(reason, where)
    return None
