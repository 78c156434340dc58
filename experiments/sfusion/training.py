"""Trains SFusion on a run's corpora, and replies with it."""

import json
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array
from rich.progress import track
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from data_pipeline.batches import draw
from data_pipeline.prepared import Corpora
from data_pipeline.storage import write_text
from data_pipeline.tokenizer import Tokenizer, Tokens
from experiments.sfusion.model import END, Losses, SFusion
from mpdl_jax.decoding.text import Text, as_sentences, as_text
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import METRICS
from mpdl_jax.runs.saving import Saver
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import err, warn

STEPS_FACTOR = 10  # It starts from nothing, and one of its steps costs a small part of a GPT-2's.
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
CANDIDATES, CONTEXTS_AT_ONCE = 16, 8
RADIUS = (0.1, 0.5)  # By style: styled text lies further from the context's point.
CLASSIFIER_LINES = 20_000
LONGEST_REPLY = 64  # Every candidate is scored at this length, whatever its own.


class Baseline:
    def __init__(self, config: Config, corpora: Corpora, tokenizer: Tokenizer) -> None:
        """Its vocabulary is the tokens of its corpora, after END and one for all others."""
        self.config, self.corpora, self.tokenizer = config, corpora, tokenizer
        seen = np.unique(np.concatenate([corpora.contexts.tokens, corpora.style_text.tokens]))
        self.vocabulary = np.concatenate([[tokenizer.end_id] * 2, seen])
        self.numbers = np.ones(tokenizer.vocabulary_size, np.int32)
        self.numbers[seen] = np.arange(2, len(self.vocabulary))
        self.model = SFusion(len(self.vocabulary), nnx.Rngs(config.seed))
        self.steps = STEPS_FACTOR * config.training.steps

    def train(self, folder: Path) -> None:
        config, corpora, checkpoints = self.config, self.corpora, Checkpoints.of(folder)
        state, done = (self.model, OPTIMIZER.init(self.model)), checkpoints.newest_whole(["state"]) or 0
        checkpoints.set_aside_after(done)
        log = (folder / METRICS).read_text().splitlines(keepends=True)[:done] if done else []
        if done:
            state = checkpoints.restore(done, "state", state)
        streams = ((corpora.contexts, "dialogue"), (corpora.replies, "dialogue"), (corpora.style_text, "style"))
        for step in track(range(done + 1, self.steps + 1), "SFusion", console=err, disable=not err.is_terminal):
            texts = [
                self._text(side.take(draw(len(side), config.training.batch_size, config.seed, name, step)))
                for side, name in streams
            ]
            state, losses = _update(*state, texts, jax.random.fold_in(jax.random.key(config.seed), step))
            parts = {f"loss_{name}": float(value) for name, value in losses._asdict().items()}
            log.append(json.dumps({"step": step, "loss": sum(parts.values())} | parts) + "\n")
            if step % config.machine.save_every == 0 or step == self.steps:
                write_text(folder / METRICS, "".join(log))
                saver = Saver(checkpoints.folder, keep=1)
                saver.save(step, {"state": state})
                saver.wait()
        self.model = state[0]

    def reply(self, contexts: Sequence[str], style: int) -> list[str]:
        """The best of several nearby points, by likelihood and by a style classifier that is not a judge."""
        sides = [side.texts(CLASSIFIER_LINES) for side in (self.corpora.replies, self.corpora.style_text)]
        words = TfidfVectorizer(ngram_range=(1, 2), lowercase=False, token_pattern=r"\w+|\S")
        classifier = make_pipeline(words, LogisticRegression(class_weight="balanced"))
        classifier.fit(sides[0] + sides[1], [0] * len(sides[0]) + [1] * len(sides[1]))
        encoded, limit = self.tokenizer.encode(contexts), self.config.evaluation.max_tokens or LONGEST_REPLY
        width, replies, cut = max(map(len, encoded)), [], 0
        for start in range(0, len(encoded), CONTEXTS_AT_ONCE):
            rows = [context for context in encoded[start : start + CONTEXTS_AT_ONCE] for _ in range(CANDIDATES)]
            key = jax.random.fold_in(jax.random.key(self.config.seed), start)
            made, nll = _propose(
                self.model, self._text(rows, CONTEXTS_AT_ONCE * CANDIDATES, width), RADIUS[style], key, limit
            )
            texts = self.tokenizer.decode([self.vocabulary[numbers] for numbers in as_sentences(made)[: len(rows)]])
            scores = np.exp(-np.asarray(nll)[: len(rows)]) + classifier.predict_proba(texts)[:, style]
            best = scores.reshape(-1, CANDIDATES).argmax(1) + np.arange(0, len(rows), CANDIDATES)
            replies += [texts[row] for row in best]
            cut += int((~np.asarray(made.finished)[best]).sum())
        if cut:
            warn(
                f"{cut} of SFusion's replies stop short at {limit} tokens. --set evaluation.max_tokens sets that limit."
            )
        return replies

    def _text(self, sentences: Sequence[Tokens], rows: int | None = None, width: int | None = None) -> Text:
        return as_text(
            [self.numbers[sentence] for sentence in sentences],
            rows or len(sentences),
            width or self.config.data.max_tokens,
            END,
        )


@jax.jit
def _update(
    model: SFusion, moments: optax.OptState, texts: list[Text], key: Array
) -> tuple[tuple[SFusion, optax.OptState], Losses]:
    def total(model: SFusion) -> tuple[Array, Losses]:
        losses = model.losses(texts[0], texts[1], texts[2], key)
        return losses.reply + losses.smooth_dialogue + losses.smooth_style + losses.fusion, losses

    gradients, losses = jax.grad(total, has_aux=True)(model)
    changes, moments = OPTIMIZER.update(gradients, moments)
    return (optax.apply_updates(model, changes), moments), losses


_propose = jax.jit(SFusion.propose, static_argnums=4)
