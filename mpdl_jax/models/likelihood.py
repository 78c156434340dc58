"""The weighted loss of each target token in one micro-batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from data_pipeline.packing import MicroBatch
from mpdl_jax.models.backbone import Options
from mpdl_jax.models.layers import project
from mpdl_jax.models.tower import Tower

SHARES_OF_SLOTS = (0.75, 0.8, 0.84, 0.88, 0.92, 0.96, 1.0)  # About a tenth of a micro-batch's target slots are unused.
TokenLoss = Callable[[Float[Array, "targets vocabulary"], Int[Array, " targets"]], Float[Array, " targets"]]


class Head(NamedTuple):
    vocabulary: int  # Without the padding.
    smoothing: float
    sizes: tuple[int, ...]  # The loss is computed for the fewest of these slots that hold all targets.


def token_losses(
    tower: Tower, batch: MicroBatch, options: Options, smoothing: float, others: Mapping[int, TokenLoss] | None = None
) -> Float[Array, " targets"]:
    """The negative log-likelihood, except in the groups that `others` has a function of the log-probabilities for."""
    _, tokens, weights, groups = map(jnp.asarray, batch.targets)
    backbone = tower.backbone
    shares = SHARES_OF_SLOTS if backbone.head.size >= options.platform.skip_padding_from else (1.0,)
    head = Head(len(backbone.head), smoothing, tuple(sorted({round(share * len(tokens)) for share in shares})))
    used = jnp.where(weights != 0, jnp.arange(len(weights)) + 1, 0).max()
    states, weight = tower(batch, options), backbone.padded_head(options.platform)
    losses = token_nll(head, states, weight, tokens, used)
    if others:
        log_probs = jax.nn.log_softmax(project(states, weight, precise=True)[:, : head.vocabulary])
        for group, function in others.items():
            own = (groups == group) & (weights != 0)
            # The other targets get even odds, so that nothing there can make the function's gradient NaN.
            found = function(jnp.where(own[:, None], log_probs, -jnp.log(head.vocabulary)), tokens)
            losses = jnp.where(own, found, losses)
    return weights * losses


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def token_nll(
    head: Head,
    states: Float[Array, "targets width"],
    weight: Float[Array, "padded_vocabulary width"],
    tokens: Int[Array, " targets"],
    used: Int[Array, ""],
) -> Float[Array, " targets"]:
    """Cross-entropy of the first `used` targets. Its own gradient makes one pass over the logits, not five."""
    return _forward(head, states, weight, tokens, used)[0]


def _forward(head: Head, states: Array, weight: Array, tokens: Array, used: Array) -> tuple[Array, tuple[Array, ...]]:
    def first(size: int) -> list[Array]:
        logits = jnp.einsum("tw,vw->tv", states[:size].astype(weight.dtype), weight, preferred_element_type=jnp.float32)
        real = _without_padding(logits, head.vocabulary, -jnp.inf)
        highest = real.max(1)  # Kept apart from the sum: GPT-2's logits are large, and adding them would round.
        total = jnp.exp(real - highest[:, None]).sum(1)
        nll = jnp.log(total) + highest - (1 - head.smoothing) * logits[jnp.arange(size), tokens[:size]]
        if head.smoothing:
            nll -= head.smoothing * logits.sum(1) / head.vocabulary  # The padding's logits are 0.
        return [_to_length(array, len(tokens)) for array in (nll, logits, highest[:, None], total[:, None])]

    nll, *saved = _on_fewest_slots(first, head.sizes, used)
    return nll, (states, weight, tokens, used, *saved)


def _backward(head: Head, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, None, None]:
    states, weight, tokens, used, logits, highest, total = saved

    def first(size: int) -> tuple[Array, Array]:
        is_target = jnp.arange(len(weight)) == tokens[:size, None]
        wanted = (1 - head.smoothing) * is_target + head.smoothing / head.vocabulary
        errors = (jnp.exp(logits[:size] - highest[:size]) * (1 / total[:size]) - wanted) * cotangent[:size, None]
        errors = _without_padding(errors, head.vocabulary, 0).astype(weight.dtype)
        to_states = _to_length(jnp.matmul(errors, weight, preferred_element_type=jnp.float32), len(tokens))
        return to_states, jnp.einsum("tv,tw->vw", errors, states[:size].astype(weight.dtype))

    to_states, to_weight = _on_fewest_slots(first, head.sizes, used)
    return to_states, to_weight, None, None


def _on_fewest_slots(function: Callable[[int], Any], sizes: tuple[int, ...], used: Int[Array, ""]) -> Any:
    return jax.lax.switch((jnp.array(sizes) < used).sum(), [partial(function, size) for size in sizes])


def _to_length(array: Array, length: int) -> Array:
    return jnp.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


def _without_padding(values: Float[Array, "targets padded_vocabulary"], vocabulary: int, fill: float) -> Array:
    if values.shape[1] == vocabulary:
        return values
    return jnp.where(jnp.arange(values.shape[1]) < vocabulary, values, fill)


token_nll.defvjp(_forward, _backward)
