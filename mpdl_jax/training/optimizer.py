"""Algorithm 1, line 14: one update from the summed gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from mpdl_jax.config import Method, Training
from mpdl_jax.devices import Tree
from mpdl_jax.model.mappings import Towers
from mpdl_jax.model.tower import Tower
from mpdl_jax.training.state import Optimizer

ADAM = optax.scale_by_adam(b1=0.9, b2=0.999)
STEPS_TO_DOUBLE_SCALE = 1000


class Descent(NamedTuple):
    towers: Towers[Tower]
    optimizer: Optimizer
    norm: Float[Array, ""]
    applied: Bool[Array, ""]


def learning_rate(training: Training, step: int) -> float:
    """It does not depend on `steps`, so a run can be extended."""
    warmup = max(training.warmup_steps, 1)
    if step <= warmup:
        return training.learning_rate * step / warmup
    if training.decay_steps is None:
        return training.learning_rate * (warmup / step) ** 0.5
    return training.learning_rate * max(
        0.1, 1 - 0.9 * (step - warmup) / max(training.decay_steps - warmup, 1)
    )


def loss_weights(method: Method, step: int) -> tuple[float, float, float, float]:
    """The λ of each of LOSSES."""
    dual = method.dual_weight * min(1, max(step - method.freeze_steps, 0) / max(method.dual_ramp_steps, 1))
    return (1.0, method.transfer_weight, dual, dual)


def descend(
    towers: Towers[Tower],
    optimizer: Optimizer,
    gradients: Towers[Tower],
    loss: Float[Array, ""],
    rate: Float[Array, ""],
    training: Training,
    scaled: bool,
) -> Descent:
    """AdamW under one clipping norm. A loss or gradient that is not finite changes no weight and no moment."""
    scale = optimizer.loss_scale if scaled else 1.0
    norm = jnp.sqrt(sum(jnp.vdot(gradient, gradient) for gradient in jax.tree.leaves(gradients))) / scale
    applied = jnp.isfinite(norm) & jnp.isfinite(loss)
    factor = jnp.minimum(1, training.clip_norm / norm) / scale
    directions, moments = ADAM.update(
        jax.tree.map(lambda gradient: gradient * factor, gradients), optimizer.towers
    )

    def move(path: jax.tree_util.KeyPath, weight: Array, direction: Array) -> Array:
        if "tags" in jax.tree_util.keystr(path):
            return weight - rate * training.tag_rate_factor * direction
        return weight - rate * (direction + training.weight_decay * (weight.ndim > 1) * weight)

    moved = (jax.tree.map_with_path(move, towers, directions), moments)
    towers, moments = choose(applied, moved, (towers, optimizer.towers))

    streak = jnp.where(applied, jnp.maximum(optimizer.streak, 0) + 1, jnp.minimum(optimizer.streak, 0) - 1)
    growth = jnp.where(applied, 1.0 + (streak % STEPS_TO_DOUBLE_SCALE == 0), 0.5) if scaled else 1.0
    optimizer = optimizer._replace(towers=moments, streak=streak, loss_scale=optimizer.loss_scale * growth)
    return Descent(towers, optimizer, norm, applied)


def choose(condition: Bool[Array, ""], when_true: Tree, when_false: Tree) -> Tree:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), when_true, when_false)
