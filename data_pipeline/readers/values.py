"""The value of a named field -> text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from data_pipeline import limits
from data_pipeline.readers.unread import leave_out
from data_pipeline.records import Corpus

_TEXT_KEYS = ("content", "value", "text", "utterance")
_NAME_KEYS = ("nickname", "global_name", "name", "username", "role", "id")
_NO_TEXT = ("image", "input_", "file", "tool_", "thinking", "audio", "real_time")
_SURROGATE = re.compile("[\ud800-\udfff]")


def text_of(value: Any, where: str, corpus: Corpus) -> str:
    if isinstance(value, dict) and (key := next((key for key in _TEXT_KEYS if key in value), None)):
        return text_of(value[key], where, corpus)
    if isinstance(value, dict) and str(value.get("type") or value.get("content_type")).startswith(_NO_TEXT):
        leave_out(value, "attachment", where, corpus)
        return ""
    if isinstance(value, list) and (not value or any(isinstance(part, dict) for part in value)):
        # A chat API's parts are whole texts. Telegram's are stretches of one text, each with its own formatting.
        whole = all(isinstance(part, dict) and part.get("type", "text") == "text" for part in value)
        return (" " if whole else "").join(text_of(part, where, corpus) for part in value)
    if isinstance(value, dict | list | bool | bytes):
        raise corpus.error(where, f"expected text, found {json.dumps(value, default=str)[:60]}. Give one text a field.")
    corpus.seen.add(text := "" if value is None or value != value else str(value))
    if len(text) > limits.MAX_LINE_CHARACTERS:
        raise corpus.error(where, f"a text is longer than {limits.MAX_LINE_CHARACTERS:,} characters. Break it up.")
    if _SURROGATE.search(text):
        raise corpus.error(where, "a text holds half of a \\u surrogate pair, such as a cut emoji. Remove it.")
    return text


def name_of(value: Any, corpus: Corpus) -> str | None:
    if isinstance(value, dict):
        value = next((value[key] for key in _NAME_KEYS if value.get(key)), None)
    corpus.seen.add(name := "" if value is None else str(value))
    return " ".join(corpus.names.get(name, name).split()) or None


def lowered(item: Any) -> Any:
    return {str(key).lower(): value for key, value in item.items()} if isinstance(item, Mapping) else item
