"""The pairs of a step's terms, as the examples that each tower is to be packed with."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.batches import randomness
from data_pipeline.errors import UserError
from data_pipeline.packing import Examples
from data_pipeline.tokenizer import Tokens
from mpdl_jax.method.mappings import Towers
from mpdl_jax.method.pieces import Losses, Pairs
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.styles import Mix


def as_examples(losses: Losses, terms: Sequence[str], config: Config, step: int, mix: Mix) -> Towers[list[Examples]]:
    """An example's group is the place of its term in `terms`."""
    examples: Towers[list[Examples]] = Towers([], [])
    for name, several in losses.items():
        if not isinstance(several, list) or not all(isinstance(pairs, Pairs) for pairs in several):
            raise UserError(f"The term {name} must return a list of Pairs.")
        rng = randomness(config.seed, f"dropout {name}", step)
        for mapping, sources, targets, weights in several:
            if len(sources) != len(targets) or np.shape(weights) not in ((), (len(targets),)):
                raise UserError(f"The term {name} must give as many sources as targets, and one weight or one each.")
            require_short([*sources, *targets], config, f"The term {name}")
            shares = np.divide(weights, max(sum(map(len, targets)) + len(targets), 1))
            noise = rng.integers(2**32, size=len(targets))
            examples[mapping.tower].append(
                Examples(sources, targets, mix.tag(mapping.tag), shares, terms.index(name), noise)
            )
    return examples


def require_short(sentences: Sequence[Tokens], config: Config, owner: str) -> None:
    if len(sentences) and (isinstance(sentences[0], str) or max(map(len, sentences)) > config.data.max_tokens):
        raise UserError(f"{owner} must give arrays of at most data.max_tokens ({config.data.max_tokens}) token ids.")
