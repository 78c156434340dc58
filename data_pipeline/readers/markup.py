"""Markup that a reader left in the records, and that a model would learn to write."""

import re
from collections.abc import Callable
from functools import partial

from data_pipeline.errors import UserError
from data_pipeline.readers.transcripts import split_contexts
from data_pipeline.records import Corpus, Turn
from data_pipeline.text import CJK, restore, restore_lines

REFUSED_SHARE = 0.1  # Of the records. In fewer, it is more likely something that people wrote.
_TAGS = "a|b|i|u|p|br|em|strong|div|span|font|img|li|ul|ol|h[1-6]|td|tr|table|blockquote|html|body|s|think"
_MARKUP = re.compile(
    rf"</?(?:{_TAGS})(?: [^<>]{{0,500}})?/?>|<\|\w+\|>|\[/?INST\]|<</?SYS>>|</?(?:start|end)_of_turn>|__eo[ut]__|"
    r"\+\+\+\$\+\+\+|_comma_|### ?(?:Human|Assistant|Instruction|Input|Response):|"
    r"(?:, )?\{\{(?:user|char)\}\}|(?<!\S)_+EOS_+(?!\S)|"
    r"\d\d:\d\d[,.]\d{3} -->|\{\\[^{}]{1,40}\}|^\[\d\d?:\d\d(?::\d\d)?\]",
    re.IGNORECASE,
)
_LIST = re.compile(r"""\[[{'"].*[}'"]\]""")


_THOUGHTS = re.compile(
    r"\A(?:<(think|thinking|antThinking|thought|reasoning)>.*?(?:</\1>|\Z)|[^<]*[.!?] ?</think>)", re.DOTALL
)
_CODES = re.compile(
    r"\A(?:(?:\d{1,2} ){2,}|(?:\d )(?=[A-Z])|(?:(?:<[\w:=-]{1,20}>|\[[A-Z_:=\d-]{1,20}\]|__\w{1,30}) ?)+)"
)
_GAP = re.compile(rf"(?<=[{CJK}\u3000-\u303f\uff00-\uffef]) | (?=[{CJK}\u3000-\u303f\uff00-\uffef])")


def settle_markup(corpus: Corpus) -> None:
    if corpus.reading.markup == "keep":
        return
    if corpus.kind == "dialogue":
        split_contexts(corpus)
    if thoughts := {text for record in corpus.records for text in record if _THOUGHTS.match(text)}:
        corpus.skip("reasoning model's thoughts", "the records", len(thoughts))
        _change(corpus, partial(_THOUGHTS.sub, ""))
    if _is_segmented(corpus):
        corpus.layout += "; the spaces between Chinese or Japanese words taken out"
        _change(corpus, partial(_GAP.sub, ""))
    _settle_codes(corpus)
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
        _change(corpus, partial(_MARKUP.sub, _in_its_place))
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


def _is_segmented(corpus: Corpus) -> bool:
    """People put a space between clauses. A segmenter puts one after every character or two."""
    sample = "\n".join(text for record in corpus.records[:1000] for text in record)
    characters = len(re.findall(f"[{CJK}]", sample))
    return characters > len(sample) / 4 and len(re.findall(f"[{CJK}] (?=[^ -~])", sample)) > characters / 3


def _settle_codes(corpus: Corpus) -> None:
    """Control codes tell a model what to do with a text. They begin nearly every one, and are few."""
    firsts = [record[corpus.kind == "test"] for record in corpus.records]
    codes = [found[0] for text in firsts if (found := _CODES.match(text)) and not _MARKUP.match(text)]
    if (
        len(codes) < max(0.9 * len(firsts), 4)
        or len({code for some in codes for code in some.split()}) > len(codes) * 0.8
    ):
        return
    if not corpus.reading.markup:
        raise UserError(
            f"{corpus.source}: the texts begin with what look like control codes, such as {codes[0].strip()!r}. "
            "Give --markup strip to take them out, or --markup keep if they are part of the text."
        )
    corpus.skip("control code", "the records", len(codes))
    _change(corpus, partial(_CODES.sub, ""))


def _in_its_place(found: re.Match[str]) -> str:
    return "," if found[0] == "_comma_" else "" if re.match(r"</?(?:[abiu]|em|strong|span|font)\b", found[0]) else " "


def _change(corpus: Corpus, changed: Callable[[str], str]) -> None:
    corpus.with_breaks = {
        restore(changed(text)): restore_lines(changed(lines)) for text, lines in corpus.with_breaks.items()
    }
    records, numbers, places, weights = corpus.records, corpus.conversations, corpus.places, corpus.weights
    corpus.records, corpus.conversations, corpus.places, corpus.weights = [], [], {}, {}
    earlier: dict[int, list[Turn]] = {}
    for row, (record, number) in enumerate(zip(records, numbers, strict=True)):
        if not all(new := tuple(restore(changed(text)) for text in record)):
            corpus.skip("only markup", f"record {row + 1}")
            continue
        if row in weights:
            corpus.weights[len(corpus.records)] = weights[row]
        if row in places:
            turns, place = places[row]
            if id(turns) not in earlier:
                earlier[id(turns)] = [turn._replace(text=changed(turn.text.strip())) for turn in turns]
            corpus.places[len(corpus.records)] = earlier[id(turns)], place
        corpus.records.append(new)
        corpus.conversations.append(number)
