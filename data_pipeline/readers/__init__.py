"""A user's files -> records."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.files import read_text, split_lines
from data_pipeline.private import secret_in
from data_pipeline.readers import dialogue_corpora, tfds
from data_pipeline.readers.layouts import SUFFIXES, Layout, layout_of, suffix_of
from data_pipeline.readers.markup import settle_markup
from data_pipeline.records import FIELDS, Corpus, Kind, Speaker
from data_pipeline.spec import Reading

SPEAKERS_LISTED = 30
_NOT_DATA = re.compile(
    r"(?:readme|licen[cs]e|dataset_infos?|dataset_dict|state|dialogues_(?:act|emotion|topic)\w*)\.", re.IGNORECASE
)
_CHAT_NAME = re.compile(r"(?<![a-z])(?:chats?|whatsapp|telegram|discord|messages|sms)(?![a-z])", re.IGNORECASE)
_SPLIT = re.compile(r"(?:^|[/_.-])(train|test|valid|validation|dev)(?=[/_.\d-])")


def read_files(
    names: Sequence[str],
    kind: Kind,
    style_names: tuple[str, ...] = (),
    reading: Reading | None = None,
    speaker: Speaker | None = None,
    drops_private: bool = False,
) -> Corpus:
    corpus = Corpus(kind, " and ".join(names), style_names, reading or Reading(), speaker, drops_private)
    if len(names) == 1 and names[0].startswith(tfds.PREFIX):
        tfds.read_tfds(names[0], corpus)
    else:
        paths, others = files_of(names, kind)
        for reason, path in others:
            corpus.skip(reason, str(path))
        corpus.chats.update(str(path) for path in paths if _CHAT_NAME.search(path.stem) or secret_in(path.stem))
        _read_paths(paths, corpus, may_align=len(paths) == len(names) == 2 == len(FIELDS[kind]))
    if speaker and not corpus.has_speaker(speaker.name):
        listed = describe_speakers(corpus)
        raise UserError(
            f"{corpus.source} has no speaker {speaker.name!r}. "
            + (f"Choose one of: {listed}." if listed else "It names none. In a table, give --columns speaker=A,text=B.")
        )
    settle_markup(corpus)
    return require_records(corpus)


def files_of(names: Sequence[str], kind: Kind) -> tuple[list[Path], list[tuple[str, Path]]]:
    """The files to read, with a folder's in natural order, and the folders' other files, each with the reason."""
    paths, others = [], []
    for named in map(Path, names):
        if not named.is_dir():
            paths.append(named)
            continue
        inside = {str(path.relative_to(named)).lower(): path for path in named.rglob("*") if path.is_file()}
        splits = {name: found[1] for name in inside if (found := _SPLIT.search(name))}
        own, before = "test" if kind == "test" else "train", len(paths)
        for name in sorted(inside, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(12), name)):
            path = inside[name]
            if re.search(r"(?:^|/)\.", name) or suffix_of(path) not in SUFFIXES or _NOT_DATA.match(path.name):
                others.append(("file that is no corpus", path))
            elif own in splits.values() and splits.get(name, own) != own:
                others.append(("file of another split", path))
            else:
                paths.append(path)
        if len(paths) == before:
            raise UserError(f"The folder {named} holds no corpus. It needs files that end in {', '.join(SUFFIXES)}.")
    return paths, others


def describe_speakers(corpus: Corpus) -> str:
    listed = ", ".join(f"{name[:40]} ({count:,})" for name, count in corpus.speakers.most_common(SPEAKERS_LISTED))
    return listed + (
        f" and {len(corpus.speakers) - SPEAKERS_LISTED:,} more" if len(corpus.speakers) > SPEAKERS_LISTED else ""
    )


def require_records(corpus: Corpus) -> Corpus:
    if not corpus.records:
        reasons = "".join(f" Left out: {reason} ({where})." for reason, where in corpus.first_left_out.items())
        raise UserError(f"{corpus.source} holds no records.{reasons} Each needs: {', '.join(FIELDS[corpus.kind])}.")
    return corpus


def read_aligned(paths: Sequence[Path], corpus: Corpus) -> None:
    corpus.layout = "two line-aligned files"
    first, second = (split_lines(read_text(path).rstrip()) for path in paths)
    if len(first) != len(second):
        raise UserError(
            f"{paths[0]} has {len(first)} lines and {paths[1]} has {len(second)}, so line "
            f"{min(len(first), len(second)) + 1} has no partner. Line n of one must pair with line n of the other."
            + (
                " If each file holds conversations of its own, give --layout lines."
                if corpus.kind == "dialogue"
                else ""
            )
        )
    for number, pair in enumerate(zip(first, second, strict=True), 1):
        if "".join(pair).strip():
            corpus.add(pair, f"line {number}")


def _read_paths(paths: list[Path], corpus: Corpus, may_align: bool) -> None:
    if corpus.reading.layout == "aligned" and not may_align:
        raise UserError("--layout aligned is for two files, of dialogue or of transfer pairs. Leave it out.")
    if len(cornell := [path for path in paths if path.stem in ("movie_lines", "movie_conversations")]) == 2:
        lines = [line for path in cornell for line in split_lines(read_text(path))]
        if read := dialogue_corpora.reader_of(lines):
            for path in (path for path in paths if path not in cornell):
                corpus.skip("file that is no corpus", str(path))
            return read(lines, corpus)
    # The parts share the corpus's records and counts, and differ in the name that an error gives.
    parts = [replace(corpus, source=str(path), first_left_out={}) for path in paths]
    layouts: Iterable[Layout] = map(layout_of, paths, parts)  # Lazy, so that one file's text is held at a time.
    if may_align:
        layouts = list(layouts)
        if all(layout.lines is not None for layout in layouts):
            return read_aligned(paths, corpus)
        if any(layout.lines is not None for layout in layouts):
            raise UserError(
                f"Only one of {corpus.source} is plain lines. Give --layout aligned if line n of one pairs with "
                "line n of the other. If each is a corpus of its own, put both into a folder and name that."
            )
    elif len(paths) == len(FIELDS[corpus.kind]) == 2 and not corpus.reading.layout:  # Those of a folder.
        first, second = layouts = list(layouts)
        if first.lines and second.lines and len(first.lines) == len(second.lines) and all(first.lines):
            raise UserError(
                f"{paths[0]} and {paths[1]} have equally many lines. If those pair up, name the two files in order. "
                "If each holds a conversation, give --layout lines."
            )
    for part, layout in zip(parts, layouts, strict=True):
        layout.read()
        part.layout += f"; read as {layout.encoding}" if layout.encoding else ""
        for reason, where in part.first_left_out.items():
            corpus.first_left_out.setdefault(reason, f"{Path(part.source).name}, {where}" if parts[1:] else where)
    described = list(dict.fromkeys(part.layout for part in parts if part.layout))
    corpus.layout = (
        (f"{len(paths)} files: " if len(paths) > 1 else "")
        + " | ".join(described[:5])
        + (" | …" if described[5:] else "")
    )
    return None
