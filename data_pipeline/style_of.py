"""`--style-of NAME=FILE`, as the settings that it stands for."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from data_pipeline.corpora import locate
from data_pipeline.errors import UserError
from data_pipeline.in_memory import Given, Names, as_names
from data_pipeline.readers.teacher_file import TEACHERS
from data_pipeline.records import Kind

StylesOf = Mapping[str, Given] | Sequence[str]  # By name, or as NAME=FILE.


def style_settings(given: StylesOf, first_is_taken: bool, data_dir: Path) -> dict[str, Any]:
    """One name may come several times, with more files or with both text and pairs."""
    styles: dict[str, dict[str, Names]] = {}
    for name, files in given.items() if isinstance(given, Mapping) else map(_parsed, given):
        for role, names in _by_role(as_names(files), data_dir).items():
            styles.setdefault(name, {}).setdefault(role, Names()).extend(names)
    more, settings = [{"name": name, **files} for name, files in styles.items()], dict[str, Any]()
    if not first_is_taken:
        first = {"style_text": Names(), "transfer": Names()} | more.pop(0)  # A preset's own must not join it.
        settings = {"data.styles": ["everyday", first.pop("name")]} | {f"data.{role}": v for role, v in first.items()}
    return settings | {"data.more_styles": more}


def _parsed(option: str) -> tuple[str, str]:
    name, _, file = option.partition("=")
    if not (name and file):
        raise UserError(f"--style-of needs NAME=FILE, such as pirate=pirate.txt, not {option!r}.")
    return name, file


def _by_role(names: Names, data_dir: Path) -> dict[str, Names]:
    """A teacher's file is known by itself. The rest are one corpus, since two files can be the sides of pairs."""
    if not names:
        raise UserError("A style has no text. Give it a file or some records.")
    layout = cache(partial(_layout, data_dir))  # A lone file would be read as text twice.
    taught = Names(name for name in names if TEACHERS in str(layout("text", name)))
    rest = Names(name for name in names if name not in taught)
    return ({"styled_dialogue": taught} if taught else {}) | ({_role(rest, layout): rest} if rest else {})


def _role(names: Names, layout: Callable[..., str | UserError]) -> str:
    """Text goes first, since lines with one comma each can also be read as pairs. One column of pairs is no text."""
    if isinstance(as_text := layout("text", *names), str) and "text from" not in as_text:
        return "style_text"
    if isinstance(as_pairs := layout("transfer", *names), str):
        return "transfer"
    if isinstance(as_text, str):
        return "style_text"
    raise UserError(str(as_text) if str(as_text) == str(as_pairs) else f"As text: {as_text}\nAs pairs: {as_pairs}")


def _layout(data_dir: Path, kind: Kind, *names: str) -> str | UserError:
    try:
        return locate(Names(names), kind, data_dir).read().layout
    except UserError as error:
        return error
