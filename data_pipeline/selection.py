"""Which transfer pairs teach a short run the most."""

import numpy as np
from jaxtyping import Float

from data_pipeline.prepared import Sentences

SMOOTHING = 30  # Added to every count, so that a rare word, which a short run cannot learn, says little.
LEAST_TOKENS = 12  # Or the shortest pairs would win, on one word.


def clarity(plain: Sentences, styled: Sentences) -> Float[np.ndarray, " pairs"]:
    """High where the styled side is full of the style's own tokens, and yet keeps the plain side's other tokens.

    The first is the mean naive Bayes log-odds of its tokens, and the second the sides' Dice coefficient.
    """
    sides = [side.every() for side in (plain, styled)]
    tokens = [np.concatenate(side) for side in sides]
    s0, s1 = (np.bincount(own, minlength=max(map(np.max, tokens)) + 1) + SMOOTHING for own in tokens)
    marks = np.maximum(np.log(s1 / s0), 0)

    def score(first: set[int], second: set[int]) -> float:
        gained = marks[list(second - first)].sum() / max(len(second), LEAST_TOKENS)
        return gained * 2 * len(first & second) / (len(first) + len(second))

    return np.array([score(set(first.tolist()), set(second.tolist())) for first, second in zip(*sides, strict=True)])
