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
from mpdl_jax.models.discriminators import Discriminator, Discriminators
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
    discriminator: Discriminator, embeddings: Float[Array, "vocabulary width"], lesson: Lesson
) -> Float[Array, ""]:
    logits = discriminator(embeddings, lesson.text.tokens, lesson.text.lengths)
    return (lesson.weights * optax.sigmoid_binary_cross_entropy(logits, lesson.labels)).sum()


def learn(
    discriminator: Discriminator,
    moments: optax.ScaleByAdamState,
    lesson: Lesson,
    embeddings: Float[Array, "vocabulary width"],
    rate: float,
) -> tuple[Discriminator, optax.ScaleByAdamState, Float[Array, ""]]:
    """With no lesson the loss is 0, and nothing moves: neither the weights, by momentum, nor Adam's step count."""
    loss, gradients = jax.value_and_grad(lesson_loss)(discriminator, embeddings, lesson)
    directions, new_moments = ADAM.update(gradients, moments)
    moved = jax.tree.map(lambda weight, direction: weight - rate * direction, discriminator, directions)
    return *choose((loss > 0) & jnp.isfinite(loss), (moved, new_moments), (discriminator, moments)), loss
