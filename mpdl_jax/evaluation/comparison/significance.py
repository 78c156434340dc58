"""Whether two systems differ, given the chance in the test contexts and in the seeds."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from mpdl_jax.evaluation.metrics.scorer import Estimate, Scores

FEW_CONTEXTS = 30  # Below this, the bootstrap's percentiles are too narrow.
MARKS = {0.001: "***", 0.01: "**", 0.05: "*"}
MARKS_NOTE = (
    "Marks: * p < 0.05, ** p < 0.01, *** p < 0.001. Each p is two-sided, and corrected by Holm's method for the number "
    "of systems in its column. The intervals are not corrected."
)


def summarise(seeds: Sequence[Estimate], baseline: Sequence[Estimate] | None = None) -> Scores:
    """One score of one system, and its difference from the baseline's."""
    own = _mean(seeds)
    figures: Scores = {"value": round(own.value, 3), "seeds": len(seeds)}
    if len(seeds) > 1:
        figures["spread"] = round(float(np.std([seed.value for seed in seeds], ddof=1)), 3)
    figures["value_interval"] = _test(own, [seeds])[0]
    if baseline:
        other = _mean(baseline)
        difference = Estimate(own.value - other.value, own.draws - other.draws, min(own.contexts, other.contexts))
        interval, p = _test(difference, [seeds, baseline])
        figures |= {"difference": round(difference.value, 3), "interval": interval, "p": round(p, 4)}
    return figures


def correct(figures: Scores) -> None:
    """Holm's method, over the systems of each score. `figures` are by system and score, and keep `uncorrected_p`."""
    for score in {score for own in figures.values() for score in own}:
        tested, least = [own[score] for own in figures.values() if "p" in own.get(score, ())], 0.0
        tested.sort(key=lambda cell: cell.setdefault("uncorrected_p", cell["p"]))
        for rank, cell in enumerate(tested):
            cell["p"] = least = round(min(max(least, (len(tested) - rank) * cell["uncorrected_p"]), 1.0), 4)


def mark(figures: Scores) -> str:
    return next((stars for level, stars in MARKS.items() if figures.get("p", 1) < level), "")


def describe_test(seeds: Sequence[int]) -> str:
    """`seeds` has each system's number of them."""
    if max(seeds) == 1:
        return "With one seed of each system, intervals and p cover the choice of test contexts, not of the seed."
    sentence = "Cells are mean ± standard deviation over seeds. Intervals and p cover the seeds and the test contexts."
    if min(seeds) == 1:
        sentence += " A system with one seed is taken to vary as much as the other one in its test."
    return sentence + (
        " Between two such systems, only the contexts are covered." if seeds[0] == 1 and 1 in seeds[1:] else ""
    )


def _mean(seeds: Sequence[Estimate]) -> Estimate:
    value, draws = float(np.mean([seed.value for seed in seeds])), np.mean([seed.draws for seed in seeds], 0)
    return Estimate(value, draws, seeds[0].contexts)


def _test(estimate: Estimate, systems: Sequence[Sequence[Estimate]]) -> tuple[list[float], float]:
    """Its 95% interval, and p against 0: Welch's t over the seeds, with the contexts' bootstrap variance added."""
    values = [[seed.value for seed in seeds] for seeds in systems if len(seeds) > 1]
    few = estimate.contexts < FEW_CONTEXTS
    if not (values or few):
        tail = min((estimate.draws <= 0).sum(), (estimate.draws >= 0).sum())
        return estimate.interval, min(1.0, float(2 * (tail + 1) / (len(estimate.draws) + 1)))
    singles, contexts = len(systems) - len(values), estimate.contexts
    # Each part of the variance, with its degrees of freedom.
    parts = [(float(np.var(each, ddof=1)) * (1 / len(each) + singles), len(each) - 1.0) for each in values]
    freedom = max(contexts - 1, 1)
    parts.append((float(estimate.draws.var()) * (1 + 1 / freedom), freedom))
    least = 2 ** (1 - contexts)  # The chance that all contexts lean one way.
    if (variance := sum(part for part, _ in parts)) < 1e-18:
        return [round(estimate.value, 3)] * 2, max(float(abs(estimate.value) < 1e-9), least)
    shares = sum((part / variance) ** 2 / degrees for part, degrees in parts)
    t = stats.t(1 / max(shares, 1e-6), scale=variance**0.5)
    interval = [round(estimate.value + float(end), 3) for end in t.interval(0.95)]
    return interval, max(float(2 * t.sf(abs(estimate.value))), least)
