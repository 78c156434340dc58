"""Signs that the dual stage has stopped teaching anything."""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from mpdl_jax.method.batch import Pseudo

WINDOW_STEPS = 10
QUIET_STEPS = 200  # Before the same warning is given again.
NAMES = {
    "x": "pseudo contexts",
    "y": "pseudo styled replies",
    "into_s0": "back-translations into S0",
    "into_s1": "back-translations into S1",
}


class Health:
    def __init__(self, weighted_chains: set[str]) -> None:
        self._weighted_chains = weighted_chains
        self._recent: dict[str, deque[Pseudo]] = defaultdict(lambda: deque(maxlen=WINDOW_STEPS))
        self._last_given: dict[str, int] = {}

    def warnings(self, step: int, pseudo: dict[str, Pseudo]) -> Iterator[str]:
        for chain, made in pseudo.items():
            self._recent[chain].append(made)
            for message in self._findings(chain, made):
                if step - self._last_given.get(message, -QUIET_STEPS) >= QUIET_STEPS:
                    self._last_given[message] = step
                    yield f"Step {step}: {message}"

    def _findings(self, chain: str, made: Pseudo) -> Iterator[str]:
        name, recent = NAMES.get(chain, f"texts of the chain {chain}"), self._recent[chain]
        if not made.usable.any():
            yield f"all {name} are empty or unfinished, and teach nothing. Try more --freeze-steps."
        rows = [
            (source.tobytes(), text.tobytes(), weight)
            for batch in recent
            for source, text, weight, usable in zip(
                batch.sources, batch.texts, batch.weights, batch.usable, strict=True
            )
            if usable
        ]
        if len(recent) < WINDOW_STEPS or len(rows) < WINDOW_STEPS:
            return
        sources, texts, weights = zip(*rows, strict=True)
        if len(set(texts)) <= 0.2 * len(set(sources)):
            hotter = "a higher method.reply_pass.temperature, or " if chain in ("x", "y") else ""
            yield f"most {name} are identical. Try {hotter}a lower learning rate."
        if sum(source == text for source, text, _ in rows) > len(rows) / 2:
            yield f"most {name} echo their source. Try more --freeze-steps, or a higher training.tag_rate_factor."
        if chain in self._weighted_chains:
            if np.mean(weights) < 0.05:
                yield f"the weights of {name} sit near 0, which mutes them. Try a lower training.discriminator_rate."
            if np.mean(weights) > 0.98:
                yield f"the weights of {name} sit near 1, so their discriminator filters nothing."
