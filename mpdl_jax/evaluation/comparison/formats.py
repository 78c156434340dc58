"""Saves a comparison as Markdown, LaTeX, CSV and JSON."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.storage import local_path, read_json, set_aside, write_text
from mpdl_jax.evaluation.comparison.significance import mark
from mpdl_jax.evaluation.comparison.table import Comparison, with_spread
from mpdl_jax.evaluation.human.spreadsheets import as_cell
from mpdl_jax.evaluation.summary import number
from mpdl_jax.runs.sharing import without_folders
from mpdl_jax.terminal import err, printable

SUFFIXES = ("md", "tex", "csv", "json")
EARLIER = "earlier-tables"


def table_paths(prefix: Path) -> list[Path]:
    """Refuses to take over files that are no table of ours, such as the paper itself."""
    if local_path(prefix, "--out").is_dir():
        raise UserError(f"{prefix} is a folder. --out takes the start of the files' names, such as {prefix / 'table'}.")
    paths = [prefix.with_name(f"{prefix.name}.{suffix}") for suffix in SUFFIXES]
    if (taken := [path for path in paths if path.exists()]) and not _is_table(paths[-1]):
        raise UserError(f"{taken[0]} exists, and is not a table that this command wrote. Choose another --out.")
    return paths


def save(comparison: Comparison, prefix: Path, plots: Sequence[Path] = ()) -> None:
    """Other tables of that name are kept, and `plots` with them."""
    comparison = replace(
        comparison, origins=_without_folders(comparison.origins), notes=_without_folders(comparison.notes)
    )
    content = comparison.figures | {
        "floors": comparison.beside,
        "made_from": comparison.origins,
        "notes": comparison.caption(),
    }
    texts = (comparison.markdown(), comparison.latex(), _csv(comparison), json.dumps(content, indent=1) + "\n")
    documents = dict(zip(table_paths(prefix), texts, strict=True))
    if any(path.exists() and path.read_bytes() != text.encode() for path, text in documents.items()):
        earlier = [path for path in (*plots, *documents) if path.exists()]
        kept = set_aside(earlier, prefix.parent / EARLIER, prefix.name)
        err.print(printable(f"The earlier tables are kept in {kept}."))
    prefix.parent.mkdir(parents=True, exist_ok=True)
    for path, text in reversed(documents.items()):  # The JSON vouches for the others.
        write_text(path, text)
    err.print(printable(f"Saved as {prefix}.md, .tex, .csv and .json."))


def _without_folders(value: Any) -> Any:
    """A table goes into a paper, where this machine's folders do not belong."""
    if isinstance(value, dict):
        return {key: _without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return without_folders(value) if isinstance(value, str) else value


def _csv(comparison: Comparison) -> str:
    """One row for each system and style. The differences follow all the scores."""
    scores = [score for score in comparison.columns if any(score in comparison.scores(k) for k in comparison.keys)]
    headings = [comparison.columns[score] for score in scores]
    parts = ("95% from", "95% to", "difference", "difference 95% from", "difference 95% to", "p", "mark")
    header = ["system", "style", *headings, *(f"{name} {part}" for name in headings for part in parts)]
    rows: list[list[object]] = [[*header, "made from", "notes"]]
    for key in comparison.keys:
        style = as_cell(comparison.style(key))
        for name, found in comparison.figures[key].items():
            cells = [found.get(score, {}) for score in scores]
            row: list[object] = [as_cell(name), style, *map(with_spread, cells)]
            for cell in cells:
                own, interval = (cell.get(which, ("", "")) for which in ("value_interval", "interval"))
                row += [*own, cell.get("difference", ""), *interval, cell.get("p", ""), mark(cell)]
            rows.append([*row, as_cell(comparison.sources(name)), as_cell(" ".join(comparison.notes))])
            if published := comparison.published.get(key, {}).get(name):
                row = [as_cell(f"{name} (published)"), style, *(number(published.get(score)) for score in scores)]
                rows.append(row + [""] * (len(rows[0]) - len(row)))
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def _is_table(path: Path) -> bool:
    try:
        return isinstance(read_json(path).get("notes"), list)
    except UserError:
        return False
