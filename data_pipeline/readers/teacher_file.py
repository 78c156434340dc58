"""The teacher.jsonl of a run: replies in the style, and real lines beside their plain words."""

from collections.abc import Sequence
from typing import Any

from data_pipeline.readers.values import text_of
from data_pipeline.records import FIELDS, Corpus, unnamed

Items = Sequence[tuple[str, Any]]
MOST_WEIGHT = 100
TEACHERS = "; a teacher's texts"  # Ends the layout of such a file.


def is_teacher_file(items: Items) -> bool:
    return any(isinstance(item, dict) and item.keys() >= {"kept", "kind"} for _, item in items[:100])


def read_teacher_file(items: Items, corpus: Corpus) -> None:
    """As style text, it gives its real lines, or its replies if it has none."""
    corpus.layout += TEACHERS
    fields = FIELDS[corpus.kind]
    for where, item in items:
        if not isinstance(item, dict) or not (item.keys() & {"reply", "s1"}):
            raise corpus.error(where, "expected an object with context and reply, or with s0 and s1.")
        if isinstance(contacts := item.get("chat_with"), list):  # So that no report shows their names.
            corpus.chats.add(corpus.source)
            corpus.speakers.update(dict.fromkeys(map(str, contacts), 0))
        if not isinstance(item.get("kept", True), bool):
            raise corpus.error(where, "`kept` must be true or false, without quotes.")
    if corpus.kind == "text":
        fields = ("s1",) if any("s1" in item and item.get("kept", True) for _, item in items) else ("reply",)
    for where, item in items:
        if not item.get("kept", True):
            corpus.skip("not kept", where)
        elif fields[-1] not in item:
            corpus.skip("transfer pair" if "s1" in item else "reply to a message", where)
        else:
            _add(item, [text_of(item.get(field), where, corpus) for field in fields], where, corpus)


def _add(item: dict[str, Any], cells: list[str], where: str, corpus: Corpus) -> None:
    weight, earlier, row = item.get("weight", 1), item.get("earlier", []), len(corpus.records)
    if type(weight) not in (int, float) or not 0 <= weight <= MOST_WEIGHT:
        raise corpus.error(where, f"`weight` must be a number from 0 to {MOST_WEIGHT}.")
    if not isinstance(earlier, list) or len(earlier) % 2:
        raise corpus.error(where, "`earlier` must list whole exchanges: a message, its reply, and so on.")
    corpus.add(cells, where)
    if len(corpus.records) > row and corpus.kind == "dialogue":
        turns = unnamed([*(text_of(turn, where, corpus) for turn in earlier), *cells], where)
        corpus.places[row], corpus.weights[row] = (turns, len(turns) - 1), float(weight)
