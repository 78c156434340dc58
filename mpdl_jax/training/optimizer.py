"""Algorithm 1, line 14: one AdamW update from the summed gradients.

It is two programs, `update_moments` and `apply_moments`. As one Optax chain in one program, XLA keeps 2.0 GiB of
copies for DialoGPT-small's towers on a CPU, so Adam's last division is written out here.
"""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from mpdl_jax.method.mappings import Towers
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import Tree
from mpdl_jax.settings.config import Training
from mpdl_jax.training.state import Optimizer

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
ADAM = optax.scale_by_adam(BETA_1, BETA_2, EPSILON)
STEPS_TO_DOUBLE_SCALE = 1000


def learning_rate(training: Training) -> optax.Schedule:
    """Of the step, counted from 1. It does not read `steps`, so a run can be extended."""
    peak, warmup = training.learning_rate, max(training.warmup_steps, 1)

    def inverse_square_root(since_peak: Array) -> Array:
        return peak * jnp.sqrt(warmup / (warmup + since_peak))

    linear = training.decay_steps and optax.linear_schedule(peak, peak / 10, max(training.decay_steps - warmup, 1))
    return optax.join_schedules([optax.linear_schedule(0, peak, warmup), linear or inverse_square_root], [warmup])


def update_moments(
    optimizer: Optimizer, gradients: Towers[Tower], loss: Float[Array, ""], training: Training, scaled: bool
) -> tuple[Optimizer, Float[Array, ""]]:
    """Under one clipping norm, which is returned too. What is not finite changes no moment."""
    gradients = optax.tree.scale(1 / optimizer.loss_scale, gradients) if scaled else gradients
    norm = optax.tree.norm(gradients)
    applied = jnp.isfinite(norm) & jnp.isfinite(loss)
    clipped, _ = optax.clip_by_global_norm(training.clip_norm).update(gradients, optax.EmptyState())
    _, moments = ADAM.update(clipped, optimizer.towers)

    in_a_row = jnp.where(applied, optimizer.applied_in_a_row + 1, 0)
    growth = jnp.where(applied, 1.0 + (in_a_row % STEPS_TO_DOUBLE_SCALE == 0), 0.5) if scaled else 1.0
    return optimizer._replace(
        towers=choose(applied, moments, optimizer.towers),
        loss_scale=optimizer.loss_scale * growth,
        applied_in_a_row=in_a_row,
        skipped_in_a_row=jnp.where(applied, 0, optimizer.skipped_in_a_row + 1),
    ), norm


def apply_moments(
    towers: Towers[Tower], optimizer: Optimizer, rate: Float[Array, ""], training: Training
) -> Towers[Tower]:
    """Tags and adapters get larger rates, and only matrices decay."""

    def kind(path: jax.tree_util.KeyPath, weight: Array) -> str:
        name = jax.tree_util.keystr(path)
        return (
            "tag" if "tags" in name else "adapter" if "adapters" in name else "matrix" if weight.ndim > 1 else "vector"
        )

    def descent(factor: float, decay: float) -> optax.GradientTransformation:
        return optax.chain(optax.add_decayed_weights(decay), optax.scale_by_learning_rate(rate * factor))

    kinds = {
        "tag": descent(training.tag_rate_factor, 0),
        "adapter": descent(training.adapter_rate_factor, training.weight_decay),
        "matrix": descent(1, training.weight_decay),
        "vector": descent(1, 0),
    }
    count, means, squares = optimizer.towers
    weights, structure = jax.tree.flatten(towers)
    means = optax.tree.bias_correction(jax.tree.leaves(means), BETA_1, count)
    squares = optax.tree.bias_correction(jax.tree.leaves(squares), BETA_2, count)
    directions = [mean / (jnp.sqrt(square) + EPSILON) for mean, square in zip(means, squares, strict=True)]
    transform = optax.partition(kinds, [kind(*leaf) for leaf in jax.tree.leaves_with_path(towers)])
    changes, _ = transform.update(directions, transform.init(weights), weights)
    moved = choose(jnp.equal(optimizer.skipped_in_a_row, 0), optax.apply_updates(weights, changes), weights)
    return jax.tree.unflatten(structure, moved)


def choose(condition: Bool[Array, ""], when_true: Tree, when_false: Tree) -> Tree:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), when_true, when_false)
