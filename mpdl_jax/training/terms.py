"""The terms of the loss, and the examples that they turn into."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipeline.batches import randomness
from data_pipeline.packing import Example
from data_pipeline.tokenizer import Tokens
from mpdl_jax.model.mappings import Mapping, Towers

LOSSES = ("dia", "tra", "dual_1", "dual_2")


class NLL(NamedTuple):
    """Σ weight · -log p(target | source), over the unweighted count of all its target tokens."""

    mapping: Mapping
    sources: Sequence[Tokens]
    targets: Sequence[Tokens]
    weights: Float[np.ndarray, " pairs"] | float = 1.0


Losses = dict[str, list[NLL]]  # Each of LOSSES is the sum of its terms.


def as_examples(losses: Losses, seed: int, step: int) -> Towers[list[Example]]:
    examples: Towers[list[Example]] = Towers([], [])
    for name, terms in losses.items():
        rng = randomness(seed, f"dropout {name}", step)
        for mapping, sources, targets, weights in terms:
            count = sum(len(target) + 1 for target in targets)
            pairs = zip(
                sources,
                targets,
                np.broadcast_to(weights, len(targets)),
                rng.integers(2**32, size=len(targets)),
                strict=True,
            )
            examples[mapping.tower].extend(
                Example(source, target, mapping.tag, weight / count, LOSSES.index(name), noise)
                for source, target, weight, noise in pairs
                if weight  # It would add nothing.
            )
    return examples
