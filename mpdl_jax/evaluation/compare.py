"""Systems side by side, with a paired bootstrap test against the first."""

from collections.abc import Mapping, Sequence

import numpy as np

from data_pipeline.errors import UserError
from mpdl_jax.evaluation.predictions import STYLES, Row
from mpdl_jax.evaluation.scoring import COLUMNS, Estimate, Scorer, Scores
from mpdl_jax.evaluation.tables import Table, number


def compare(scorer: Scorer, systems: Mapping[str, Sequence[Sequence[Row]]]) -> Scores:
    """style -> system -> metric -> figures. A system has one set of predictions for each seed; they are averaged."""
    first = next(iter(systems))
    comparison: Scores = {}
    for style in STYLES:
        if not (wanted := [row for row in systems[first][0] if row.predictions[style]]):
            continue
        seeds = {
            name: [scorer.estimates(_aligned(rows, wanted, style, name, first), style) for rows in runs]
            for name, runs in systems.items()
        }
        comparison[f"s{style}"] = {
            name: {
                metric: _figures(
                    [seed[metric] for seed in found],
                    None if name == first else [seed[metric] for seed in seeds[first]],
                )
                for metric in found[0]
            }
            for name, found in seeds.items()
        }
    return comparison


def comparison_tables(comparison: Scores, styles: Sequence[str]) -> list[Table]:
    tables = []
    for key, systems in sorted(comparison.items(), reverse=True):
        metrics, rows = list(next(iter(systems.values()))), []
        for name, found in systems.items():
            rows.append([name, *(with_spread(found[metric]) for metric in metrics)])
            if "difference" in found[metrics[0]]:
                rows.append(["  difference", *(f"{found[metric]['difference']:+.2f}" for metric in metrics)])
                rows += [
                    [label, *(f"{found[m]['interval'][end]:+.2f}" for m in metrics)]
                    for end, label in enumerate(("  95% from", "  95% to"))
                ]
                rows.append(["  p", *(f"{found[metric]['p']:.3f}" for metric in metrics)])
        tables.append(Table(f"Replies in {styles[int(key[1])]}", ["", *(COLUMNS[metric] for metric in metrics)], rows))
    return tables


def with_spread(figures: Mapping[str, float]) -> str:
    return number(figures["value"]) + (f" ± {number(figures['spread'])}" if "spread" in figures else "")


def _aligned(rows: Sequence[Row], wanted: Sequence[Row], style: int, name: str, first: str) -> list[Row]:
    found = {row.context: row for row in rows if row.predictions[style]}
    for row in wanted:
        if row.context not in found or sorted(found[row.context].references[style]) != sorted(row.references[style]):
            raise UserError(
                f"{name} lacks {first}'s context {row.context[:60]!r}, or has other references for it. "
                "Compare on one test set."
            )
    if len(found) != len(wanted):
        raise UserError(f"{name} answers {len(found)} contexts, and {first} {len(wanted)}. Compare on one test set.")
    return [found[row.context] for row in wanted]


def _figures(seeds: list[Estimate], baseline: list[Estimate] | None) -> Scores:
    def mean(estimates: list[Estimate]) -> Estimate:
        return Estimate(float(np.mean([e.value for e in estimates])), np.mean([e.draws for e in estimates], 0))

    own = mean(seeds)
    figures: Scores = {"value": round(own.value, 3)}
    if len(seeds) > 1:
        figures["spread"] = round(float(np.std([seed.value for seed in seeds], ddof=1)), 3)
    if baseline:
        other = mean(baseline)
        difference = Estimate(own.value - other.value, own.draws - other.draws)
        tail = min((difference.draws <= 0).sum(), (difference.draws >= 0).sum())
        p = min(1.0, 2 * (tail + 1) / (len(difference.draws) + 1))
        figures |= {
            "difference": round(difference.value, 3),
            "interval": difference.interval,
            "p": round(float(p), 4),
        }
    return figures
