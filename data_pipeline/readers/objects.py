"""Objects with named fields, from JSON, Parquet or TFDS -> records."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from data_pipeline.readers import exports
from data_pipeline.readers.fields import columns_advice, describe_columns, find, find_columns
from data_pipeline.readers.messages import Keys, read_messages, without_numbers
from data_pipeline.readers.styles import in_one_style, is_style_column
from data_pipeline.readers.transcripts import add_record, transcript
from data_pipeline.readers.unread import leave_out
from data_pipeline.readers.values import lowered, name_of, text_of
from data_pipeline.records import FIELDS, Corpus, Turn, unnamed

Items = Sequence[tuple[str, Any]]  # Each with where it stands.
SAMPLE_ITEMS = 200
_REPLIES = ("replies", "children", "comments")
_CONVERSATION_KEYS = (
    *("messages", "conversations", "conversation", "turns", "dialog", "dialogue"),
    *("utterances", "log", "chat", "content", "data", "chosen"),
)


def items_of(document: Any, corpus: Corpus) -> Items:
    """The records or conversations of a whole JSON document."""
    if isinstance(document, dict) and isinstance(document.get("chats"), dict):  # All of a Telegram account's.
        document = document["chats"].get("list", [])
    if isinstance(document, dict):
        known = find_columns(list(document), corpus) is not None
        lists = [value for value in document.values() if isinstance(value, list)]
        if known and len(lists) == len(document) and len({len(column) for column in lists}) == 1:
            document = _rows(document)
        elif (
            known
            or any(key in document for key in ("messages", "turns"))
            or exports.messages_in(document)
            or _root_of(document)
        ):
            document = [document]
        elif len(lists) == 1:  # Such as {"data": [...]}
            document = lists[0]
        elif all(isinstance(value, dict) for value in document.values()):  # Records by id.
            document = list(document.values())
        elif len(lists) == len(document) and not any(key in document for key in _CONVERSATION_KEYS):
            document = _training_split(document, corpus)
    document = document if isinstance(document, list) else [document]
    return [(f"item {number}", item) for number, item in enumerate(document, 1)]


def read_items(items: Items, corpus: Corpus) -> None:
    items, reader = [(where, lowered(item)) for where, item in _as_told(items, corpus)], _Reader(corpus)
    items = in_one_style(items, _style_label, corpus)
    if corpus.takes_conversations and not corpus.reading.columns and _read_known(items, corpus):
        return None
    if all(isinstance(item, dict) and reader.turns_of(item) is None and not reader.root_of(item) for _, item in items):
        keys = reader.keys_of([item for _, item in items[:SAMPLE_ITEMS]])
        labelled = "text" in keys and "speaker" not in keys and reader.transcript_of(items[0][1], "")
        if "text" in keys and not labelled:
            reader.describe(keys)
            return read_messages(items, keys, corpus)
    for where, item in items:
        reader.add(item, where)
    return None


def _as_told(items: Items, corpus: Corpus) -> Items:
    """Under --columns or --header, arrays are a table's rows. So is a tuple from Python, which has numbered fields."""
    reading, fields = corpus.reading, FIELDS[corpus.kind]
    numbers = [str(number) for number in range(1, len(fields) + 1)]
    if not (reading.columns or reading.header):
        return [(at, [*row.values()] if isinstance(row, dict) and [*row] == numbers else row) for at, row in items]
    rows = [(at, [*row.values()] if isinstance(row, dict) and "1" in row else row) for at, row in items]
    if not all(isinstance(row, list) and not any(isinstance(cell, dict) for cell in row) for _, row in rows):
        return items
    names = rows.pop(0)[1] if reading.header and rows else []
    return [(at, {names[n] if n < len(names) else n + 1: cell for n, cell in enumerate(row)}) for at, row in rows]


def _style_label(item: Any) -> object:
    values = (value for key, value in item.items() if is_style_column(key)) if isinstance(item, dict) else ()
    return next((value for value in values if isinstance(value, str | int | float)), None)


class _Reader:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.described = corpus, False
        self.columns = cache(lambda names: find_columns(names, corpus))  # Most objects of a file have the same keys.
        self.find = cache(find)

    def add(self, item: Any, where: str) -> None:
        corpus, fields = self.corpus, FIELDS[self.corpus.kind]
        if isinstance(item, dict):
            self._add_object(item, where)
        elif isinstance(item, list) and (
            corpus.kind == "dialogue" or (self.corpus.takes_conversations and self._are_messages(item))
        ):
            self._add_conversation(item, where)
        elif len(values := item if isinstance(item, list) else [item]) == len(fields):
            corpus.add([text_of(value, where, corpus) for value in values], where)
        else:
            raise corpus.error(where, f"{len(values)} values, but a {corpus.kind} record needs {', '.join(fields)}.")

    def turns_of(self, item: Mapping[str, Any]) -> list[Any] | None:
        """The messages of an object that is a whole conversation."""
        if not self.corpus.takes_conversations or (self.corpus.reading.columns and self.columns(tuple(item))):
            return None
        for key in _CONVERSATION_KEYS:
            turns = item.get(key)
            turns = _rows(turns) or None if isinstance(turns, Mapping) else turns
            # A message's own content may be a list of parts.
            if isinstance(turns, list) and (key != "content" or self._are_messages(turns)):
                if key == "chosen" and len(turns) == 1 and item.get("prompt"):
                    return self._as_turns(item["prompt"]) + turns
                if key != "chosen" and (chosen := item.get("chosen")) and not self._is_list_of_turns(chosen):
                    return [*turns, chosen]
                if key != "chosen" and chosen and len(chosen) == 1:
                    return turns + chosen
                if isinstance(names := item.get("speakers"), list) and len(names) == len(turns):
                    return [{"speaker": name, "text": text} for name, text in zip(names, turns, strict=True)]
                return turns
        return None

    def root_of(self, item: Any) -> Any:
        return _root_of(item) if self.corpus.takes_conversations else None

    def transcript_of(self, item: Mapping[str, Any], where: str) -> list[Turn]:
        values = list(item.values())
        texts = [values[place] for place in self.find("transcript", tuple(item)) if isinstance(values[place], str)]
        wanted = texts and self.corpus.takes_conversations and not self.corpus.reading.columns
        return transcript(text_of(texts[0], where, self.corpus), where) if wanted else []

    def keys_of(self, objects: Sequence[Mapping[str, Any]]) -> Keys:
        names = tuple(dict.fromkeys(name for item in objects for name in item))
        if (columns := self.columns(names)) and "text" in columns and not self.corpus.reading.columns:
            columns = without_numbers(columns, [[item.get(name) for name in names] for item in objects])
        return {role: [names[place] for place in places] for role, places in (columns or {}).items()}

    def describe(self, keys: Keys) -> None:
        if not self.described:
            names = [name for several in keys.values() for name in several]
            columns = {role: list(map(names.index, several)) for role, several in keys.items()}
            self.corpus.layout += f"; {describe_columns(columns, names)}"
            self.described = True

    def _add_object(self, item: dict[str, Any], where: str) -> None:
        corpus, fields = self.corpus, FIELDS[self.corpus.kind]
        if (turns := self.turns_of(item)) is not None:
            return self._add_conversation(turns, where)
        if root := self.root_of(item):
            rows = list(_flattened(root, where))
            keys = self._message_keys([row for _, row in rows], where) | {"id": ["=id"], "parent": ["=parent"]}
            return read_messages(rows, keys, corpus, is_tree=True)
        keys = self.keys_of([item])
        if "reply" not in keys and (said := self.transcript_of(item, where)):
            return corpus.add_conversation(said)
        if not keys.keys() >= set(fields):
            if corpus.records:
                return leave_out(item, "missing field", where, corpus)
            shown = ", ".join(list(item)[:12])[:200]
            advice = (
                f"Choose with {columns_advice(corpus)}" if len(item) >= len(fields) else f"Give {' and '.join(fields)}"
            )
            raise corpus.error(where, f"the fields are {shown}. {advice}.")
        self.describe(keys)
        values = [[item[key] for key in keys[field][: None if field == "context" else 1]] for field in fields]
        earlier, replies = item.get("history"), values[-1][0]
        if corpus.kind == "dialogue" and item.get("label") is False:
            return leave_out(item, "reply marked as bad", where, corpus)
        if isinstance(replies, list) and len(replies) > 1 and isinstance(replies[0], str):
            raise corpus.error(where, f"{keys[fields[-1]][0]} lists several texts. Give each a record of its own.")
        if corpus.kind == "dialogue" and (self._is_list_of_turns(values[0][0]) or self._is_list_of_turns(values[1][0])):
            return self._add_conversation(
                [turn for parts in values for v in parts for turn in self._as_turns(v)], where
            )
        texts = [" ".join(text_of(part, where, corpus) for part in parts) for parts in values]
        if corpus.kind == "dialogue" and earlier and isinstance(earlier, list):
            return self._add_conversation([t for turn in earlier for t in self._as_turns(turn)] + texts, where)
        return add_record(
            texts, where, corpus, name_of(item[keys["speaker"][0]], corpus) if "speaker" in keys else None
        )

    def _add_conversation(self, turns: list[Any], where: str) -> None:
        corpus, turns = self.corpus, list(map(lowered, turns))
        if turns and all(isinstance(turn, list) and self._is_list_of_turns(turn) for turn in turns):
            for several in turns:
                self._add_conversation(several, where)
            return None
        if not (objects := [turn for turn in turns if isinstance(turn, dict)]):
            return corpus.add_conversation(unnamed([text_of(turn, where, corpus) for turn in turns], where))
        last = objects[-1]
        if all(isinstance(last.get(key), list) for key in ("history", "candidates")):  # PersonaChat: the last is real.
            said = [turn for turn in last["history"] + last["candidates"][-1:] if turn != "__ SILENCE __"]
            return self._add_conversation(said, where)
        keys = self.keys_of(objects[:SAMPLE_ITEMS])
        if "reply" in keys:
            return self._add_conversation(
                [o.get(keys[field][0]) for o in objects for field in FIELDS["dialogue"]], where
            )
        keys = self._message_keys(objects, where)
        rows = [turn if isinstance(turn, dict) else {keys["text"][0]: turn} for turn in turns]
        return read_messages([(f"{where}, message {n}", row) for n, row in enumerate(rows, 1)], keys, corpus)

    def _message_keys(self, objects: Sequence[Mapping[str, Any]], where: str) -> Keys:
        keys, names = (
            self.keys_of(objects[:SAMPLE_ITEMS]),
            tuple(dict.fromkeys(name for one in objects for name in one)),
        )
        if "text" not in keys:
            keys = {"text": [names[place] for place in self.find("text", names)]}
        if not keys["text"]:
            shown = ", ".join(names[:12])[:200]
            raise self.corpus.error(where, f"a message's fields are {shown}. Choose with --columns speaker=A,text=B.")
        self.describe(keys := {role: own for role, own in keys.items() if role in ("speaker", "text", "time")})
        return keys

    def _are_messages(self, values: list[Any]) -> bool:
        return any(isinstance(value, dict) and self.find("speaker", tuple(map(str, value))) for value in values[:3])

    def _is_list_of_turns(self, value: Any) -> bool:
        return isinstance(value, list) and (all(isinstance(turn, str) for turn in value) or self._are_messages(value))

    def _as_turns(self, value: Any) -> list[Any]:
        return list(value) if self._is_list_of_turns(value) else [value]


def _read_known(items: Items, corpus: Corpus) -> bool:
    """Returns whether they are a known export's conversations or messages, or trees of messages."""
    objects = [(where, item) for where, item in items if isinstance(item, dict)]
    if any(exports.messages_in(item) for _, item in objects[:SAMPLE_ITEMS]):
        for where, item in objects:
            if found := exports.messages_in(item):
                export, rows = found
                last = export.last and (exports.search(export.last, item) or rows[-1].get("id"))
                read_messages([(f"{where}, message {n}", row) for n, row in enumerate(rows, 1)], {}, corpus, last)
    elif any(export.text for _, item in objects[:2] for export in exports.exports_of(item)):
        known = [(where, item) for where, item in objects if any(one.text for one in exports.exports_of(item))]
        read_messages(known, {}, corpus)
    else:
        return False
    return True


def _root_of(item: Any) -> Any:
    """A message that holds its replies, which is the item or one of its fields."""
    for node in (item, *item.values()) if isinstance(item, dict) else ():
        if isinstance(node, dict) and any(isinstance(node.get(key), list) for key in _REPLIES):
            replies = [reply for key in _REPLIES if isinstance(node.get(key), list) for reply in node[key]]
            if all(isinstance(reply, dict) for reply in replies) and find("text", tuple(map(str, node))):
                return node
    return None


def _flattened(node: Mapping[str, Any], path: str, parent: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    node = lowered(node)
    yield path, {key: value for key, value in node.items() if key not in _REPLIES} | {"=id": path, "=parent": parent}
    replies = (reply for key in _REPLIES if isinstance(node.get(key), list) for reply in node[key])
    for number, reply in enumerate((reply for reply in replies if isinstance(reply, dict)), 1):
        yield from _flattened(reply, f"{path}.{number}", path)


def _rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = {key: column for key, column in columns.items() if isinstance(column, list)}
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=False)]


def _training_split(document: dict[str, list[Any]], corpus: Corpus) -> Any:
    if "train" not in document or corpus.kind == "test":
        return document
    for name in sorted(document.keys() - {"train"}):
        leave_out(document[name], "item of another split", name, corpus, len(document[name]))
    return document["train"]
