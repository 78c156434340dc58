"""Which files of a folder are its corpus."""

import re
from collections.abc import Sequence
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.files import read_text
from data_pipeline.readers.exports import search
from data_pipeline.readers.json_text import parse_json
from data_pipeline.readers.layouts import DOCUMENTS, SUFFIXES, suffix_of
from data_pipeline.records import Kind

NO_CORPUS = "file that is no corpus"
# An export's folder is known by some of its files. The pattern finds those that hold its messages.
_EXPORTS = {
    ("users.json", "channels.json"): r"[^/]+/\d{4}-\d\d-\d\d\.json|users\.json",  # Slack
    ("utterances.jsonl", "index.json"): r"utterances\.jsonl",  # ConvoKit
    ("conversations.json", "user.json"): r"conversations\.json",  # ChatGPT
    ("conversations.json", "chat.html"): r"conversations\.json",
    ("conversations.json", "users.json"): r"conversations\.json",  # Claude
    ("data/manifest.js",): r"data/tweets?(?:-part\d+)?\.js",  # X
}
_NOT_DATA = re.compile(
    r"(?:readme|licen[cs]e|dataset_infos?|dataset_dict|state|dialogues_(?:act|emotion|topic)\w*)\.|"
    r"(?:metadata|manifest|package)\.json$|_?(?:config|toc|quarto|mkdocs)\.ya?ml$",
    re.IGNORECASE,
)
_ALIGNED = (".aligned", ".nltktok", ".src", ".tgt", ".source", ".target")  # They count where there is nothing else.
_SPLIT = re.compile(r"(?:^|[/_.-])(train|test|valid|validation|dev)(?=[/_.\d-])")


def files_of(names: Sequence[str], kind: Kind) -> tuple[list[Path], list[tuple[str, Path]]]:
    """The files to read, with a folder's in natural order, and the folders' other files, each with the reason."""
    paths, others = [], []
    for named in map(Path, names):
        if not named.is_dir():
            paths.append(named)
            continue
        inside = {path.relative_to(named).as_posix().lower(): path for path in named.rglob("*") if path.is_file()}
        data = _data_among(inside)
        splits = {name: found[1] for name in data if (found := _SPLIT.search(name)) and not name.endswith(DOCUMENTS)}
        own, before = "test" if kind == "test" else "train", len(paths)
        has_own = own in splits.values()
        for name in sorted(inside, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(12), name)):
            if name not in data:
                others.append((NO_CORPUS, inside[name]))
            elif has_own and splits.get(name, own) != own:
                others.append(("file of another split", inside[name]))
            else:
                paths.append(inside[name])
        if len(paths) == before:
            raise UserError(f"The folder {named} holds no corpus. It needs files that end in {', '.join(SUFFIXES)}.")
    return paths, others


def may_be_data(path: Path) -> bool:
    return suffix_of(path) in (*SUFFIXES, *_ALIGNED, ".js")


def speakers_in(path: Path) -> dict[str, str] | None:
    """Slack's names by id. None for any other file."""
    if path.name != "users.json" or not path.with_name("channels.json").is_file():
        return None
    listed = search("[].[id, real_name || profile.real_name || name]", parse_json(read_text(path, True), str(path)))
    return {str(number): str(name) for number, name in listed or () if name}


def _data_among(inside: dict[str, Path]) -> set[str]:
    data = {
        name
        for name, path in inside.items()
        if suffix_of(path) in SUFFIXES and not (re.search(r"(?:^|/)\.", name) or _NOT_DATA.match(path.name))
    }
    for (first, *signs), pattern in _EXPORTS.items():
        for root in (name.removesuffix(first) for name in inside if f"/{name}".endswith(f"/{first}")):
            if all(root + sign in inside for sign in signs):
                own = {name for name in inside if name.startswith(root)}
                data = (data - own) | {name for name in own if re.fullmatch(pattern, name.removeprefix(root))}
    # Beside tables or JSON, a page or a note is documentation.
    if any(suffix_of(inside[name]) not in (*DOCUMENTS, ".txt") for name in data):
        data = {name for name in data if suffix_of(inside[name]) not in DOCUMENTS}
    return data or {name for name in inside if name.endswith(_ALIGNED) and not re.search(r"(?:^|/)\.", name)}
