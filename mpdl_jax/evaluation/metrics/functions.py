"""The scores of one reply for each context.

Each is a function of how often each context counts. All ones give the score, and resampled counts its interval.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest

import numpy as np
from jaxtyping import Float
from sacrebleu.metrics import BLEU
from scipy import sparse

Counts = Float[np.ndarray, "draws contexts"]
Values = Float[np.ndarray, " draws"]
Metric = Callable[[Counts], Values]
Ids = Sequence[int]
SHUFFLES = 30
SMOOTHING = 0.1  # NLTK's method 1.


class References:
    """The references of each context, counted once for all the replies that are scored against them."""

    def __init__(self, references: Sequence[Sequence[Ids]]) -> None:
        self._lengths = [[len(reference) for reference in group] for group in references]
        self._most: dict[int, list[Counter]] = {1: [], 2: []}
        for order, most in self._most.items():
            for group in references:
                most.append(Counter())
                for reference in group:
                    most[-1] |= _ngrams(reference, order)

    def bleu(self, replies: Sequence[Ids], order: int) -> Metric:
        """NLTK's corpus BLEU with all the weight on one order: that order's precision times the brevity penalty."""
        statistics = self._statistics(replies, order)
        return lambda counts: _bleu(counts @ statistics)

    def sentence_bleu1(self, replies: Sequence[Ids]) -> Float[np.ndarray, " contexts"]:
        return _bleu(self._statistics(replies, 1))

    def lift(self, replies: Sequence[Ids]) -> Metric:
        """BLEU-1, less that of the same replies shuffled among the contexts."""
        rng, own = np.random.default_rng(0), self.bleu(replies, 1)
        orders = [rng.permutation(len(replies)).tolist() for _ in range(SHUFFLES)]
        shuffled = [self.bleu([replies[row] for row in order], 1) for order in orders]
        return lambda counts: np.mean([own(counts) - other(counts) for other in shuffled], 0)

    def _statistics(self, replies: Sequence[Ids], order: int) -> Float[np.ndarray, "contexts 5"]:
        rows = []
        for row, reply in enumerate(replies):
            matches = [(_ngrams(reply, n) & self._most[n][row]).total() for n in sorted({1, order})]
            closest = min((abs(length - len(reply)), length) for length in self._lengths[row])[1]
            rows.append((matches[0], matches[-1], max(len(reply) - order + 1, 1), len(reply), closest))
        return np.array(rows, float)


def distinct(replies: Sequence[Ids]) -> Metric:
    """Distinct bigrams over all replies, divided by the number of tokens."""
    numbers: dict[tuple[int, int], int] = {}
    found = [
        (row, numbers.setdefault(pair, len(numbers))) for row, reply in enumerate(replies) for pair in pairwise(reply)
    ]
    rows, columns = np.array(found, int).reshape(-1, 2).T
    holds = sparse.csr_array((np.ones(len(rows)), (columns, rows)), (max(len(numbers), 1), len(replies)))
    lengths = np.array([len(reply) for reply in replies])
    return lambda counts: np.array([100 * np.count_nonzero(holds @ draw) / max(draw @ lengths, 1) for draw in counts])


def mean(values: Sequence[float] | np.ndarray) -> Metric:
    return lambda counts: counts @ np.asarray(values, float) / counts.sum(1)


def sacrebleu(
    replies: Sequence[str], references: Sequence[Sequence[str]], lowercase: bool = False
) -> tuple[Metric, str]:
    """The usual corpus BLEU, and its signature."""
    scorer = BLEU(lowercase=lowercase, force=True)
    sentences = [
        scorer.corpus_score([reply], [[text] for text in group])
        for reply, group in zip(replies, references, strict=True)
    ]
    statistics = np.array([[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in sentences])
    scorer.corpus_score(replies, list(zip_longest(*references)))  # The signature names the number of references.

    def score(sums: list[int]) -> float:
        return BLEU.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], smooth_method="exp").score

    return lambda counts: np.array([score(sums) for sums in (counts @ statistics).astype(int).tolist()]), str(
        scorer.get_signature()
    )


def _ngrams(tokens: Ids, order: int) -> Counter:
    return Counter(tokens if order == 1 else pairwise(tokens))


def _bleu(sums: Float[np.ndarray, "draws 5"]) -> Values:
    unigram_matches, matches, total, length, reference_length = sums.T
    brevity = np.exp(np.minimum(1 - reference_length / np.maximum(length, 1), 0))
    return np.where(unigram_matches > 0, 100 * brevity * np.where(matches > 0, matches, SMOOTHING) / total, 0.0)
