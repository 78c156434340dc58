"""The toy run's trained state, under any settings."""

import jax

from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runs.journal import metrics_row
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.training.start import build_algorithm, resume
from tests.toy import STEPS

NEXT = STEPS + 1
NO_DROPOUT = {"model.dropout": 0.0, "model.attention_dropout": 0.0}


def trained(toy_run, overrides=None):
    stored = RunFolder.open(toy_run)
    config = with_overrides(stored.config, {"training.steps": 9999} | (overrides or {}))
    return build_algorithm(resume(config, RunFolder(toy_run, stored.manifest, config)))


def take_step(algorithm, number=NEXT):
    step = algorithm.step(number)
    return metrics_row(step._replace(outcome=jax.device_get(step.outcome)), 0.0), step.pseudo


def snapshot(tree):
    return [array.copy() for array in jax.device_get(jax.tree.leaves(tree))]
