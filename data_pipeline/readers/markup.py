"""Markup that a reader left in the records, and that a model would learn to write."""

import re

from data_pipeline.errors import UserError
from data_pipeline.records import Corpus
from data_pipeline.text import restore, restore_lines

REFUSED_SHARE = 0.1  # Of the records. In fewer, it is more likely something that people wrote.
_TAGS = "a|b|i|u|p|br|em|strong|div|span|font|img|li|ul|ol|h[1-6]|td|tr|table|blockquote|html|body|s|think"
_MARKUP = re.compile(
    rf"</?(?:{_TAGS})(?: [^<>]{{0,500}})?/?>|<\|\w+\|>|\[/?INST\]|<</?SYS>>|</?(?:start|end)_of_turn>|__eo[ut]__|"
    r"\+\+\+\$\+\+\+|_comma_|### ?(?:Human|Assistant|Instruction|Input|Response):|"
    r"\d\d:\d\d[,.]\d{3} -->|\{\\[^{}]{1,40}\}|^\[\d\d?:\d\d(?::\d\d)?\]",
    re.IGNORECASE,
)
_LIST = re.compile(r"""\[[{'"].*[}'"]\]""")


def settle_markup(corpus: Corpus) -> None:
    if corpus.reading.markup == "keep":
        return
    if (
        len(lists := [text for record in corpus.records for text in record if _LIST.fullmatch(text)])
        >= len(corpus.records) / 2
        > 0
    ):
        raise UserError(
            f"{corpus.source}: the texts are lists, such as {lists[0][:120]!r}. "
            "Save the file as JSON Lines or Parquet, or give --markup keep."
        )
    marked = [record for record in corpus.records if any(map(_MARKUP.search, record))]
    if marked and corpus.reading.markup == "strip":
        _strip(corpus)
        corpus.layout += f"; markup taken out of {len(marked):,} records"
    elif marked and len(marked) >= REFUSED_SHARE * len(corpus.records):
        text, found = next((text, found) for text in marked[0] if (found := _MARKUP.search(text)))
        raise UserError(
            f"{corpus.source}: {len(marked):,} of {len(corpus.records):,} records hold markup, such as "
            f"{found[0][:40]!r} in {text[max(found.start() - 40, 0) :][:120]!r}. "
            "Give --markup strip to take it out, or --markup keep if it is part of the text."
        )
    elif marked:
        corpus.layout += f"; {len(marked):,} records keep what looks like markup (--markup strip takes it out)"


def _strip(corpus: Corpus) -> None:
    def space(found: re.Match[str]) -> str:
        return (
            "," if found[0] == "_comma_" else "" if re.match(r"</?(?:[abiu]|em|strong|span|font)\b", found[0]) else " "
        )

    corpus.with_breaks = {
        restore(_MARKUP.sub(space, text)): restore_lines(_MARKUP.sub(space, lines))
        for text, lines in corpus.with_breaks.items()
    }
    records, numbers = corpus.records, corpus.conversations
    corpus.records, corpus.conversations, corpus.places = [], [], {}
    for place, (record, number) in enumerate(zip(records, numbers, strict=True), 1):
        if all(stripped := tuple(restore(_MARKUP.sub(space, text)) for text in record)):
            corpus.records.append(stripped)
            corpus.conversations.append(number)
        else:
            corpus.skip("only markup", f"record {place}")
