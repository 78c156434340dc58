"""The changes to the logits that chat front ends ask for, besides a run's own decoding."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Penalties(NamedTuple):
    """The first three count only the reply's own tokens."""

    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    min_p: float = 0.0
    bias: Mapping[int, float] = {}

    def applied(
        self, logits: Float[np.ndarray, " vocabulary"], tokens: Sequence[int]
    ) -> Float[np.ndarray, " vocabulary"]:
        """A copy."""
        logits, (said, counts) = logits.copy(), np.unique(np.array(tokens, int), return_counts=True)
        scaled = np.where(logits[said] > 0, logits[said] / self.repetition, logits[said] * self.repetition)
        logits[said] = scaled - self.presence - self.frequency * counts
        logits[list(self.bias)] += list(self.bias.values())
        return logits
