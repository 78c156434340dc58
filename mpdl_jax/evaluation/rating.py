"""Rating by people: a blind sheet out, means, variances and agreement back."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.storage import write_text
from mpdl_jax.evaluation.predictions import Row
from mpdl_jax.evaluation.scoring import Scores
from mpdl_jax.evaluation.sheets import read_sheet, require_new, write_sheet
from mpdl_jax.evaluation.tables import Table
from mpdl_jax.models.pretrained.folder import read_json

CRITERIA = ("fluency", "relevance", "style")
REFERENCE = "reference"


def key_path(sheet: Path) -> Path:
    return sheet.with_suffix(".key.json")


def write_rating_sheet(sheet: Path, systems: Mapping[str, Sequence[Row]], style: int, contexts: int, seed: int) -> int:
    """Beside it goes the key to the systems, which raters must not see. Returns the number of items."""
    require_new(sheet, key_path(sheet))
    answered = {name: {row.context: row for row in rows if row.predictions[style]} for name, rows in systems.items()}
    first = next(iter(answered.values()))
    shared = [context for context in first if all(context in rows for rows in answered.values())]
    if not shared:
        raise UserError("These systems answer no context in common in that style. Use predictions for one test set.")
    rng, items = np.random.default_rng(seed), []
    for context in (shared[number] for number in rng.permutation(len(shared))[:contexts]):
        items += [(name, context, rows[context].predictions[style][0]) for name, rows in answered.items()]
        items += [(REFERENCE, context, reply) for reply in first[context].references[style][:1]]
    items = [items[number] for number in rng.permutation(len(items))]
    # The prefix ties a sheet to its key, and keeps a spreadsheet from reading an id as a number.
    prefix = hashlib.sha256(json.dumps(items).encode()).hexdigest()[:6]
    ids = [f"x{prefix}_{number + 1}" for number in range(len(items))]
    write_sheet(
        sheet,
        ("id", "context", "reply", *CRITERIA),
        ([id_, *item[1:], "", "", ""] for id_, item in zip(ids, items, strict=True)),
    )
    write_text(key_path(sheet), json.dumps({id_: item[0] for id_, item in zip(ids, items, strict=True)}, indent=1))
    return len(items)


def read_ratings(key: Path, sheets: Sequence[Path]) -> Scores:
    """Each sheet is one rater's."""
    systems = {id_: str(name) for id_, name in read_json(key).items()}
    places = {id_: place for place, id_ in enumerate(systems)}
    ratings = np.full((len(CRITERIA), len(sheets), len(systems)), np.nan)
    for rater, sheet in enumerate(sheets):
        seen = set()
        for where, cells in read_sheet(sheet, ("id", *CRITERIA)):
            if cells["id"] not in places or cells["id"] in seen:
                raise UserError(
                    f"{where}: the id {cells['id'][:40]!r} is repeated, or is not in {key}. Use this sheet's own key."
                )
            seen.add(cells["id"])
            ratings[:, rater, places[cells["id"]]] = [_rating(cells[name], name, where) for name in CRITERIA]
        if np.isnan(ratings[:, rater]).all():
            raise UserError(f"{sheet} holds no ratings. Fill in {', '.join(CRITERIA)}, each from 0 to 1.")

    def summary(values: np.ndarray) -> Scores:
        given = values[~np.isnan(values)]
        figures = {"mean": float(given.mean()), "variance": float(given.var())} if len(given) else {}
        return figures | {"ratings": len(given)}

    owners = np.array(list(systems.values()))
    return {
        "systems": {
            name: {c: summary(ratings[n][:, owners == name]) for n, c in enumerate(CRITERIA)}
            for name in sorted(set(systems.values()))
        },
        "agreement": {name: krippendorff_alpha(ratings[n]) for n, name in enumerate(CRITERIA)},
        "raters": len(sheets),
        "blank": int(np.isnan(ratings).sum()),
    }


def rating_table(results: Scores) -> Table:
    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:.3f}"

    rows = [
        [name, *(cell(found[c].get(what)) for what in ("mean", "variance") for c in CRITERIA)]
        for name, found in results["systems"].items()
    ]
    rows.append(["agreement (Krippendorff's α)", *(cell(results["agreement"][c]) for c in CRITERIA), "", "", ""])
    title = f"{results['raters']} raters, {results['blank']} cells left blank"
    return Table(title, ["", *CRITERIA, *(f"variance of {c}" for c in CRITERIA)], rows)


def krippendorff_alpha(ratings: np.ndarray) -> float | None:
    """For interval data, [raters, items] with NaN for blanks. None where it is undefined."""
    items = [given for item in ratings.T if len(given := item[~np.isnan(item)]) > 1]
    if not items or not np.ptp(values := np.concatenate(items)):
        return None
    within = sum(len(item) * item.var(ddof=1) for item in items) / len(values)
    return float(1 - within / values.var(ddof=1))


def _rating(cell: str, criterion: str, where: str) -> float:
    if not cell:
        return np.nan
    try:
        value = float(cell.replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        value = np.nan
    if not 0 <= value <= 1:
        raise UserError(f"{where}: {criterion} is {cell[:20]!r}. Write a number from 0 to 1.")
    return value
