"""JSON, JSON Lines and other named fields -> records."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from data_pipeline import limits
from data_pipeline.errors import UserError
from data_pipeline.files import split_lines
from data_pipeline.readers.fields import find_fields
from data_pipeline.records import FIELDS, Corpus

_CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns", "dialog", "dialogue")
_TEXT_KEYS = ("content", "value", "text", "utterance")
_SPEAKER_KEYS = ("role", "from", "speaker", "sender")
_NOT_SPEAKERS = ("system", "developer", "tool", "function", "observation", "function_call")
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(text: str, name: str, line: int = 1) -> Any:
    too_deep = UserError(f"{name}, line {line}: JSON nested more than {limits.MAX_JSON_DEPTH} deep. Flatten it.")
    try:
        value = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{name}, line {line + error.lineno - 1}: not valid JSON ({error.msg}). Fix or remove it."
        ) from error
    except ValueError as error:
        raise UserError(f"{name}, line {line}: a number has too many digits. Put it in quotes.") from error
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(limits.MAX_JSON_DEPTH + 1):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [child for children in nested for child in children]):
            return value
    raise too_deep


def json_lines(text: str, name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, name, number)


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\{\s*"[^\n]*?"\s*:|\[\s*[{\["])', text[:1000]))


def read_json(text: str, corpus: Corpus, lines: bool) -> None:
    first, _, rest = text.strip().partition("\n")
    if (lines and not rest) or (rest and _is_json(first)):
        corpus.layout = "JSON Lines"
        items = json_lines(text, corpus.source)
    else:
        corpus.layout = "JSON"
        items = _items(parse_json(text, corpus.source), corpus)
    for where, item in items:
        add_item(item, where, corpus)


def add_item(item: Any, where: str, corpus: Corpus) -> None:
    fields = FIELDS[corpus.kind]
    if isinstance(item, Mapping):
        lowered = {str(key).lower(): value for key, value in item.items()}
        places = find_fields(list(lowered), corpus)
        turns = next((lowered[key] for key in _CONVERSATION_KEYS if isinstance(lowered.get(key), list | Mapping)), None)
        if turns is not None and corpus.kind == "dialogue":
            item = _rows(turns) if isinstance(turns, Mapping) else turns
        elif None not in places:
            item = [list(lowered.values())[place or 0] for place in places]
        elif corpus.records:
            return corpus.skip("missing field", where)
        else:
            raise corpus.error(
                where, f"the fields are {', '.join(list(lowered)[:12])[:200]}. Name them {', '.join(fields)}."
            )
        if turns is None or corpus.kind != "dialogue":
            return corpus.add([_text(value, where, corpus) for value in item], where)
    if corpus.kind == "dialogue" and isinstance(item, list):
        return corpus.add_conversation(_turns(item, where, corpus), where)
    values = item if isinstance(item, list) else [item]
    if len(values) != len(fields):
        raise corpus.error(where, f"{len(values)} values, but a {corpus.kind} record needs {', '.join(fields)}.")
    return corpus.add([_text(value, where, corpus) for value in values], where)


def _is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _items(document: Any, corpus: Corpus) -> Iterator[tuple[str, Any]]:
    if isinstance(document, dict):
        known = None not in find_fields(list(document), corpus)
        lists = [value for value in document.values() if isinstance(value, list)]
        if known and len(lists) == len(document) and len({len(column) for column in lists}) == 1:
            document = _rows(document)
        elif known or any(key in document for key in ("messages", "turns")):
            document = [document]
        elif len(lists) == 1:  # {"data": [...]}, unless the list is one conversation's turns.
            spoken = lists[0] and isinstance(lists[0][0], dict) and any(key in lists[0][0] for key in _SPEAKER_KEYS)
            document = [document] if spoken else lists[0]
        else:  # Records by id.
            document = list(document.values()) if all(isinstance(v, dict) for v in document.values()) else [document]
    return (
        (f"item {number}", item)
        for number, item in enumerate(document if isinstance(document, list) else [document], 1)
    )


def _rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = {key: column for key, column in columns.items() if isinstance(column, list)}
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=False)]


def _turns(messages: list[Any], where: str, corpus: Corpus) -> list[str]:
    """Messages in a row from one speaker are one turn."""
    spoken: list[tuple[object, str]] = []
    for number, message in enumerate(messages):
        speaker = (
            next((message[k] for k in _SPEAKER_KEYS if k in message), number) if isinstance(message, dict) else number
        )
        if speaker in _NOT_SPEAKERS:
            corpus.skip("system or tool message", where)
        else:
            spoken.append((speaker, _text(message, where, corpus)))
    return [" ".join(text for _, text in turn) for _, turn in groupby(spoken, key=lambda said: said[0])]


def _text(value: Any, where: str, corpus: Corpus) -> str:
    if isinstance(value, dict) and (key := next((key for key in _TEXT_KEYS if key in value), None)):
        value = value[key]
        return _text(value, where, corpus)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):  # A message in parts.
        return " ".join(_text(part, where, corpus) for part in value)
    if isinstance(value, dict | list | bool):
        raise corpus.error(where, f"expected text, found {json.dumps(value, default=str)[:60]}. Give one text a field.")
    text = "" if value is None or value != value else str(value)
    if len(text) > limits.MAX_LINE_CHARACTERS:
        raise corpus.error(where, f"a text is longer than {limits.MAX_LINE_CHARACTERS:,} characters. Break it up.")
    if _SURROGATE.search(text):
        raise corpus.error(where, "a text holds half of a \\u surrogate pair, such as a cut emoji. Remove it.")
    return text
