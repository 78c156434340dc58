"""Counts the texts of a file that no reader took, so that none is lost in silence."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from data_pipeline.records import Corpus
from data_pipeline.text import CJK

# Two words, a word that ends a sentence, or a script without spaces. An id, a number or a label is none of them.
_PROSE = re.compile(rf"[^\W\d_][,;:.!?]?\s+[^\W\d_]|[^\W\d_][.!?]\Z|[{CJK}]{{4}}")


def count_unread(items: Iterable[tuple[str, Any]], corpus: Corpus) -> None:
    for where, item in items:
        for name, text in _texts(item, ""):
            if text not in corpus.seen and _PROSE.search(text):
                corpus.skip(f"text under {name.strip()[:40]!r}" if name else "other text", where)
    corpus.seen.clear()


def leave_out(value: Any, reason: str, where: str, corpus: Corpus, count: int = 1) -> None:
    """So that its texts are not counted again."""
    corpus.skip(reason, where, count)
    corpus.seen.update(text for _, text in _texts(value, ""))


def _texts(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _texts(inner, str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, name)
