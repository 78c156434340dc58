"""A cross-encoder that says whether a reply answers its context, whatever its style. It only ever scores."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from data_pipeline.errors import UserError
from data_pipeline.text import restore
from mpdl_jax.evaluation.judges.bert_training import (
    Encoder,
    Recipe,
    fine_tune,
    load_bert,
    text_logits,
    weights_checksum,
    with_arrays,
)
from mpdl_jax.evaluation.judges.relevance_examples import Example, JudgeText, examples, read_corpora
from mpdl_jax.evaluation.judges.style import cached
from mpdl_jax.models.pretrained import locate_model
from mpdl_jax.runtime.flat import named_arrays
from mpdl_jax.settings.config import Evaluation
from mpdl_jax.terminal import err

OPTION = "--set evaluation.relevance_model"
TRAINING_PAIRS, HELD_OUT_PAIRS = 6600, 400
LEARNING_RATE = 4e-5
FROZEN_SHARE = 0.5  # Of the layers, from the bottom. It saves a third of the time.
HEAD_SCALE = 0.25  # The next-sentence head is far too sure of itself to start from as it is.
Pair = tuple[str, str]


@dataclass(frozen=True)
class RelevanceJudge:
    probabilities: Callable[[Sequence[Pair]], Float[np.ndarray, " pairs"]]
    about: dict[str, Any]
    _known: dict[Pair, float] = field(default_factory=dict)  # Baselines and positions repeat many pairs.

    def __call__(self, contexts: Sequence[str], replies: Sequence[str]) -> Float[np.ndarray, " pairs"]:
        """From 0 to 100. An empty reply answers nothing."""
        pairs = [(restore(context), restore(reply)) for context, reply in zip(contexts, replies, strict=True)]
        if new := [pair for pair in dict.fromkeys(pairs) if pair[1] and pair not in self._known]:
            self._known.update(zip(new, self.probabilities(new).tolist(), strict=True))
        return np.array([100 * self._known.get(pair, 0.0) for pair in pairs])


def fetch(model: str, data_dir: Path) -> tuple[JudgeText, Path]:
    """All that the judge is made from."""
    return read_corpora(data_dir), locate_model(model, option=OPTION)


def relevance_judge(model: str, data_dir: Path) -> RelevanceJudge:
    corpora, folder = fetch(model, data_dir)
    encoder, pretrained = Encoder(folder), load_bert(folder, OPTION, head="cls.seq_relationship")
    taught, held_out = examples(corpora, TRAINING_PAIRS), examples(corpora, HELD_OUT_PAIRS, held_out=True)

    def predictor(arrays: dict[str, np.ndarray]) -> Callable[[Sequence[Pair]], Float[np.ndarray, " pairs"]]:
        bert = with_arrays(pretrained, arrays)
        return lambda pairs: np.asarray(jax.nn.softmax(text_logits(bert, encoder, pairs)))[:, 0]

    def trains(name: str) -> bool:
        layer = re.match(r"layers\.(\d+)", name)
        frozen = int(FROZEN_SHARE * len(pretrained.layers))
        return int(layer[1]) >= frozen if layer else name.startswith(("pooler", "classifier"))

    def train() -> dict[str, np.ndarray]:
        err.print(f"Training the relevance judge on {len(taught):,} pairs. This is done once, and takes a few minutes.")
        head = {name: HEAD_SCALE * array for name, array in named_arrays(pretrained).items() if "classifier" in name}
        recipe = Recipe(LEARNING_RATE, 1, trains, dropout=0.0)  # No pair is seen twice.
        arrays = fine_tune(with_arrays(pretrained, head), encoder, *_labelled(taught), recipe)
        pairs, labels = _labelled(held_out)
        return arrays | {"accuracy": np.array([100 * np.mean((predictor(arrays)(pairs) < 0.5) == labels)])}

    arrays = cached(["relevance", taught, weights_checksum(folder)], train)
    about = {"model": model, "trained_on": [len(taught) // 2] * 2, "accuracy": round(float(arrays["accuracy"][0]), 2)}
    return RelevanceJudge(predictor(arrays), about)


def relevance_of(contexts: Sequence[str], replies: Sequence[str], data_dir: Path) -> list[float]:
    """For `mpdl_jax.relevance`, which keeps its judge between calls."""
    sides = [list(side) for side in (contexts, replies) if isinstance(side, Iterable) and not isinstance(side, str)]
    if len(sides) < 2 or not all(isinstance(text, str) for side in sides for text in side):
        raise UserError('Give two lists of strings, such as ["How are you?"] and ["Very well."].')
    if len(sides[0]) != len(sides[1]):
        raise UserError(f"There are {len(sides[0])} contexts and {len(sides[1])} replies. Give one reply for each.")
    return _kept_judge(Evaluation().relevance_model, data_dir)(*sides).tolist() if sides[0] else []


_kept_judge = lru_cache(maxsize=1)(relevance_judge)


def _labelled(found: Sequence[Example]) -> tuple[list[Pair], np.ndarray]:
    """As in BERT's pretraining, class 0 says that the second text follows the first."""
    return [(each.context, each.reply) for each in found], np.array([each.kind != "real" for each in found], int)
