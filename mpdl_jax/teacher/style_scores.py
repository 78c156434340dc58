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


class StyleScorer:
    def __init__(self, base: BaseModel, styled: Sequence[str], plain: Sequence[str], seed: int) -> None:
        self._base, sides = base, (styled, plain)
        self._network = Classifier("ffn", base.architecture.width, randomness(seed, "teacher's discriminator"))
        moments, (encoded, embeddings) = ADAM.init(self._network), self._encoded([*styled, *plain])
        for step in range(1, STEPS + 1):
            first, second = (draw(len(side), EACH_SIDE, seed, "teacher", step) for side in sides)
            texts = [encoded[row] for row in first], [encoded[len(styled) + row] for row in second]
            batch = as_labelled(texts, 2 * EACH_SIDE, WIDTH, 0)
            self._network, moments, _ = _update(self._network, moments, batch, embeddings, RATE)

    def __call__(self, texts: Sequence[str]) -> list[float]:
        """The probability that each has the style."""
        encoded, embeddings = self._encoded(texts)
        parts = (as_text(encoded[start : start + ROWS], ROWS, WIDTH, 0) for start in range(0, len(texts), ROWS))
        logits = [_classify(self._network, embeddings, part.tokens, part.lengths) for part in parts]
        return expit(np.concatenate([np.empty(0), *logits])[: len(texts)]).round(4).tolist()

    def _encoded(self, texts: Sequence[str]) -> tuple[list[Tokens], Float[jax.Array, "used width"]]:
        """Over only the embeddings that they use, since a large model's whole table would take a gigabyte."""
        encoded = [tokens[:WIDTH] for tokens in self._base.tokenizer.encode(texts)]
        used = np.unique(np.concatenate([np.zeros(1, np.int32), *encoded]))
        table = np.asarray(self._base.stored[embedding_name(self._base.architecture)])[used].astype(np.float32)
        padded = np.pad(table, ((0, -len(used) % 2048), (0, 0)))  # So that few sizes are compiled.
        return [used.searchsorted(tokens) for tokens in encoded], jax.device_put(padded)
