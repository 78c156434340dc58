"""Which reader a file needs. It is told from the name and the content, unless --layout says."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from data_pipeline.files import check_line_lengths, open_file, read_decoded, split_lines
from data_pipeline.readers import (
    books,
    chat_logs,
    dialogue_corpora,
    documents,
    json_text,
    parquet,
    plain,
    printed,
    scripts,
    subtitles,
)
from data_pipeline.readers.archives import archive_kind
from data_pipeline.readers.cards import card_in, read_card
from data_pipeline.readers.delimited import SEPARATORS, guess_separator, read_rows, sample_rows
from data_pipeline.readers.objects import items_of, read_items
from data_pipeline.readers.table import is_header, read_table
from data_pipeline.readers.teacher_file import is_teacher_file, read_teacher_file
from data_pipeline.readers.unread import count_unread
from data_pipeline.records import Corpus

TABLES, JSON, YAML = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson"), (".yml", ".yaml")
DOCUMENTS = (*documents.HTML, *documents.MARKDOWN, *documents.PACKED)
SUFFIXES = (
    *TABLES,
    *JSON,
    *YAML,
    *DOCUMENTS,
    ".txt",
    ".text",
    ".log",
    ".srt",
    ".vtt",
    ".ass",
    ".ssa",
    ".parquet",
    ".fountain",
)
_SCRIPT_PREFIX = re.compile(r"window\.YTD\.[\w.]+ *= *")  # X's archive holds its JSON in JavaScript files.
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
    if (kind := archive_kind(path)) in documents.PACKED:
        return _document(documents.as_markdown(path, kind or "", corpus), kind or "", corpus)
    (text, encoding), suffix = read_decoded(path), suffix_of(path)
    is_page = suffix in documents.HTML or re.match(r"\s*(?:<\?xml[^<>]*>\s*)?<(?:!doctype html|html)", text[:500], re.I)
    if is_page:
        layout = _document(documents.as_markdown(text, ".html", corpus), ".html", corpus)
    elif suffix in documents.MARKDOWN:
        layout = _document(text, suffix, corpus)
    elif prefix := _SCRIPT_PREFIX.match(text):
        layout = _layout(text[prefix.end() :], ".json", corpus)
    else:
        layout = _layout(text, suffix, corpus)
    return layout._replace(encoding=encoding)


def _document(markdown: str, kind: str, corpus: Corpus) -> Layout:
    """It is a script or prose. Its places are lines of the text that it is turned into."""
    text, wanted = documents.document_text(markdown, kind, corpus), corpus.reading.layout
    check_line_lengths(text, corpus.source)
    lines = printed.without_margins(books.without_frame(split_lines(text), corpus), corpus)
    if wanted in ("table", "aligned") or not corpus.takes_conversations:
        raise corpus.error("line 1", f"a document holds no pairs or table. Save its {corpus.kind} records as CSV.")
    if wanted == "script" or (not (wanted or corpus.reading.prose) and scripts.is_script(lines, corpus)):
        return Layout(partial(scripts.read_script, lines, corpus))
    lines = printed.without_verse_numbers(lines, corpus)
    is_prose = wanted or corpus.reading.prose or corpus.speaker or corpus.kind != "text" or books.is_prose(lines)
    if wanted != "lines" and is_prose:
        return _book(lines, corpus, True)
    if headings := sum(line.startswith(documents.HEADING) for line in lines):
        corpus.skip("heading", "the text", headings)
    read = plain.read_lines if corpus.kind == "text" else plain.read_turns
    return Layout(partial(read, [line for line in lines if line and not line.startswith(documents.HEADING)], corpus))


def _book(lines: list[str], corpus: Corpus, is_document: bool = False) -> Layout:
    if corpus.kind != "text" and not (corpus.speaker and corpus.kind == "dialogue"):
        has_blocks = is_document or any(all(map(str.strip, pair)) for pair in pairwise(lines))
        other = " If each line is a turn, give --layout lines." * has_blocks
        raise corpus.error(
            "line 1",
            f"this is a book, which has no turns to pair. Use it as style text.{other}",
        )
    return Layout(partial(books.read_book, lines, corpus))


def _layout(text: str, suffix: str, corpus: Corpus) -> Layout:
    wanted = corpus.reading.layout
    if not text.strip():
        return Layout(lambda: None, [])
    if not wanted and (suffix in JSON or (suffix not in TABLES and json_text.looks_like_json(text))):
        return Layout(partial(_read_json, text, suffix, corpus))
    check_line_lengths(text, corpus.source)
    if text.lstrip().startswith("<?xml"):
        raise corpus.error("line 1", "this is XML, which is not read. Export it as JSON, CSV or plain text.")
    whole = split_lines(text)
    lines = whole if suffix in TABLES else books.without_frame(whole, corpus)
    as_lines = plain.read_lines if corpus.kind == "text" else plain.read_turns
    if wanted and wanted != "table":
        if corpus.kind != "text" and wanted == "prose" and not corpus.speaker:
            raise corpus.error("as prose", "prose has no pairs. Use it as style text, or leave out --layout.")
        lines = printed.without_margins(lines, corpus) if wanted in _BY_NAME else lines
        return Layout(partial(_BY_NAME.get(wanted, as_lines), lines, corpus), lines if wanted == "aligned" else None)

    if corpus.takes_conversations and not wanted and suffix not in TABLES and chat_logs.known_log(lines):
        return Layout(partial(chat_logs.read_log, lines, corpus))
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
            return Layout(partial(scripts.read_script, printed.without_margins(lines, corpus), corpus))
        is_book = lines is not whole or books.is_story(lines)
        if corpus.kind == "text":
            lines = printed.without_verse_numbers(printed.without_margins(lines, corpus), corpus)
        if is_book or ((corpus.kind == "text" or corpus.speaker) and (corpus.reading.prose or books.is_prose(lines))):
            return _book(lines, corpus)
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
    if suffix not in TABLES and chat_logs.is_log(lines):
        return chat_logs.read_log
    return dialogue_corpora.reader_of(lines)


def _is_regular(text: str, separator: str | None) -> bool:
    """Commas in sentences do not come equally often in each line, and a space follows them."""
    rows = sample_rows(text, separator or "\t")
    widths = Counter(len(cells) for cells in rows if len(cells) > 1 and not cells[1].startswith(" "))
    return max(widths.values(), default=0) >= max(0.8 * len(rows), 1)


def _read_json(text: str, suffix: str, corpus: Corpus) -> None:
    if json_text.is_json_lines(text, suffix):
        corpus.layout, items = "JSON Lines", list(json_text.json_lines(text, corpus.source))
        if is_teacher_file(items):
            return read_teacher_file(items, corpus)
        document = items[0][1] if len(items) == 1 else None
    else:
        corpus.layout, document = "JSON", json_text.parse_json(text, corpus.source)
        items = [("the file", document)]
    if card := card_in(document):
        read_card(card, corpus)
    else:
        read_items(items_of(document, corpus) if corpus.layout == "JSON" else items, corpus)
    return count_unread(items, corpus)


def _read_table(text: str, separator: str, corpus: Corpus) -> None:
    corpus.layout = f"{SEPARATORS.get(separator, separator)}-separated"
    read_table(read_rows(text, separator, corpus.source), corpus)
