"""How a discriminator learns: one Adam step on its positive and negative texts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from mpdl_jax.decoding.text import Text, as_text
from mpdl_jax.method.pieces import Sides
from mpdl_jax.models.discriminators import classify
from mpdl_jax.training.optimizer import ADAM, choose

Embeddings = Float[Array, "vocabulary width"]


class Labelled(NamedTuple):
    text: Text
    labels: Float[ArrayLike, " rows"]
    weights: Float[ArrayLike, " rows"]


def as_labelled(sides: Sides, rows: int, width: int, end_id: int) -> Labelled:
    """Both sides weigh the same. If one is empty, there is nothing to learn."""
    positives, negatives = sides
    labels, weights = np.zeros((2, rows), np.float32)
    if len(positives) and len(negatives):
        labels[: len(positives)] = 1
        weights[: len(positives)] = 0.5 / len(positives)
        weights[len(positives) : len(positives) + len(negatives)] = 0.5 / len(negatives)
    return Labelled(as_text([*positives, *negatives], rows, width, end_id), labels, weights)


def update_discriminator(
    network: Any, moments: optax.ScaleByAdamState, batch: Labelled, embeddings: Embeddings, rate: float
) -> tuple[Any, optax.ScaleByAdamState, Float[Array, ""]]:
    """With no examples the loss is 0, and nothing moves: neither the weights, by momentum, nor Adam's step count."""

    def cross_entropy(network: Any) -> Array:
        logits = classify(network, embeddings, batch.text.tokens, batch.text.lengths)
        return (batch.weights * optax.sigmoid_binary_cross_entropy(logits, batch.labels)).sum()

    loss, gradients = jax.value_and_grad(cross_entropy)(network)
    directions, new_moments = ADAM.update(gradients, moments)
    moved = optax.apply_updates(network, optax.tree.scale(-rate, directions))
    return *choose((loss > 0) & jnp.isfinite(loss), (moved, new_moments), (network, moments)), loss
