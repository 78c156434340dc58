"""The weighted loss of each target token in one micro-batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from data_pipeline.packing import MicroBatch
from mpdl_jax.models.backbone import Options
from mpdl_jax.models.matrices import FrozenMatrix
from mpdl_jax.models.products import project, weight_gradient
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.platform import Platform

SHARES_OF_SLOTS = (0.78, 0.86, 0.93, 1.0)  # About a tenth of a micro-batch's target slots are unused.
PerTarget = Float[Array, " targets"]
TokenLoss = Callable[[Float[Array, "targets vocabulary"], Int[Array, " targets"]], PerTarget]


class Head(NamedTuple):
    vocabulary: int  # Without the padding.
    smoothing: float
    platform: Platform
    is_trained: bool


def weighted_loss(
    tower: Tower,
    batch: MicroBatch,
    options: Options,
    smoothing: float,
    others: Mapping[int, TokenLoss] | None = None,
    factors: Float[ArrayLike, "*targets"] = 1.0,
) -> tuple[Float[Array, ""], PerTarget]:
    """Each target's loss, which has no gradient, and before it their sum times `factors`, which has.

    A loss is the negative log-likelihood, except in the groups that `others` has a function of log-probabilities for.
    """
    _, tokens, weights, groups = map(jnp.asarray, batch.targets)
    head = Head(len(tower.backbone.head), smoothing, options.platform, tower.adapters is None)
    states, table, padded = tower(batch, options), tower.backbone.head, tower.backbone.padded_head(options.platform)
    plain = weights * ~jnp.isin(groups, jnp.array(list(others or ()), int))
    targets = (tokens, plain, jnp.broadcast_to(factors, plain.shape))
    total, losses = cross_entropy(head, states, table, jax.lax.stop_gradient(padded), targets)
    if others:
        weight = padded.values if head.is_trained else padded
        log_probs = jax.nn.log_softmax(project(states, weight, head.platform, precise=True)[:, : head.vocabulary])
        for group, function in others.items():
            own = (groups == group) & (weights != 0)
            # The other targets get even odds, so that nothing there can make the function's gradient NaN.
            found = function(jnp.where(own[:, None], log_probs, -jnp.log(head.vocabulary)), tokens)
            found = jnp.where(own, weights * found, 0)
            total, losses = total + (factors * found).sum(), losses + found
    return total, jax.lax.stop_gradient(losses)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def cross_entropy(
    head: Head,
    states: Float[Array, "targets width"],
    table: Any,
    weight: FrozenMatrix,
    targets: tuple[Int[Array, " targets"], PerTarget, PerTarget],
) -> tuple[Float[Array, ""], PerTarget]:
    """Its gradient is made along with it, a chunk of targets at a time, so no logits wait for the backward pass.

    `weight` is `table` as it is multiplied, and `table` gets its gradient. `targets` are tokens, weights and factors.
    """
    return _forward(head, states, table, weight, targets)[0]


def _forward(head: Head, states: Array, _: Any, weight: FrozenMatrix, targets: tuple[Array, ...]) -> Any:
    tokens, _, factors = targets
    count = -(-len(tokens) * len(weight) // head.platform.logits_at_once)
    targets = (states, *targets)
    if count == 1:
        losses, to_states, to_weight = _on_fewest_slots(head, weight, *targets)
    else:

        def add_chunk(earlier: Any, chunk: tuple[Array, ...]) -> tuple[Any, tuple[Array, Array]]:
            losses, to_states, to_weight = _on_fewest_slots(head, weight, *chunk)
            return jax.tree.map(jnp.add, earlier, to_weight), (losses, to_states)

        size = -(-len(tokens) // (8 * count)) * 8
        chunks = tuple(_to_length(part, count * size).reshape(count, size, *part.shape[1:]) for part in targets)
        to_weight, found = jax.lax.scan(add_chunk, jnp.zeros(weight.shape) if head.is_trained else None, chunks)
        losses, to_states = (part.reshape(-1, *part.shape[2:])[: len(tokens)] for part in found)
    to_table = to_weight[: head.vocabulary] if head.is_trained else None
    return ((factors * losses).sum(), losses), (to_states, to_table)


def _backward(head: Head, gradients: tuple[Array, Array | None], cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    return *jax.tree.map(lambda part: part * cotangents[0], gradients), None, None


def _on_fewest_slots(head: Head, weight: Any, states: Array, tokens: Array, weights: Array, factors: Array) -> Any:
    """The losses, and the gradients of the states and the weight. Unused slots are at the end, and can be left out."""

    def first(size: int) -> tuple[Array, Array, Array | None]:
        logits, pull_back = jax.vjp(lambda own: project(own, weight, head.platform, precise=True), states[:size])
        real = _without_padding(logits, head.vocabulary, -jnp.inf)
        highest = real.max(1)  # Kept apart from the sum: GPT-2's logits are large, and adding them would round.
        total = jnp.exp(real - highest[:, None]).sum(1)
        nll = jnp.log(total) + highest - (1 - head.smoothing) * logits[jnp.arange(size), tokens[:size]]
        if head.smoothing:
            nll -= head.smoothing * logits.sum(1) / head.vocabulary  # The padding's logits are 0.
        is_target = jnp.arange(len(weight)) == tokens[:size, None]
        wanted = (1 - head.smoothing) * is_target + head.smoothing / head.vocabulary
        errors = (jnp.exp(logits - highest[:, None]) * (1 / total[:, None]) - wanted) * (weights * factors)[:size, None]
        (to_states,) = pull_back(errors := _without_padding(errors, head.vocabulary, 0))
        to_weight = weight_gradient(errors, states[:size], head.platform).astype("f4") if head.is_trained else None
        return _to_length(weights[:size] * nll, len(tokens)), _to_length(to_states, len(tokens)), to_weight

    shares = SHARES_OF_SLOTS if weight.size >= head.platform.skip_padding_from else (1.0,)
    sizes = sorted({round(share * len(tokens)) for share in shares})
    used = jnp.where(weights != 0, jnp.arange(len(weights)) + 1, 0).max()
    return jax.lax.switch((jnp.array(sizes) < used).sum(), [partial(first, size) for size in sizes])


def _to_length(array: Array, length: int) -> Array:
    return jnp.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


def _without_padding(values: Float[Array, "targets padded_vocabulary"], vocabulary: int, fill: float) -> Array:
    if values.shape[1] == vocabulary:
        return values
    return jnp.where(jnp.arange(values.shape[1]) < vocabulary, values, fill)


cross_entropy.defvjp(_forward, _backward)
