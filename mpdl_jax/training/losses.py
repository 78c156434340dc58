"""The weighted negative log-likelihood of one micro-batch."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from data_pipeline.packing import MicroBatch
from mpdl_jax.model.tower import Options, Tower


def weighted_nll(tower: Tower, batch: MicroBatch, options: Options, smoothing: float) -> Float[Array, " targets"]:
    states = tower(batch.rows, jnp.asarray(batch.targets.places), options)
    return jnp.asarray(batch.targets.weights) * token_nll(
        states, tower.head, jnp.asarray(batch.targets.tokens), smoothing
    )


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def token_nll(
    states: Float[Array, "targets width"],
    head: Float[Array, "vocabulary width"],
    tokens: Int[Array, " targets"],
    smoothing: float,
) -> Float[Array, " targets"]:
    """Cross-entropy under the vocabulary head. Its own gradient makes one pass over the logits, not five."""
    return _forward(states, head, tokens, smoothing)[0]


def _forward(states: Array, head: Array, tokens: Array, smoothing: float) -> tuple[Array, tuple[Array, ...]]:
    logits = jnp.einsum("vw,tw->vt", head, states.astype(head.dtype), preferred_element_type=jnp.float32)
    highest = logits.max(0)  # Kept apart from the sum: GPT-2's logits are large, and adding them would round.
    total = jnp.exp(logits - highest).sum(0)
    nll = jnp.log(total) + highest - (1 - smoothing) * logits[tokens, jnp.arange(len(tokens))]
    if smoothing:
        nll -= smoothing * logits.mean(0)
    return nll, (states, head, tokens, logits, highest, total)


def _backward(smoothing: float, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, None]:
    states, head, tokens, logits, highest, total = saved
    wanted = (1 - smoothing) * (jnp.arange(len(head))[:, None] == tokens) + smoothing / len(head)
    errors = ((jnp.exp(logits - highest) * (1 / total) - wanted) * cotangent).astype(head.dtype)
    to_states = jnp.einsum("vt,vw->tw", errors, head, preferred_element_type=jnp.float32)
    return to_states, errors @ states.astype(head.dtype), None


token_nll.defvjp(_forward, _backward)
