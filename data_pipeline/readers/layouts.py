"""Which reader a file needs. It is told from the name and the content, unless --layout says."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from data_pipeline.files import check_line_lengths, open_file, read_decoded, split_lines
from data_pipeline.readers import books, chat_exports, dialogue_corpora, json_text, parquet, plain, scripts, subtitles
from data_pipeline.readers.delimited import SEPARATORS, guess_separator, read_rows, sample_rows
from data_pipeline.readers.objects import items_of, read_items
from data_pipeline.readers.table import is_header, read_table
from data_pipeline.readers.teacher_file import is_teacher_file, read_teacher_file
from data_pipeline.records import Corpus

TABLES, JSON, YAML = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson"), (".yml", ".yaml")
SUFFIXES = (*TABLES, *JSON, *YAML, ".txt", ".text", ".log", ".srt", ".vtt", ".ass", ".ssa", ".parquet", ".fountain")
_BY_NAME = {"script": scripts.read_script, "prose": books.read_book}


class Layout(NamedTuple):
    read: Callable[[], None]
    lines: list[str] | None = None  # Where the file is no more than lines, which another file's could pair with.
    encoding: str | None = None  # Where it is not UTF-8.


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def layout_of(path: Path, corpus: Corpus) -> Layout:
    with open_file(path) as file:
        if file.read(len(parquet.MAGIC)) == parquet.MAGIC:
            return Layout(partial(parquet.read_parquet, path, corpus))
    text, encoding = read_decoded(path)
    return _layout(text, suffix_of(path), corpus)._replace(encoding=encoding)


def _layout(text: str, suffix: str, corpus: Corpus) -> Layout:
    wanted = corpus.reading.layout
    if not text.strip():
        return Layout(lambda: None, [])
    if not wanted and (suffix in JSON or (suffix not in TABLES and json_text.looks_like_json(text))):
        return Layout(partial(_read_json, text, suffix, corpus))
    check_line_lengths(text, corpus.source)
    if not wanted and re.match(r"\s*<(?:!doctype html|html|\?xml)", text[:200], re.IGNORECASE):
        raise corpus.error("line 1", "this is HTML or XML. Export it as JSON or plain text, or give --layout lines.")
    whole = split_lines(text)
    lines = whole if suffix in TABLES else books.without_frame(whole, corpus)
    as_lines = plain.read_lines if corpus.kind == "text" else plain.read_turns
    if wanted and wanted != "table":
        if corpus.kind != "text" and wanted == "prose":
            raise corpus.error("as prose", "prose has no pairs. Use it as style text, or leave out --layout.")
        return Layout(partial(_BY_NAME.get(wanted, as_lines), lines, corpus), lines if wanted == "aligned" else None)

    talks = corpus.takes_conversations and not wanted and not corpus.reading.columns
    if talks and (reader := _conversation_reader(lines, suffix)):
        return Layout(partial(reader, lines, corpus))
    separator, certain = guess_separator(text, partial(is_header, corpus=corpus))
    filled = [line.strip() for line in lines[:200] if line.strip()]
    tabbed = sum(bool(re.search(r"[^:\t]\t", line)) for line in filled) > len(filled) / 2
    is_table = suffix in TABLES or bool(wanted or corpus.reading.columns) or corpus.reading.header is not None
    headed = certain and (separator == "\t" or corpus.kind != "text" or _is_regular(text, separator))
    if talks and not (is_table or headed or tabbed):
        if not corpus.reading.prose and scripts.is_script(lines, corpus):
            return Layout(partial(scripts.read_script, lines, corpus))
        if corpus.kind == "text" and (lines is not whole or corpus.reading.prose or books.is_prose(lines)):
            return Layout(partial(books.read_book, lines, corpus))
        if lines is not whole or books.is_story(lines):
            raise corpus.error(
                "line 1", "this is a book, which has no turns to pair. Use it as style text, or give --layout lines."
            )
        if corpus.kind == "text" or "\t" not in text:
            plain.require_no_log(lines, corpus)
            return Layout(partial(as_lines, lines, corpus), lines)
    numbered = all(line[:1].isdigit() for line in filled)
    if corpus.kind == "text" and not (certain or numbered or corpus.reading.columns or _is_regular(text, separator)):
        separator = "\t"  # One column, in which a comma is just a comma.
    separator = separator or ("," if suffix == ".csv" else "\t")
    has_columns = certain or tabbed or (is_table and _is_regular(text, separator))
    return Layout(partial(_read_table, text, separator, corpus), None if has_columns else lines)


def _conversation_reader(lines: list[str], suffix: str) -> dialogue_corpora.Reader | None:
    if suffix in YAML:
        return dialogue_corpora.read_chatterbot
    if subtitles.is_subtitles(lines):
        return subtitles.read_subtitles
    if suffix not in TABLES and chat_exports.is_log(lines):
        return chat_exports.read_log
    return dialogue_corpora.reader_of(lines)


def _is_regular(text: str, separator: str | None) -> bool:
    """Commas in sentences do not come equally often in each line, and a space follows them."""
    rows = sample_rows(text, separator or "\t")
    widths = Counter(len(cells) for cells in rows if len(cells) > 1 and not cells[1].startswith(" "))
    return max(widths.values(), default=0) >= max(0.8 * len(rows), 1)


def _read_json(text: str, suffix: str, corpus: Corpus) -> None:
    if json_text.is_json_lines(text, suffix):
        corpus.layout, items = "JSON Lines", list(json_text.json_lines(text, corpus.source))
        (read_teacher_file if is_teacher_file(items) else read_items)(items, corpus)
    else:
        corpus.layout = "JSON"
        read_items(items_of(json_text.parse_json(text, corpus.source), corpus), corpus)


def _read_table(text: str, separator: str, corpus: Corpus) -> None:
    corpus.layout = f"{SEPARATORS.get(separator, separator)}-separated"
    read_table(read_rows(text, separator, corpus.source), corpus)
