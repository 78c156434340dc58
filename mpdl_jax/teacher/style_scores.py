"""D_ỹ before the run has one: the same network, trained on the real lines against plain text."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import expit

from data_pipeline.batches import draw, randomness
from data_pipeline.tokenizer import Tokens
from mpdl_jax.decoding.text import as_text
from mpdl_jax.models.discriminators import Classifier, classify
from mpdl_jax.models.pretrained import BaseModel
from mpdl_jax.models.tensors import embedding_name
from mpdl_jax.training.discrimination import as_labelled, update_discriminator
from mpdl_jax.training.optimizer import ADAM

STEPS, EACH_SIDE, RATE, ROWS = 120, 32, 2e-4, 256
WIDTH = 48  # Tokens. The first so many show a text's style.

_update, _classify = jax.jit(update_discriminator), jax.jit(classify)


def style_scores(
    base: BaseModel, styled: Sequence[str], plain: Sequence[str], texts: Sequence[str], seed: int
) -> list[float]:
    """The probability that each of `texts` has the style."""
    (*sides, judged), embeddings = _encoded(base, (styled, plain, texts))
    network = Classifier("ffn", base.architecture.width, randomness(seed, "teacher's discriminator"))
    moments = ADAM.init(network)
    for step in range(1, STEPS + 1):
        first, second = ([side[row] for row in draw(len(side), EACH_SIDE, seed, "teacher", step)] for side in sides)
        batch = as_labelled((first, second), 2 * EACH_SIDE, WIDTH, 0)
        network, moments, _ = _update(network, moments, batch, embeddings, RATE)
    parts = (as_text(judged[start : start + ROWS], ROWS, WIDTH, 0) for start in range(0, len(judged), ROWS))
    logits = np.concatenate([_classify(network, embeddings, part.tokens, part.lengths) for part in parts])
    return expit(logits[: len(texts)].astype(float)).round(5).tolist()


def _encoded(
    base: BaseModel, groups: Sequence[Sequence[str]]
) -> tuple[list[list[Tokens]], Float[jax.Array, "used width"]]:
    """Over only the embeddings that they use, since a large model's whole table would take a gigabyte."""
    encoded = [[tokens[:WIDTH] for tokens in base.tokenizer.encode(group)] for group in groups]
    used = np.unique(np.concatenate([tokens for group in encoded for tokens in group]))
    table = np.asarray(base.stored[embedding_name(base.architecture)])[used].astype(np.float32)
    padded = np.pad(table, ((0, -len(used) % 2048), (0, 0)))  # So that few sizes are compiled.
    return [[used.searchsorted(tokens) for tokens in group] for group in encoded], jax.device_put(padded)
