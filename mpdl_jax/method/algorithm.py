"""Algorithm 1 of the paper, for any terms, chains and discriminators. The comments give its line numbers."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from data_pipeline.errors import UserError
from mpdl_jax.method.batch import Batch
from mpdl_jax.method.pieces import Algorithm, Chain, Losses, Made, Sides
from mpdl_jax.settings.config import Method

PRETRAINING_BATCHES = 16  # Of pseudo text, which the `pred` discriminators see over and over.


class Learner(Protocol):
    """Whatever holds the weights. It is free to queue and reorder the work of one step."""

    def add_losses(self, losses: Losses) -> None: ...

    def decode_chains(self, chains: dict[str, Chain], batch: Batch) -> Made: ...

    def train_discriminators(self, examples: dict[str, Sides]) -> Any: ...

    def apply_gradients(self, step: int) -> Any: ...


class Step(NamedTuple):
    number: int
    terms: tuple[str, ...]  # Those that took part.
    made: Made
    outcome: Any  # What the learner returned, as is the next.
    discriminator_losses: Any


def train_step(algorithm: Algorithm, method: Method, learner: Learner, batch: Batch) -> Step:
    dual = batch.step > method.freeze_steps  # 8
    supervised = supervised_losses(algorithm, batch, dual)  # 6, 7
    learner.add_losses(supervised)
    made = pseudo_pairs(algorithm, learner, batch) if dual else {}  # 11
    on_pseudo = pseudo_losses(algorithm, batch, made)  # 12
    learner.add_losses(on_pseudo)
    outcome = learner.apply_gradients(batch.step)  # 14
    frozen = dual and method.discriminator_pretrain_steps
    discriminator_losses = [] if frozen else learner.train_discriminators(_examples(algorithm, batch, made))
    return Step(batch.step, (*supervised, *on_pseudo), made, outcome, discriminator_losses)


def supervised_losses(algorithm: Algorithm, batch: Batch, dual: bool) -> Losses:
    ready = {name: term for name, term in algorithm.terms.items() if not term.chains or (term.in_freeze and not dual)}
    return {name: term.pairs(batch, {}) for name, term in ready.items()}


def pseudo_losses(algorithm: Algorithm, batch: Batch, made: Made) -> Losses:
    return {name: term.pairs(batch, made) for name, term in algorithm.terms.items() if term.chains and made}


def pseudo_pairs(algorithm: Algorithm, learner: Learner, batch: Batch) -> Made:
    """The learner applies the discriminators, on its devices. Weights from a function are applied here."""
    made = learner.decode_chains(algorithm.chains, batch)
    for name, chain in algorithm.chains.items():
        if callable(chain.weight):
            weights, usable = np.asarray(chain.weight(batch, made[name]), float), made[name].usable
            if weights.shape != usable.shape or not np.isfinite(weights[usable]).all():
                raise UserError(f"The weight function of the chain {name} must give {len(usable)} finite numbers.")
            made[name] = made[name]._replace(weights=np.where(usable, weights, 0.0))
    return made


def pretrain_discriminators(
    algorithm: Algorithm, method: Method, learner: Learner, draw: Callable[[int, str], Batch]
) -> None:
    """`pred`: they learn from the towers as the freeze left them, before their first weight is used."""
    made: list[Made] = []
    for step in range(1, method.discriminator_pretrain_steps + 1):
        batch = draw(step, "pretraining ")
        if len(made) < PRETRAINING_BATCHES:
            made.append(pseudo_pairs(algorithm, learner, batch))
        learner.train_discriminators(_examples(algorithm, batch, made[(step - 1) % PRETRAINING_BATCHES]))


def _examples(algorithm: Algorithm, batch: Batch, made: Made) -> dict[str, Sides]:
    return {name: discriminator.examples(batch, made) for name, discriminator in algorithm.discriminators.items()}
