"""The corpora that are known by name, in the layouts that their makers ship."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from data_pipeline.buckets import address_of, folder_for
from data_pipeline.chitchat import dataset_path, keep_on_topic, read_chitchat
from data_pipeline.downloads import DOWNLOADS, download
from data_pipeline.errors import UserError
from data_pipeline.files import read_text, split_lines
from data_pipeline.prepared import RewriteCase
from data_pipeline.readers import describe_speakers, files_of, read_aligned, read_files, require_records
from data_pipeline.readers.tfds import PREFIX as TFDS_PREFIX
from data_pipeline.records import FIELDS, Corpus, Kind, Speaker
from data_pipeline.spec import DataSpec, Reading
from data_pipeline.text import restore

SAMPLE = Path(__file__).with_name("sample")
GYAFC_DOMAINS = ("GYAFC_Corpus/Entertainment_Music", "GYAFC_Corpus/Family_Relationships")
ASSISTANTS = ("assistant", "gpt", "bot", "model")
RewriteCases = tuple[list[RewriteCase], list[RewriteCase]]

# name -> kind -> its files in a data folder
FILES: dict[str, dict[Kind, list[str]]] = {
    "tcfc": {
        "dialogue": ["tcfc/tcfc_informal_dialogue_300k_url_filtered.txt"],
        "text": ["tcfc/tcfc_formal_500k.txt"],
        "test": ["tcfc/tcfc_valid_1k.txt"],
    },
    "gyafc": {"transfer": [f"{d}/train/{side}" for d in GYAFC_DOMAINS for side in ("informal", "formal")]},
    "shakespeare": {
        "transfer": [
            f"shakespeare/{s}.{side}.nltktok" for s in ("train", "valid", "test") for side in ("modern", "original")
        ]
    },
    "sdgc": {"test": ["sdgc/SDGC_1000_test.txt"]},
    "chitchat": {"dialogue": []},
    "chitchat_on_topic": {"dialogue": []},
    "sample": {"dialogue": [], "transfer": [], "test": []},
}
WHERE_TO_GET = {
    "tcfc": "TCFC: follow the download link at https://github.com/silverriver/Stylized_Dialog",
    "gyafc": "GYAFC: ask its authors, as described at https://github.com/raosudha89/GYAFC-corpus",
}


@dataclass(frozen=True)
class Source:
    """A corpus that has been found but not yet read."""

    name: str
    files: list[Path]  # Its identity. Empty for TFDS.
    read: Callable[[], Corpus]
    read_validation: Callable[[], Corpus] | None = None  # Where the makers hold some out.
    read_rewrite_test: Callable[[], RewriteCases] = lambda: ([], [])
    options: str = ""  # All else that shapes its records.
    own: bool = False  # A user's files, and no corpus that is known by name.


def sources_of(spec: DataSpec) -> dict[Kind, tuple[str, ...]]:
    every: dict[Kind, tuple[str, ...]] = {
        "dialogue": spec.dialogue,
        "transfer": spec.transfer,
        "text": speaker_files(spec)
        if spec.speaker
        else spec.style_text or (() if spec.transfer else spec.styled_dialogue),
        "test": spec.test,
    }
    return {kind: names for kind, names in every.items() if names}


def is_path(name: str) -> bool:
    return name not in FILES and not name.startswith(TFDS_PREFIX)


def wanted_files(spec: DataSpec, data_dir: Path) -> list[tuple[str, Path]]:
    """(corpus, file) for all that the spec looks for in the data folder."""
    named = [(names[0], kind) for kind, names in sources_of(spec).items() if kind in FILES.get(names[0], {})]
    return [(name, path) for name, kind in named for path in _paths(name, kind, data_dir)]


def describe_missing(spec: DataSpec, data_dir: Path) -> str | None:
    """The files that are missing and cannot be downloaded, and where to get them."""
    missing = [
        (name, path) for name, path in wanted_files(spec, data_dir) if name in WHERE_TO_GET and not path.is_file()
    ]
    if not missing:
        return None
    lines = [f"  {path}" for _, path in missing] + sorted({WHERE_TO_GET[name] for name, _ in missing})
    return "\n".join(["This run needs these files, which no program can download:", *lines])


def locate_in(spec: DataSpec, kind: Kind, data_dir: Path) -> Source:
    """With `spec.speaker`, the style text is that speaker's, and dialogue from the same files is the others'."""
    names, speaker = sources_of(spec)[kind], None
    if kind == "text" and names == spec.styled_dialogue and not spec.style_text:
        return Source(" and ".join(names), [], partial(_styled_lines, spec, data_dir), own=True)
    if spec.speaker and kind in ("text", "dialogue") and names == speaker_files(spec):
        speaker = Speaker(spec.speaker, others=kind == "dialogue")
    return locate(names, kind, data_dir, spec.styles, _reading(spec, kind), speaker, spec.private == "drop")


def locate_replies(spec: DataSpec, data_dir: Path) -> Source:
    """The pairs whose reply is `spec.speaker`'s."""
    speaker, reading = Speaker(spec.speaker or ""), _reading(spec, "text")
    return locate(speaker_files(spec), "dialogue", data_dir, spec.styles, reading, speaker, spec.private == "drop")


def read_styled(names: Sequence[str], spec: DataSpec, data_dir: Path, kind: Kind = "dialogue") -> Corpus:
    """Where the turns name who speaks, only one of them has the style: `spec.speaker`, or else the assistant."""

    def read(speaker: Speaker | None) -> Corpus:
        how = spec.reading.styled_dialogue, speaker, spec.private == "drop"
        return locate(names, kind, data_dir, spec.styles, *how).read()

    if not (corpus := read(None)).speakers.total():
        return corpus
    if speaker := next(filter(corpus.has_speaker, filter(None, (spec.speaker, *ASSISTANTS))), None):
        return read(Speaker(speaker))
    if len(corpus.speakers) > 1:
        raise UserError(
            f"{corpus.source} has several speakers: {describe_speakers(corpus)}. Say who has the style, with --speaker."
        )
    return corpus


def _styled_lines(spec: DataSpec, data_dir: Path) -> Corpus:
    """The style text of a run that has only styled dialogue. A teacher's file holds real lines too."""
    corpus = read_styled(spec.styled_dialogue, spec, data_dir)
    if corpus.left_out["transfer pair"]:
        return read_styled(spec.styled_dialogue, spec, data_dir, "text")
    replies = [record[1:] for record in corpus.records]
    return replace(corpus, kind="text", records=replies, conversations=[-1] * len(replies))


def is_from_a_chat(spec: DataSpec, data_dir: Path) -> bool:
    """Whether the target style comes from a chat. It is taken to, if its files cannot be read."""
    kinds = [kind for kind, names in sources_of(spec).items() if kind in ("text", "transfer") and is_path(names[-1])]
    whole = spec.model_copy(update={"private": "keep"})
    try:
        return any(locate_in(whole, kind, data_dir).read().chats for kind in kinds)
    except UserError:
        return True


def speaker_files(spec: DataSpec) -> tuple[str, ...]:
    return spec.style_text or (not any(map(is_path, spec.dialogue)) and spec.styled_dialogue) or spec.dialogue


def _reading(spec: DataSpec, kind: Kind) -> Reading:
    own = "style_text" if spec.style_text else "dialogue"
    return getattr(spec.reading, own if kind == "text" else kind)


def locate(
    names: Sequence[str],
    kind: Kind,
    data_dir: Path,
    style_names: tuple[str, ...] = (),
    reading: Reading | None = None,
    speaker: Speaker | None = None,
    drops_private: bool = False,
) -> Source:
    """Records are dropped as private only from a user's own files, and never from a test, which nothing learns."""
    names = [_fetched(name) if is_path(name) and ":" in name else name for name in names]
    name = names[0]
    if len(names) > 1 or name not in FILES:
        files = [] if name.startswith(TFDS_PREFIX) else files_of(names, kind)[0]
        if len(names) == 1 and Path(name).name in [Path(file).name for file in FILES["tcfc"].get(kind, [])]:
            return Source(name, files, partial(_read_labelled, files[0], kind))
        how = reading, speaker, drops_private and is_path(name) and kind != "test"
        read = partial(read_files, names, kind, style_names, *how)
        return Source(" and ".join(names), files, read, options=repr((len(names), *how)), own=is_path(name))
    if speaker:
        raise UserError(f"The corpus `{name}` names no speakers. Give --speaker a script or a chat as --style-text.")
    if kind not in FILES[name]:
        raise UserError(f"The corpus `{name}` has no {kind} part. For a file of that name, write ./{name}.")
    if name == "chitchat":
        return Source(name, [dataset_path()], _read_chitchat)
    if name == "chitchat_on_topic":
        return Source(name, [dataset_path()], lambda: keep_on_topic(_read_chitchat()))
    if name == "sample":
        path = SAMPLE / f"{kind}.tsv"
        validation = partial(read_files, [str(SAMPLE / "validation.tsv")], kind) if kind == "test" else None
        return Source(name, [path], partial(read_files, [str(path)], kind), validation)

    files = obtain(name, _paths(name, kind, data_dir))
    if name == "shakespeare":
        train, validation, test = (partial(_read_pairs, name, files[start : start + 2]) for start in (0, 2, 4))
        return Source(name, files, train, validation, lambda: _both_ways(test()))
    if name == "gyafc":
        return Source(name, files, partial(_read_pairs, name, files), None, partial(_read_gyafc_test, data_dir))
    return Source(name, files, partial(_read_labelled, files[0], kind))


def _fetched(name: str) -> str:
    path = folder_for(name, "a corpus")
    if address_of(name) and not path.exists():
        raise UserError(f"There is nothing at {name}. Check the address.")
    return str(path)


def obtain(name: str, files: list[Path]) -> list[Path]:
    """A corpus's `files` in the data folder, or their downloaded copies if none is there."""
    if name in DOWNLOADS and not any(path.is_file() for path in files):
        folder = download(name)
        files = [folder / path.name for path in files]
    if missing := [path for path in files if not path.is_file()]:
        advice = WHERE_TO_GET.get(name, f"Add it, or remove {files[0].parent} to have the corpus downloaded.")
        raise UserError(f"{missing[0]} is missing.\n{advice}")
    return files


def _paths(name: str, kind: Kind, data_dir: Path) -> list[Path]:
    paths = [data_dir / file for file in FILES[name][kind]]
    return [data_dir / path.name if name == "tcfc" and (data_dir / path.name).is_file() else path for path in paths]


def _read_chitchat() -> Corpus:
    corpus = Corpus("dialogue", "chitchat")
    read_chitchat(dataset_path(), corpus)
    return corpus


def _read_labelled(path: Path, kind: Kind) -> Corpus:
    """TCFC's and SDGC's `style<TAB>post<TAB>reply`, with no header and no quoting."""
    corpus = Corpus(kind, str(path), layout="style, context and reply, tab-separated")
    for number, line in enumerate(split_lines(read_text(path)), 1):
        cells = line.split("\t")
        if len(cells) == 3:
            corpus.add(cells[-len(FIELDS[kind]) :], f"line {number}")
        elif line.strip():
            corpus.skip("not three columns", f"line {number}")
    return require_records(corpus)


def _read_pairs(name: str, files: list[Path]) -> Corpus:
    corpus = Corpus("transfer", name)
    for start in range(0, len(files), 2):
        read_aligned(files[start : start + 2], corpus)
    return require_records(corpus)


def _both_ways(pairs: Corpus) -> RewriteCases:
    return [RewriteCase(s1, (s0,)) for s0, s1 in pairs.records], [RewriteCase(s0, (s1,)) for s0, s1 in pairs.records]


def _read_gyafc_test(data_dir: Path) -> RewriteCases:
    """In `test/`, each side has four references of its own, and the two sides are not aligned."""
    cases: RewriteCases = ([], [])
    for folder in (data_dir / domain / "test" for domain in GYAFC_DOMAINS):
        for style, (source, target) in enumerate((("formal", "informal"), ("informal", "formal"))):
            if references := sorted(folder.glob(f"{target}.ref[0-9]")):
                columns = [split_lines(read_text(path)) for path in (folder / source, *references)]
                if len({len(column) for column in columns}) > 1:
                    raise UserError(f"{folder / source} and its references differ in length. Unpack GYAFC again.")
                rows = ([restore(text) for text in row] for row in zip(*columns, strict=True))
                cases[style].extend(RewriteCase(row[0], tuple(row[1:])) for row in rows)
    return cases
