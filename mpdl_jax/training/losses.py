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
    logits = jnp.einsum("tw,vw->tv", states.astype(head.dtype), head, preferred_element_type=jnp.float32)
    highest = logits.max(1)  # Kept apart from the sum: GPT-2's logits are large, and adding them would round.
    total = jnp.exp(logits - highest[:, None]).sum(1)
    nll = jnp.log(total) + highest - (1 - smoothing) * logits[jnp.arange(len(tokens)), tokens]
    if smoothing:
        nll -= smoothing * logits.mean(1)
    return nll, (states, head, tokens, logits, highest[:, None], total[:, None])


def _backward(smoothing: float, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, None]:
    states, head, tokens, logits, highest, total = saved
    wanted = (1 - smoothing) * (jnp.arange(len(head)) == tokens[:, None]) + smoothing / len(head)
    errors = ((jnp.exp(logits - highest) * (1 / total) - wanted) * cotangent[:, None]).astype(head.dtype)
    to_states = jnp.matmul(errors, head, preferred_element_type=jnp.float32)
    return to_states, jnp.einsum("tv,tw->vw", errors, states.astype(head.dtype)), None


token_nll.defvjp(_forward, _backward)
