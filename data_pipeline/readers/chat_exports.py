"""What chat programs export: WhatsApp, Telegram, Discord, Messenger, and logs with a time before each message."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from data_pipeline.records import Corpus, Turn

NOTICE, ATTACHMENT = "system notice", "attachment"
_DATE = r"\d{1,4}\u200f?[./-] ?\d{1,2}\u200f?[./-] ?\d{1,4}\.?|\d{1,2}[ -][^\W\d]{3,9}\.?[ -]\d{2,4}"
_HALF = r"(?:[AaPp]\.?\s?[Mm]\.?|[上下]午|午[前後]|오[전후]|[صم]|vorm\.|nachm\.)"
_TIME = rf"(?:{_HALF}\s?)?\d{{1,2}}[:.]\d\d(?:[:.]\d\d)?(?:\s?{_HALF})?"
_WHEN = rf"(?:{_DATE})[,،]?(?: à| um| at| klo)?(?:\s+|T){_TIME}|{_TIME},?\s(?:{_DATE})"
_STAMP = re.compile(
    rf"[\u200e\u200f]?(?:\[(?:{_WHEN}|{_TIME})\]:?(?:\s-)?|(?:{_WHEN})(?:\s[-–]|:)?|{_TIME}(?= <))\s(.*)"
)
_SAID = re.compile(r"<([^<>]{1,40})> (.*)|([^:]{1,60}):(?:\s(.*)|$)")
_EVENT = re.compile(r" (?:changed|created|added|removed|pinned) |Messages and calls are end-to-end")
_MEDIA = re.compile(
    r"<[^<>]*(?:[ :][^<>]*|省略)>|(?:image|video|audio|sticker|GIF|document|Contact card) omitted|null|"
    r"\S+\.\w{2,4} \([^()]+\)|[Ll]ocation: https?://\S+|POLL:",
)
_GONE = re.compile(r"(?:This message was deleted|You deleted this message|Missed (?:voice|video) call)\.?")
_EDITED = re.compile(r"\u200e<[^<>]*>$|<This message was edited>$")
_INVISIBLE = re.compile("[\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_DISCORD_MARKUP = re.compile(r"<(?:@[!&]?|#|a?:\w+:)\d+>")
_DISCORD_EVENT = re.compile(
    r"(?:Pinned a message|Joined the server|Added a recipient|Removed a recipient)\.|Started a call "
)
_DISCORD_EXTRA = re.compile(r"\{(?:Attachments|Embed|Reactions|Stickers)\}")
_RULE = "=" * 20


def is_log(lines: list[str]) -> bool:
    start = [line for line in lines[:200] if line.strip()]
    stamped = [found[1] for line in start if (found := _STAMP.fullmatch(line))]
    if _is_discord(start):
        return bool(stamped)
    said = sum(bool(_SAID.fullmatch(rest)) for rest in stamped)
    return said >= max(len(stamped) / 4, len(start) / 20, 1) and any(map(_STAMP.fullmatch, start[:3]))


def read_log(lines: list[str], corpus: Corpus) -> None:
    """A line without a time belongs to the message before it."""
    discord = _is_discord([line for line in lines[:200] if line.strip()])
    corpus.layout = "a Discord export" if discord else "a chat log"
    entries: list[tuple[str, list[str]]] = []
    for number, line in enumerate(lines, 1):
        if stamped := _STAMP.fullmatch(line):
            entries.append((f"line {number}", [stamped[1]]))
        elif entries:
            entries[-1][1].append(line)
        elif line.strip():
            corpus.skip("title or header", f"line {number}")
    read = _discord_message if discord else _message
    corpus.add_conversation(filter(None, (read(entry, where, corpus) for where, entry in entries)))


def from_row(turn: Turn, row: Mapping[str, Any], corpus: Corpus) -> Turn | None:
    """For a message of a JSON or CSV export. Any other row is returned as it is."""
    kind, text = row.get("type"), turn.text
    is_discord = isinstance(row.get("author"), dict) or "authorid" in row
    if (
        kind == "service"
        or str(row.get("subtype")).startswith("channel_")
        or (is_discord and (kind not in (None, "Default", "Reply", 0, 19) or _DISCORD_EVENT.match(text)))
    ):
        return _left_out(NOTICE, turn.where, corpus)
    if row.get("forwarded_from"):
        return _left_out("forwarded message", turn.where, corpus)
    if "timestamp_ms" in row:  # Messenger writes each byte of UTF-8 as a character.
        with suppress(UnicodeError):
            text, speaker = (part.encode("latin-1").decode() for part in (text, turn.speaker or ""))
            turn = turn._replace(speaker=speaker)
    if is_discord:
        text = _without_mentions(text, turn.where, corpus)
    if not text.strip() and (is_discord or kind == "message" or "timestamp_ms" in row):
        return _left_out(ATTACHMENT, turn.where, corpus)
    return turn._replace(text=text)


def _is_discord(start: list[str]) -> bool:
    return len(start) > 1 and start[0].startswith(_RULE) and start[1].startswith("Guild:")


def _message(entry: list[str], where: str, corpus: Corpus) -> Turn | None:
    said = _SAID.fullmatch(entry[0])
    if not said or _EVENT.search(speaker := said[1] or said[3]):
        return _left_out(NOTICE, where, corpus)
    first = _EDITED.sub("", said[2] or said[4] or "")
    bare = _INVISIBLE.sub("", first).strip()
    if _MEDIA.fullmatch(bare) or ("\u200e" in first and bare.endswith(("omitted", ">"))):
        corpus.skip(ATTACHMENT, where)
        if bare == "POLL:" or not "".join(entry[1:]).strip():
            return None
        first = ""  # The other lines are its caption.
    elif first.startswith("\u200e") or _GONE.fullmatch(bare):  # An iPhone marks so what nobody typed.
        return _left_out(NOTICE, where, corpus)
    text = _INVISIBLE.sub("", _EDITED.sub("", "\n".join([first, *entry[1:]]).rstrip()))
    if not text.strip():
        return _left_out(ATTACHMENT, where, corpus)
    return Turn(text, where, _INVISIBLE.sub("", speaker).strip().removeprefix("~").strip())


def _discord_message(entry: list[str], where: str, corpus: Corpus) -> Turn | None:
    ends = (number for number, line in enumerate(entry) if _DISCORD_EXTRA.fullmatch(line) or line.startswith(_RULE))
    text = _without_mentions("\n".join(entry[1 : next(ends, None)]), where, corpus)
    if _DISCORD_EVENT.match(text):
        return _left_out(NOTICE, where, corpus)
    if not text.strip():
        return _left_out(ATTACHMENT, where, corpus)
    return Turn(text, where, entry[0].strip().removesuffix(" (pinned)"))


def _without_mentions(text: str, where: str, corpus: Corpus) -> str:
    text, count = _DISCORD_MARKUP.subn("", text)
    if count:
        corpus.skip("mention or custom emoji", where, count)
    return text


def _left_out(reason: str, where: str, corpus: Corpus) -> Turn | None:
    corpus.skip(reason, where)
    return None
