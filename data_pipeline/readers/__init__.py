"""A user's files -> records. The format is told from the name and the content."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.files import check_line_lengths, read_text, split_lines
from data_pipeline.readers import objects, plain, tfds
from data_pipeline.readers.delimited import SEPARATORS, guess_separator, read_rows
from data_pipeline.readers.table import is_header, read_table
from data_pipeline.records import FIELDS, Corpus, Kind


def read_files(names: Sequence[str], kind: Kind, style_names: tuple[str, ...] = ()) -> Corpus:
    corpus = Corpus(kind, " and ".join(names), style_names)
    if len(names) > 1:
        read_aligned([Path(name) for name in names], corpus)
    elif names[0].startswith(tfds.PREFIX):
        tfds.read_tfds(names[0], corpus)
    else:
        _read_file(Path(names[0]), corpus)
    return require_records(corpus)


def require_records(corpus: Corpus) -> Corpus:
    if not corpus.records:
        reasons = "".join(f" Left out: {reason} ({where})." for reason, where in corpus.first_left_out.items())
        raise UserError(f"{corpus.source} holds no records.{reasons} Each needs: {', '.join(FIELDS[corpus.kind])}.")
    return corpus


def read_aligned(paths: Sequence[Path], corpus: Corpus) -> None:
    if len(FIELDS[corpus.kind]) != len(paths):
        raise UserError(f"Two line-aligned files make dialogue or transfer pairs. Give one file for {corpus.kind}.")
    corpus.layout = "two line-aligned files"
    first, second = (split_lines(read_text(path).rstrip()) for path in paths)
    if len(first) != len(second):
        raise UserError(
            f"{paths[0]} has {len(first)} lines and {paths[1]} has {len(second)}, so line "
            f"{min(len(first), len(second)) + 1} has no partner. Line n of one must pair with line n of the other."
        )
    for number, pair in enumerate(zip(first, second, strict=True), 1):
        if "".join(pair).strip():
            corpus.add(pair, f"line {number}")


def _read_file(path: Path, corpus: Corpus) -> None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    text = read_text(path, long_lines=True)
    if not text.strip():
        return None
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and objects.looks_like_json(text)):
        return objects.read_json(text, corpus, lines=suffix != ".json" and not text.lstrip().startswith("[{"))
    check_line_lengths(text, path)
    lines = split_lines(text)
    if corpus.kind == "dialogue" and plain.is_dialogpt_format(lines):
        return plain.read_dialogpt_format(lines, corpus)

    separator, certain = guess_separator(text, partial(is_header, corpus=corpus))
    is_table = suffix in (".csv", ".tsv")
    if corpus.kind == "text" and not (certain and (is_table or separator == "\t")):
        inner_tabs = sum("\t" in line.strip() for line in lines[:200]) > sum(map(bool, lines[:200])) / 2
        if not is_table and not inner_tabs:
            return plain.read_texts(lines, corpus)
        numbered = all(line[:1].isdigit() for line in lines[:200] if line)
        separator = separator if numbered else "\t"  # One column, in which a comma is just a comma.
    elif corpus.kind == "dialogue" and not (is_table or certain or "\t" in text):
        return plain.read_turns(lines, corpus)
    separator = separator or ("," if suffix == ".csv" else "\t")
    corpus.layout = f"{SEPARATORS.get(separator, separator)}-separated"
    return read_table(read_rows(text, separator, corpus.source), corpus)
