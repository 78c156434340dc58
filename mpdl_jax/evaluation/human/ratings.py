"""Filled rating sheets -> means, variances, agreement, and tests between the systems."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from data_pipeline.errors import UserError
from data_pipeline.storage import read_json
from mpdl_jax.evaluation.comparison.significance import correct, summarise
from mpdl_jax.evaluation.comparison.table import Comparison
from mpdl_jax.evaluation.human.rating_sheet import CRITERIA, REFERENCE, About, Scale
from mpdl_jax.evaluation.human.spreadsheets import read_sheet
from mpdl_jax.evaluation.metrics.scorer import DRAWS, Estimate, Scores
from mpdl_jax.evaluation.summary import Table
from mpdl_jax.terminal import warn

Ratings = Float[np.ndarray, "criteria raters items"]  # NaN where a cell is blank.


def read_ratings(key: Path, sheets: Sequence[Path], scale: Scale | None = None) -> tuple[Scores, Comparison]:
    """Each sheet is one rater's. `scale` replaces the one that the sheet was made with."""
    about = About.read(key)
    about.scale = scale or about.scale
    systems = {id_: str(name) for id_, name in read_json(key).items()}
    places = {id_: place for place, id_ in enumerate(systems)}
    ratings = np.full((len(CRITERIA), len(sheets), len(systems)), np.nan)
    contexts = dict(about.contexts)
    for rater, sheet in enumerate(sheets):
        seen = set()
        for where, cells in read_sheet(sheet, ("id", *CRITERIA), optional=("context",)):
            if cells["id"] not in places or cells["id"] in seen:
                raise UserError(
                    f"{where}: the id {cells['id'][:40]!r} is repeated, or is not in {key}. Use this sheet's own key."
                )
            seen.add(cells["id"])
            ratings[:, rater, places[cells["id"]]] = [_rating(cells[c], c, where, about.scale) for c in CRITERIA]
            if cells["context"]:
                contexts.setdefault(cells["id"], cells["context"])
        if np.isnan(ratings[:, rater]).all():
            raise UserError(f"{sheet} holds no ratings. Fill in {', '.join(CRITERIA)}, each {about.scale}.")
        for earlier, other in enumerate(sheets[:rater]):
            if sheet.samefile(other):
                raise UserError(f"{other} is given twice, but it is one rater's. Name each sheet once.")
            if np.array_equal(ratings[:, rater], ratings[:, earlier], equal_nan=True):
                about.notes.append(f"{sheet} has the very same ratings as {other}. If it is a copy, leave it out.")
                warn(about.notes[-1])

    def summary(values: np.ndarray) -> Scores:
        given = values[~np.isnan(values)]
        figures = {"mean": float(given.mean()), "variance": float(given.var())} if len(given) else {}
        return figures | {"ratings": len(given)}

    owners = np.array(list(systems.values()))
    results: Scores = {
        "systems": {
            name: {c: summary(ratings[n][:, owners == name]) for n, c in enumerate(CRITERIA)}
            for name in sorted(set(systems.values()))
        },
        "agreement": {name: krippendorff_alpha(ratings[n]) for n, name in enumerate(CRITERIA)},
        "raters": len(sheets),
        "blank": int(np.isnan(ratings).sum()),
        "scale": list(about.scale),
    }
    # Where neither the sheet nor its notes have the contexts, each item stands alone.
    clusters = np.unique([contexts.get(id_, id_) for id_ in systems], return_inverse=True)[1]
    comparison = _compare(ratings, owners, clusters, about)
    agreement = ", ".join(f"{value:.2f} for {c}" for c, value in results["agreement"].items() if value is not None)
    comparison.notes.insert(0, f"{len(sheets)} rater(s), {clusters.max() + 1} contexts, a scale {about.scale}.")
    if agreement:
        comparison.notes.insert(1, f"Krippendorff's alpha is {agreement}.")
    return results | {"comparison": comparison.figures["s1"]}, comparison


def _compare(ratings: Ratings, owners: np.ndarray, clusters: np.ndarray, about: About) -> Comparison:
    """A paired bootstrap over the contexts, since the ratings of one context's replies hang together."""
    size = clusters.max() + 1
    counts = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), DRAWS)[:, clusters]

    def estimate(name: str, criterion: int) -> list[Estimate]:
        own = np.where(owners == name, ratings[criterion], np.nan)
        sums, given = np.nansum(own, 0), (~np.isnan(own)).sum(0)
        if not given.any():
            return []
        mean, drawn = float(sums.sum() / given.sum()), counts @ given
        return [
            Estimate(mean, np.where(drawn, counts @ sums / np.maximum(drawn, 1), mean), len(set(clusters[given > 0])))
        ]

    order = dict.fromkeys([*about.origins, *sorted(set(owners.tolist()) - {REFERENCE}), REFERENCE])
    first, *_ = names = [name for name in order if name in owners]
    figures = {
        name: {
            criterion: summarise(own, None if name == first else estimate(first, number))
            for number, criterion in enumerate(CRITERIA)
            if (own := estimate(name, number))
        }
        for name in names
    }
    correct(figures)
    note = (
        f"Differences are against {first}. Intervals, in brackets, and p cover the choice of contexts, "
        "not of the raters or the seed."
    )
    return Comparison(
        "Ratings",
        ("", about.style),
        {"s1": figures},
        columns={criterion: criterion for criterion in CRITERIA},
        origins=about.origins,
        notes=[note, *about.notes],
        own_intervals=True,
    )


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


def _rating(cell: str, criterion: str, where: str, scale: Scale) -> float:
    if not cell:
        return np.nan
    try:
        value = float(cell.replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        value = np.nan
    if not scale.low <= value <= scale.high or (cell.endswith("%") and scale != Scale()):
        raise UserError(
            f"{where}: {criterion} is {cell[:20]!r}. Write a number {scale}, "
            "or name the raters' scale, as in --scale 1-5."
        )
    return value
