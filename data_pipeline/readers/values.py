"""The value of a named field -> text."""

import json
import re
from typing import Any

from data_pipeline import limits
from data_pipeline.records import Corpus

_TEXT_KEYS = ("content", "value", "text", "utterance")
_NAME_KEYS = ("nickname", "global_name", "name", "username", "role", "id")
_SURROGATE = re.compile("[\ud800-\udfff]")


def text_of(value: Any, where: str, corpus: Corpus) -> str:
    if isinstance(value, dict) and (key := next((key for key in _TEXT_KEYS if key in value), None)):
        return text_of(value[key], where, corpus)
    if isinstance(value, dict) and str(value.get("type")).startswith(("image", "input_", "file", "tool_", "thinking")):
        corpus.skip("attachment", where)
        return ""
    if isinstance(value, list) and (not value or any(isinstance(part, dict) for part in value)):
        # A chat API's parts are whole texts. Telegram's are stretches of one text, each with its own formatting.
        whole = all(isinstance(part, dict) and part.get("type", "text") == "text" for part in value)
        return (" " if whole else "").join(text_of(part, where, corpus) for part in value)
    if isinstance(value, dict | list | bool | bytes):
        raise corpus.error(where, f"expected text, found {json.dumps(value, default=str)[:60]}. Give one text a field.")
    text = "" if value is None or value != value else str(value)
    if len(text) > limits.MAX_LINE_CHARACTERS:
        raise corpus.error(where, f"a text is longer than {limits.MAX_LINE_CHARACTERS:,} characters. Break it up.")
    if _SURROGATE.search(text):
        raise corpus.error(where, "a text holds half of a \\u surrogate pair, such as a cut emoji. Remove it.")
    return text


def name_of(value: Any) -> str | None:
    if isinstance(value, dict):
        value = next((value[key] for key in _NAME_KEYS if value.get(key)), None)
    return None if value is None else " ".join(str(value).split()) or None
