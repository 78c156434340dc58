"""The toy run's trained state, under any settings."""

import jax

from mpdl_jax.method.algorithm import pseudo_losses, pseudo_pairs, supervised_losses
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.training.initialization import resume
from mpdl_jax.training.memory import Planner
from mpdl_jax.training.train_step import Trainer
from tests.toy import STEPS

NEXT = STEPS + 1
NO_DROPOUT = {"model.dropout": 0.0, "model.attention_dropout": 0.0}


def trained(toy_run, overrides=None):
    stored = RunFolder.open(toy_run)
    config = with_overrides(stored.config, {"training.steps": 9999} | (overrides or {}))
    return Trainer.of(resume(config, RunFolder(toy_run, stored.manifest, config)))


def take_step(trainer, number=NEXT):
    step = trainer.step(number)
    return trainer.metrics(step), step.made


def dual_losses(trainer, number=NEXT):
    """The batch, the pseudo text and the pairs of a step that is not taken."""
    algorithm, batch = trainer.learner.algorithm, trainer.batch(number)
    made = pseudo_pairs(algorithm, trainer.learner, batch)
    return batch, made, supervised_losses(algorithm, batch, True) | pseudo_losses(algorithm, batch, made)


def snapshot(tree):
    return [array.copy() for array in jax.device_get(jax.tree.leaves(tree))]


def resident_bytes(learner):
    template = learner.decoder.template
    return Planner(learner.config, learner.programs, template, learner.state, learner.frozen, 0).resident_bytes()
