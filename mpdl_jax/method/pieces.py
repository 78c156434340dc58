"""The values that a method is made of. The paper's and a researcher's are the same kind of thing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipeline.errors import UserError
from data_pipeline.tokenizer import Tokens
from mpdl_jax.method.batch import TEXTS, Batch, Pseudo
from mpdl_jax.method.mappings import Mapping

PAPER_DISCRIMINATORS = ("context", "style")  # D_x and D_ỹ.
Made = dict[str, Pseudo]  # By chain. It is empty during the freeze.
Sides = tuple[Sequence[Tokens], Sequence[Tokens]]  # Positive texts, and negative ones.


class Pairs(NamedTuple):
    """Their loss is Σ weight · -log p(target | source), over the unweighted count of all their target tokens."""

    mapping: Mapping
    sources: Sequence[Tokens]
    targets: Sequence[Tokens]
    weights: Float[np.ndarray, " pairs"] | float = 1.0


Losses = dict[str, list[Pairs]]  # By term.


@dataclass(frozen=True)
class Term:
    """One term of the mixed loss: the sum of the losses of its `pairs`."""

    pairs: Callable[[Batch, Made], list[Pairs]]
    weight: float | Callable[[int], float] = 1.0  # Its λ, or a function of the step.
    chains: tuple[str, ...] = ()  # Those that `pairs` reads. Such a term starts after the freeze,
    in_freeze: bool = False  # unless this is set.
    # (log_probs [targets, vocabulary], tokens [targets]) -> [targets], in JAX. It stands in for -log p.
    token_loss: Callable[[Any, Any], Any] | None = None

    def weight_at(self, step: int) -> float:
        return self.weight(step) if callable(self.weight) else self.weight


@dataclass(frozen=True)
class Chain:
    """Decodes one field of the batch through `passes` in turn, with the current weights and no gradient."""

    start: str
    passes: tuple[Mapping, ...]
    # The name of a discriminator, or a function that gives each row a weight. None gives them all 1.
    weight: str | Callable[[Batch, Pseudo], Sequence[float] | Float[np.ndarray, " rows"]] | None = None


@dataclass(frozen=True)
class Discriminator:
    """A classifier of texts that learns beside the towers, one update a step."""

    examples: Callable[[Batch, Made], Sides]  # If either side is empty, it sits that step out.
    # (embedding width, nnx.Rngs) -> a Flax NNX module, which maps the embedded tokens [rows, length, width] and
    # their mask [rows, length] to logits [rows]. None is the kind that method.discriminator names.
    network: Callable[[int, Any], Any] | None = None
    batches: int = 2  # The most examples of one step, in multiples of the batch size.


@dataclass
class Algorithm:
    """Each entry's name is its name in the logs, the plots and the checkpoints."""

    terms: dict[str, Term]
    chains: dict[str, Chain]
    discriminators: dict[str, Discriminator]

    def check(self) -> None:
        """Raises a UserError if the pieces do not fit together."""
        for name in (*self.terms, *self.chains, *self.discriminators):
            if not (isinstance(name, str) and name.isidentifier()) or name in ("discriminator", "backbone"):
                raise UserError(f"{name!r} cannot name a piece of an algorithm. Use another name, such as my_term.")
        if not self.terms:
            raise UserError("The algorithm has no terms. Start from paper_algorithm(config).")
        for name, term in self.terms.items():
            _require_known(f"The term {name} reads the chain", term.chains, self.chains)
        for name, chain in self.chains.items():
            _require_known(f"The chain {name} starts at", [chain.start], TEXTS)
            if isinstance(chain.weight, str):
                _require_known(f"The chain {name} is weighted by", [chain.weight], self.discriminators)
            if not chain.passes or not all(isinstance(mapping, Mapping) for mapping in chain.passes):
                raise UserError(f"The chain {name} needs a tuple of mappings as its passes, such as (X_TO_S,).")
        for name in PAPER_DISCRIMINATORS:
            if name not in self.discriminators or self.discriminators[name].network:
                raise UserError(f"Every run has the discriminator {name}, with our network. Give yours another name.")

    def describe(self) -> dict[str, str]:
        """As much as can be compared when a run is resumed. Functions cannot be."""

        def shown(value: object) -> str:
            return "a function" if callable(value) else str(float(value) if isinstance(value, int) else value)

        terms = {f"term {name}": f"of weight {shown(term.weight)}" for name, term in self.terms.items()}
        chains = {
            f"chain {name}": f"from {one.start} through {list(map(tuple, one.passes))}, weight {shown(one.weight)}"
            for name, one in self.chains.items()
        }
        return terms | chains | {f"discriminator {name}": "there" for name in self.discriminators}


def _require_known(what: str, names: Sequence[str], known: Any) -> None:
    for name in names:
        if name not in known:
            raise UserError(f"{what} {name!r}, which does not exist. Choose from: {', '.join(known) or 'nothing'}.")
