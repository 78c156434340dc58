"""`--grid`: every combination of some settings is scored on validation data, and only the best on the test."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.storage import write_text
from experiments.ablation.studies import Point, System, shown_value
from mpdl_jax.evaluation.comparison import markup
from mpdl_jax.evaluation.comparison.formats import save
from mpdl_jax.evaluation.comparison.table import Comparison
from mpdl_jax.evaluation.metrics.scorer import Scores
from mpdl_jax.evaluation.report.figures import plot
from mpdl_jax.evaluation.summary import Table, number, print_table
from mpdl_jax.settings.loading import Flat, from_flat, parse_assignments

FIXED = ("seed", "name", "machine.", "evaluation.", "data.test")  # They are no property of a system.
LOWER_IS_BETTER = ("copy_rate",)


def parse_grid(options: Sequence[str], typed: Flat) -> list[Point]:
    axes: dict[str, list[str]] = {}
    for option in options:
        key, _, listed = map(str.strip, option.partition("="))
        values = [value.strip() for value in listed.split(",")]
        if not all(values) or len(set(values)) < max(len(values), 2):
            raise UserError(
                f"--grid needs KEY=A,B with different values, such as method.dual_weight=0.5,1, not {option!r}."
            )
        if key in axes or key in typed:
            raise UserError(f"{key} is given twice. List all its values in one --grid.")
        if key.startswith(FIXED):
            raise UserError(f"--grid cannot vary {key}. Use --seeds for seeds, and --set for the rest.")
        for value in values:
            from_flat(settings_at(((key, value),)), "--grid: ", draft=True)
        axes[key] = values
    return [tuple(zip(axes, values, strict=True)) for values in product(*axes.values())]


def settings_at(point: Point) -> Flat:
    return parse_assignments(f"{key}={value}" for key, value in point)


def merit(scores: Scores, by: str | None) -> float:
    """By default, the geometric mean of the style judge and of relevance, or else of what stands in for it."""
    if by and by not in scores:
        raise UserError(f"The validation scores have no {by}. Give --choose-by one of: {', '.join(scores)}.")
    if by:
        return scores[by]["value"] * (-1 if by in LOWER_IS_BETTER else 1)
    return float(np.sqrt(np.prod([scores[name]["value"] for name in default_criteria(scores)])))


def default_criteria(scores: Scores) -> tuple[str, str]:
    return next(name for name in ("relevance", "bleu1", "distinct") if name in scores), "svm"


def choose(systems: Sequence[System], validation: Comparison, by: str | None) -> list[System]:
    """For each variant, its best point. The first of equals wins."""
    figures, by_variant = validation.figures["s1"], dict[System, list[System]]()
    for system in (system for system in systems if system.name in figures):
        by_variant.setdefault(system._replace(settings=()), []).append(system)
    return [max(own, key=lambda system: merit(figures[system.name], by)) for own in by_variant.values()]


def write_effects(stem: Path, systems: Sequence[System], validation: Comparison, by: str | None) -> None:
    """The validation table, and each setting's effect as a table and a plot."""
    figures, columns = validation.figures["s1"], validation.scores("s1")
    systems = [system for system in systems if system.name in figures]
    criteria = [by] if by else default_criteria(figures[systems[0].name])
    label = " and ".join(validation.columns.get(name, name) for name in criteria)
    note = f"The best of each variant is chosen by {'' if by else 'the geometric mean of '}{label}."
    validation = replace(validation, title="Validation replies", shown=("s1",), notes=[*validation.notes, note])
    validation.print()
    save(validation, stem.with_name(f"{stem.name}-validation"))
    rows, sign = [], -1 if by in LOWER_IS_BETTER else 1
    for key in dict(systems[0].settings):
        groups: dict[str, list[System]] = {}
        for system in systems:
            groups.setdefault(shown_value(dict(system.settings)[key]), []).append(system)
        rows += [
            [
                f"{key}={value}",
                *(number(float(np.mean([figures[one.name][c]["value"] for one in own]))) for c in columns),
            ]
            for value, own in groups.items()
        ]
        merits = {value: [sign * merit(figures[one.name], by) for one in own] for value, own in groups.items()}
        _plot(stem.with_name(f"{stem.name}-{key.replace('.', '-')}.png"), key, label, merits)
    title = "Each setting's effect: validation scores, averaged over the other settings, the variants and the seeds"
    print_table(table := Table(title, ["setting", *(validation.columns[name] for name in columns)], rows))
    write_text(stem.with_name(f"{stem.name}-effects.md"), markup.markdown([table], []))


def _plot(path: Path, key: str, label: str, merits: Mapping[str, list[float]]) -> None:
    with plot(path, key, label) as axes:
        axes.plot(list(merits), list(map(np.mean, merits.values())), "o-", label="mean")
        places = [value for value, own in merits.items() for _ in own]
        axes.plot(places, [one for own in merits.values() for one in own], ".", color="grey", label="each system")
