"""Algorithm 1, line 14: one update from the summed gradients."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float

from mpdl_jax.method.mappings import Towers
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import Tree
from mpdl_jax.settings.config import Method, Training
from mpdl_jax.training.state import Optimizer

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
ADAM = optax.scale_by_adam(BETA_1, BETA_2, EPSILON)
STEPS_TO_DOUBLE_SCALE = 1000


def learning_rate(training: Training, step: int) -> float:
    """It does not depend on `steps`, so a run can be extended."""
    warmup = max(training.warmup_steps, 1)
    if step <= warmup:
        return training.learning_rate * step / warmup
    if training.decay_steps is None:
        return training.learning_rate * (warmup / step) ** 0.5
    return training.learning_rate * max(0.1, 1 - 0.9 * (step - warmup) / max(training.decay_steps - warmup, 1))


def loss_weights(method: Method, step: int) -> tuple[float, float, float, float]:
    """The λ of each of LOSSES."""
    dual = method.dual_weight * min(1, max(step - method.freeze_steps, 0) / max(method.dual_ramp_steps, 1))
    return (1.0, method.transfer_weight, dual, dual)


def absorb(
    optimizer: Optimizer, gradients: Towers[Tower], loss: Float[Array, ""], training: Training, scaled: bool
) -> tuple[Optimizer, Float[Array, ""]]:
    """Adam's moments, under one clipping norm, which is returned too. What is not finite changes no moment."""
    scale = optimizer.loss_scale if scaled else 1.0
    norm = jnp.sqrt(sum(jnp.vdot(gradient, gradient) for gradient in jax.tree.leaves(gradients))) / scale
    applied = jnp.isfinite(norm) & jnp.isfinite(loss)
    factor = jnp.minimum(1, training.clip_norm / norm) / scale
    _, moments = ADAM.update(jax.tree.map(lambda gradient: gradient * factor, gradients), optimizer.towers)

    streak = jnp.where(applied, jnp.maximum(optimizer.streak, 0) + 1, jnp.minimum(optimizer.streak, 0) - 1)
    growth = jnp.where(applied, 1.0 + (streak % STEPS_TO_DOUBLE_SCALE == 0), 0.5) if scaled else 1.0
    moments = choose(applied, moments, optimizer.towers)
    return optimizer._replace(towers=moments, streak=streak, loss_scale=optimizer.loss_scale * growth), norm


def descend(
    towers: Towers[Tower], optimizer: Optimizer, rate: Float[ArrayLike, ""], training: Training
) -> Towers[Tower]:
    """AdamW's step from the moments that `absorb` left. Tags get a larger rate, and only matrices decay."""
    count, means, squares = optimizer.towers

    def move(path: jax.tree_util.KeyPath, weight: Array, mean: Array, square: Array) -> Array:
        direction = mean / (1 - BETA_1**count) / (jnp.sqrt(square / (1 - BETA_2**count)) + EPSILON)
        if "tags" in jax.tree_util.keystr(path):
            return weight - rate * training.tag_rate_factor * direction
        return weight - rate * (direction + training.weight_decay * (weight.ndim > 1) * weight)

    return choose(jnp.greater(optimizer.streak, 0), jax.tree.map_with_path(move, towers, means, squares), towers)


def choose(condition: Bool[Array, ""], when_true: Tree, when_false: Tree) -> Tree:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), when_true, when_false)
