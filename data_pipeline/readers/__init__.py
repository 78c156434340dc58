"""A user's files -> records."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.files import read_text, split_lines
from data_pipeline.private import secret_in
from data_pipeline.readers import dialogue_corpora, tfds
from data_pipeline.readers.archives import archive_kind, unpacked
from data_pipeline.readers.folders import NO_CORPUS, files_of, may_be_data, speakers_in
from data_pipeline.readers.layouts import SUFFIXES, Layout, layout_of
from data_pipeline.readers.markup import settle_markup
from data_pipeline.records import FIELDS, Corpus, Kind, Speaker
from data_pipeline.spec import Reading

SPEAKERS_LISTED = 30
_IN_A_TABLE = "It names none. In a table, give --columns speaker=A,text=B."
_IN_PROSE = "None was found: that takes English tags such as “said Jane”. Leave the speaker out, to take all speech."
_CHAT_NAME = re.compile(r"(?<![a-z])(?:chats?|whatsapp|telegram|discord|messages|sms)(?![a-z])", re.IGNORECASE)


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
        with ExitStack() as stack:
            _read_named(names, corpus, stack)
    if speaker and not corpus.has_speaker(speaker.name):
        listed = describe_speakers(corpus)
        raise UserError(
            f"{corpus.source} has no speaker {speaker.name!r}. "
            + (f"Choose one of: {listed}." if listed else _IN_PROSE if "prose" in corpus.layout else _IN_A_TABLE)
        )
    settle_markup(corpus)
    return require_records(corpus)


def _read_named(names: Sequence[str], corpus: Corpus, stack: ExitStack) -> None:
    """A zip file is read as the folder that it unpacks to."""
    shown: dict[Path, str] = {}
    for name in names:
        if Path(name).is_dir() or archive_kind(Path(name)) != ".zip":
            shown[Path(name)] = name
            continue
        folder, others = stack.enter_context(unpacked(Path(name), may_be_data))
        shown[folder] = name
        if not any(folder.iterdir()):
            raise UserError(f"{name} holds no corpus. It needs files that end in {', '.join(SUFFIXES)}.")
        for other in others:
            corpus.skip(NO_CORPUS, f"{name}/{other}")

    def name_of(path: Path) -> str:
        folder = next((folder for folder in path.parents if folder in shown), None)
        return str(Path(shown[folder], path.relative_to(folder)) if folder else path)

    try:
        paths, rest = files_of(list(map(str, shown)), corpus.kind)
        for reason, path in rest:
            corpus.skip(reason, name_of(path))
        for path in list(paths):
            if (speakers := speakers_in(path)) is not None:
                corpus.names.update(speakers)
                paths.remove(path)
        named = [*paths, *(Path(name) for folder, name in shown.items() if str(folder) != str(Path(name)))]
        corpus.chats.update(name_of(path) for path in named if _CHAT_NAME.search(path.stem) or secret_in(path.stem))
        is_two = len(names) == 2 == len(FIELDS[corpus.kind])
        if not (is_two and all(map(Path.is_dir, shown)) and _read_aligned_folders(list(shown), corpus)):
            _read_paths({path: name_of(path) for path in paths}, corpus, may_align=is_two and len(paths) == 2)
    except UserError as error:
        message = str(error)
        for folder, name in shown.items():
            message = message.replace(str(folder), name) if folder.is_absolute() else message
        raise UserError(message) from error


def _read_aligned_folders(folders: list[Path], corpus: Corpus) -> bool:
    """The files of one pair with those of the other, in order. Returns whether they were read so."""
    first, second = (files_of([str(folder)], corpus.kind)[0] for folder in folders)
    wanted = corpus.reading.layout
    if wanted not in (None, "aligned") or len(first + second) == 2:
        return False
    parts = (replace(corpus, source=str(path), left_out=Counter(), first_left_out={}) for path in first + second)
    lines = [layout_of(path, part).lines for path, part in zip(first + second, parts, strict=True)]
    counts = [len(own or ()) for own in lines]
    if not wanted and (None in lines or (corpus.kind == "dialogue" and counts[: len(first)] != counts[len(first) :])):
        return False
    if len(first) != len(second):
        raise UserError(
            f"{folders[0]} has {len(first)} files and {folders[1]} has {len(second)}. Each needs a partner."
        )
    names = [{path.name for path in paths} for paths in (first, second)]
    if names[0] & names[1] and (alone := names[0] ^ names[1]):
        raise UserError(f"Only one of {corpus.source} has {min(alone)}. Give each file a partner of the same name.")
    if not wanted and corpus.kind == "dialogue":
        raise UserError(
            f"The files of {corpus.source} have equally many lines. If those pair up, give --layout aligned. "
            "If each holds a conversation, give --layout lines."
        )
    for pair in zip(first, second, strict=True):
        read_aligned(pair, corpus)
    corpus.layout = f"two folders of {len(first)} line-aligned files, such as {first[0].name} with {second[0].name}"
    return True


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


def _read_paths(sources: dict[Path, str], corpus: Corpus, may_align: bool) -> None:
    paths = list(sources)
    if corpus.reading.layout == "aligned" and not may_align:
        raise UserError("--layout aligned is for two files, of dialogue or of transfer pairs. Leave it out.")
    if len(cornell := [path for path in paths if path.stem in ("movie_lines", "movie_conversations")]) == 2:
        lines = [line for path in cornell for line in split_lines(read_text(path))]
        if read := dialogue_corpora.reader_of(lines):
            for path in (path for path in paths if path not in cornell):
                corpus.skip(NO_CORPUS, sources[path])
            return read(lines, corpus)
    # The parts share the corpus's records and counts, and differ in the name that an error gives.
    parts = [replace(corpus, source=sources[path], first_left_out={}) for path in paths]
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
