"""The terms of the loss, and the examples that they turn into."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipeline.batches import randomness
from data_pipeline.packing import Examples
from data_pipeline.tokenizer import Tokens
from mpdl_jax.method.mappings import Mapping, Towers

LOSSES = ("dia", "tra", "dual_1", "dual_2")


class NLL(NamedTuple):
    """Σ weight · -log p(target | source), over the unweighted count of all its target tokens."""

    mapping: Mapping
    sources: Sequence[Tokens]
    targets: Sequence[Tokens]
    weights: Float[np.ndarray, " pairs"] | float = 1.0


Losses = dict[str, list[NLL]]  # Each of LOSSES is the sum of its terms.


def as_examples(losses: Losses, seed: int, step: int) -> Towers[list[Examples]]:
    examples: Towers[list[Examples]] = Towers([], [])
    for name, terms in losses.items():
        rng = randomness(seed, f"dropout {name}", step)
        for mapping, sources, targets, weights in terms:
            shares = np.divide(weights, sum(map(len, targets)) + len(targets))
            noise = rng.integers(2**32, size=len(targets))
            examples[mapping.tower].append(Examples(sources, targets, mapping.tag, shares, LOSSES.index(name), noise))
    return examples
