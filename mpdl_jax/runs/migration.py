"""Reads the optimizer state of every run-folder format."""

import jax.numpy as jnp
from optax import ScaleByAdamState

from mpdl_jax.models.discriminators import Discriminators
from mpdl_jax.runs.checkpoints import OPTIMIZER, Checkpoints
from mpdl_jax.settings.config import Method
from mpdl_jax.training.state import Optimizer


def restore_optimizer(checkpoints: Checkpoints, step: int, layout: Optimizer, method: Method) -> Optimizer:
    if checkpoints.format(step) > 1:
        return checkpoints.restore(step, OPTIMIZER, layout)
    # Format 1 has one Adam state for both discriminators. Its count is D_ỹ's: D_x sat out the freeze.
    counts, means, squares = (Discriminators(*pair) for pair in zip(*layout.discriminators, strict=True))
    shared = ScaleByAdamState(counts.style, means, squares)
    stored = checkpoints.restore(step, OPTIMIZER, layout._replace(discriminators=shared))  # type: ignore[arg-type]
    count, means, squares = stored.discriminators
    counts = Discriminators(jnp.maximum(count - method.freeze_steps, 0), count)
    return stored._replace(discriminators=Discriminators(*map(ScaleByAdamState, counts, means, squares)))
