"""A study's results: the paper's columns of a comparison, with published values and plots."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from textwrap import fill

from experiments.ablation.studies import Study
from mpdl_jax.evaluation.comparison.formats import save
from mpdl_jax.evaluation.comparison.table import Comparison
from mpdl_jax.evaluation.metrics.published import PUBLISHED
from mpdl_jax.evaluation.metrics.scorer import COLUMNS, Scores
from mpdl_jax.evaluation.report.figures import plot


def for_study(study: Study, comparison: Comparison, published: bool, own: Iterable[str]) -> Comparison:
    return replace(
        comparison,
        title=f"{study.title}: replies",
        shown=study.styles,
        columns={column: COLUMNS[column] for column in study.columns} | {name: name for name in own},
        published=PUBLISHED if published else {},
    )


def write_results(stem: Path, study: Study, comparison: Comparison, sizes: Mapping[str, int]) -> None:
    """`sizes` has the training rows of each whole corpus, by role."""
    plots = {column: stem.with_name(f"{stem.name}-{column}.png") for column in study.columns}
    save(comparison, stem, [path.with_suffix(suffix) for path in plots.values() for suffix in (".png", ".pdf")])
    found = comparison.figures.get("s1", {})
    for column in (column for column in study.columns if column in found.get("mpdl", {})):
        _plot(plots[column], study, {name: scores[column] for name, scores in found.items()}, column, sizes)


def _plot(path: Path, study: Study, figures: Mapping[str, Scores], column: str, sizes: Mapping[str, int]) -> None:
    """A curve over corpus size where the study varies one, and else a bar for each system."""
    role = {"figure6": "dialogue", "table9": "transfer"}.get(study.name)
    if role is None:
        with plot(path, COLUMNS[column], "") as axes:
            spreads = [found.get("spread", 0) for found in figures.values()]
            axes.barh(
                [fill(name, 18) for name in figures],
                [found["value"] for found in figures.values()],
                xerr=spreads,
                label="measured",
            )
            axes.invert_yaxis()
        return
    varied = {
        getattr(s, f"{role}_size") or sizes[role]: figures[s.name]
        for s in study.systems
        if not s.variants and s.name in figures
    }
    points = [(size, found["value"], found.get("spread", 0)) for size, found in sorted(varied.items())]
    with plot(path, f"{role} pairs", COLUMNS[column]) as axes:
        axes.errorbar(*zip(*points, strict=True), marker="o", label="mpdl")
        if "srjt" in figures:
            axes.axhline(figures["srjt"]["value"], color="grey", linestyle="--", label="srjt")
