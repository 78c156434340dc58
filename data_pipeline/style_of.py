"""`--style-of NAME=FILE`, as the settings that it stands for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_pipeline.corpora import locate
from data_pipeline.errors import UserError
from data_pipeline.in_memory import Given, Names, as_names

StylesOf = Mapping[str, Given] | Sequence[str]  # By name, or as NAME=FILE.


def style_settings(given: StylesOf, first_is_taken: bool, data_dir: Path) -> dict[str, Any]:
    """One name may come several times, with more files or with both text and pairs."""
    styles: dict[str, dict[str, Names]] = {}
    for name, files in given.items() if isinstance(given, Mapping) else map(_parsed, given):
        names = as_names(files)
        styles.setdefault(name, {}).setdefault(_role(names, data_dir), Names()).extend(names)
    more, settings = [{"name": name, **files} for name, files in styles.items()], dict[str, Any]()
    if not first_is_taken:
        first = more.pop(0)
        settings = {"data.styles": ["everyday", first.pop("name")]} | {f"data.{role}": v for role, v in first.items()}
    return settings | ({"data.more_styles": more} if more else {})


def _parsed(option: str) -> tuple[str, str]:
    name, _, file = option.partition("=")
    if not (name and file):
        raise UserError(f"--style-of needs NAME=FILE, such as pirate=pirate.txt, not {option!r}.")
    return name, file


def _role(names: Names, data_dir: Path) -> str:
    """What cannot be read as pairs is read as text, which then says what is wrong with it."""
    if not names:
        raise UserError("A style has no text. Give it a file or some records.")
    try:
        locate(names, "transfer", data_dir).read()
    except UserError:
        return "style_text"
    return "transfer"
