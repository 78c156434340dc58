import numpy as np
import pytest
from scipy import stats

from mpdl_jax.evaluation.comparison.significance import mark, summarise
from mpdl_jax.evaluation.metrics.scorer import Estimate

CONTEXTS = 60
COUNTS = np.random.default_rng(0).multinomial(CONTEXTS, np.full(CONTEXTS, 1 / CONTEXTS), 200) / CONTEXTS


def system(rng, seeds, seed_spread, difficulty, level=0.0):
    """A score for each context: its difficulty, this system's luck with it, the seed's level, and sampling noise."""
    luck = rng.normal(size=CONTEXTS)
    each = [level + difficulty + luck + rng.normal(0, seed_spread) + rng.normal(size=CONTEXTS) for _ in range(seeds)]
    return [Estimate(scores.mean(), COUNTS @ scores) for scores in each]


def rejections(seeds, seed_spread, level, trials):
    rng, found = np.random.default_rng(1), []
    for _ in range(trials):
        difficulty = rng.normal(0, 3, CONTEXTS)
        pair = (system(rng, n, seed_spread, difficulty, shift) for n, shift in zip(seeds, (level, 0), strict=True))
        found.append(summarise(*pair)["p"] < 0.05)
    return np.mean(found)


@pytest.mark.parametrize("seeds", [(2, 2), (3, 3), (5, 5), (1, 3), (3, 5)])
@pytest.mark.parametrize("seed_spread", [0.05, 0.5, 5])
def test_equal_systems_whose_seeds_differ_are_seldom_told_apart(seeds, seed_spread):
    assert rejections(seeds, seed_spread, 0, 600) <= 0.07


@pytest.mark.parametrize("contexts", [1, 2, 5, 8, 15])
def test_few_contexts_get_no_false_stars(contexts):
    rng = np.random.default_rng(0)
    counts = rng.multinomial(contexts, np.full(contexts, 1 / contexts), 1000) / contexts
    pairs = rng.integers(1, 6, (600, 2, contexts))
    found = [summarise(*([Estimate(each.mean(), counts @ each, contexts)] for each in pair))["p"] for pair in pairs]
    assert np.mean(np.less(found, 0.05)) <= 0.07
    if contexts == 15:
        assert found[0] == pytest.approx(stats.ttest_rel(*pairs[0]).pvalue, abs=0.02)


def test_a_large_true_difference_is_found():
    assert rejections((3, 3), 1, 5, 200) > 0.9


def test_without_chance_in_the_contexts_it_is_welchs_test():
    ours, theirs = [100, 74, 63], [100, 14, 0]
    found = summarise(*([Estimate(value, np.full(10, value)) for value in values] for values in (ours, theirs)))
    welch = stats.ttest_ind(ours, theirs, equal_var=False)
    assert (found["p"], *found["interval"]) == pytest.approx((welch.pvalue, *welch.confidence_interval()), abs=1e-3)
    assert found["p"] > 0.3 and not mark(found)
