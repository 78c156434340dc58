"""Records in memory -> a file, so that they are read, checked and stored like any other corpus."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from data_pipeline.corpora import is_path
from data_pipeline.errors import UserError
from data_pipeline.readers.layouts import SUFFIXES
from data_pipeline.storage import cache_folder, write_text

RECORDS = ".records.jsonl"  # Such a file is named after its content, and a run keeps a copy of it.
Given = str | os.PathLike[str] | Iterable[Any]  # A name, a path, several paths, or records.


class Names(list[str]):
    """Names of files or corpora, which are never taken for lines of text."""


def as_names(given: Given | None) -> Names:
    """Returns the corpus as a config names it."""
    items = listed(given)
    if not items and not isinstance(given, list | tuple | None):
        raise UserError(f"This {type(given).__name__} gives no records. An iterator can be read only once.")
    if not items or isinstance(given, Names | str) or are_files(items):
        return Names(map(str, items))
    text = as_json_lines(items)
    letters = hashlib.sha256(text.encode()).hexdigest()[:20].translate(str.maketrans("0123456789", "ghijklmnop"))
    (folder := cache_folder("records")).chmod(0o700)  # Secrets are left out only when this file is read.
    write_text(path := folder / f"mine.{letters}{RECORDS}", text)
    return Names([str(path)])


def listed(given: Given | None) -> list[Any]:
    if given is None or isinstance(given, str | os.PathLike):
        return [] if given is None else [given]
    if hasattr(given, "to_dict") and hasattr(given, "iterrows"):  # Iterating a DataFrame gives its columns' names.
        table: Any = given
        is_named = any(isinstance(name, str) for name in table.columns)
        return list(table.to_dict("records") if is_named else table.itertuples(index=False, name=None))
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise UserError(f"A {type(given).__name__} is no list of records. Give a list, or one split of a data set.")
    return list(given)


def are_files(items: list[Any]) -> bool:
    """Half is enough, so that one mistyped name is an error and does not turn the others into text."""

    def is_file(item: object) -> bool:
        if not isinstance(item, str):
            return isinstance(item, os.PathLike)
        return not is_path(item) or item.lower().endswith((*SUFFIXES, ".gz", ".zip")) or os.path.exists(item)  # noqa: PTH110

    is_one_name = len(items) == 1 and isinstance(items[0], str) and " " not in items[0]
    return is_one_name or 2 * sum(map(is_file, items)) >= len(items)


def as_json_lines(items: list[Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes | os.PathLike):
            raise UserError(f"The records hold {str(value)[:60]}, which is no text. Give strings, or only files.")
        return dict(value) if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else str(value)

    def record(item: Any) -> Any:
        """A list may be a conversation of any length, but a tuple is one row of a table."""
        if isinstance(item, tuple) and hasattr(item, "_asdict"):
            return item._asdict()
        return dict(enumerate(item, 1)) if isinstance(item, tuple) and len(item) > 2 else item

    return "".join(json.dumps(record(item), default=plain) + "\n" for item in items)


def kept_in(folder: Path, name: Any) -> Any:
    """The copy that a run's folder has of a corpus from memory. Any other name is returned as it is."""
    is_kept = isinstance(name, str) and name.endswith(RECORDS) and (folder / Path(name).name).is_file()
    return str((folder / Path(name).name).absolute()) if is_kept else name
