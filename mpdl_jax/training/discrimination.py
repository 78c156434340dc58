"""How the discriminators learn: real text is positive; pseudo text, and for D_ỹ also S0 text, is negative."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.decode import as_text
from mpdl_jax.decoding.loop import Text
from mpdl_jax.model.discriminators import Discriminator, Discriminators
from mpdl_jax.training.optimizer import ADAM, choose

Sides = tuple[Sequence[Tokens], Sequence[Tokens]]  # (positives, negatives)
BATCHES_IN_LESSON = Discriminators(context=2, style=4)
NO_LESSONS: Discriminators[Sides] = Discriminators(((), ()), ((), ()))


class Lesson(NamedTuple):
    text: Text
    labels: Float[ArrayLike, " rows"]
    weights: Float[ArrayLike, " rows"]


def as_lesson(sides: Sides, rows: int, width: int, end_id: int) -> Lesson:
    """Both sides weigh the same. If one is empty, there is nothing to learn."""
    positives, negatives = sides
    labels, weights = np.zeros((2, rows), np.float32)
    if positives and negatives:
        labels[: len(positives)] = 1
        weights[: len(positives)] = 0.5 / len(positives)
        weights[len(positives) : len(positives) + len(negatives)] = 0.5 / len(negatives)
    return Lesson(as_text([*positives, *negatives], rows, width, end_id), labels, weights)


def lesson_loss(
    discriminators: Discriminators[Discriminator],
    embeddings: Float[Array, "vocabulary width"],
    lessons: Discriminators[Lesson],
) -> Float[Array, ""]:
    total = jnp.zeros(())
    for discriminator, (text, labels, weights) in zip(discriminators, lessons, strict=True):
        logits = discriminator(embeddings, text.tokens, text.lengths)
        total += (weights * optax.sigmoid_binary_cross_entropy(logits, labels)).sum()
    return total


def learn(
    discriminators: Discriminators[Discriminator],
    moments: optax.ScaleByAdamState,
    loss: Float[Array, ""],
    gradients: Discriminators[Discriminator],
    rate: float,
) -> tuple[Discriminators[Discriminator], optax.ScaleByAdamState]:
    """With no lesson the loss is 0, and nothing moves, not even by momentum."""
    directions, new_moments = ADAM.update(gradients, moments)
    moved = jax.tree.map(lambda weight, direction: weight - rate * direction, discriminators, directions)
    return choose((loss > 0) & jnp.isfinite(loss), (moved, new_moments), (discriminators, moments))
