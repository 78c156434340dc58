"""Predictions -> scores, with their intervals and baselines."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.text import copied_share
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.evaluation.judges.restyling import shuffled
from mpdl_jax.evaluation.judges.style import Judge
from mpdl_jax.evaluation.metrics import functions as metrics
from mpdl_jax.evaluation.metrics.functions import Counts, Metric, Values
from mpdl_jax.evaluation.predictions import STYLES, Row, cleaned

if TYPE_CHECKING:
    from mpdl_jax.evaluation.judges.relevance import RelevanceJudge

Scores = dict[str, Any]
# By name: (contexts, replies, the references of each) -> a number for each reply. A score is their mean.
OwnMetrics = Mapping[str, Callable[[list[str], list[str], list[list[str]]], Sequence[float]]]
DRAWS = 1000
COPY_SHARE = 0.8
COLUMNS = {
    "relevance": "relevance",
    "bleu1": "BLEU-1",
    "bleu2": "BLEU-2",
    "distinct": "Distinct",
    "bert": "BERT",
    "svm": "SVM",
    "j": "J",
    "bleu1_lift": "lift",
    "copy_rate": "copy",
    "sacrebleu": "sacreBLEU",
}
TRIVIAL_BASELINES = {
    "echo": "echo the context",
    "random_line": "a random line",
    "shuffled_words": "shuffled words",
    "human": "the references",
}


class Estimate(NamedTuple):
    value: float
    draws: Values  # For the same contexts, every system gets the same draws, so differences are paired.
    contexts: float = math.inf  # How many the draws were made from.

    @property
    def interval(self) -> list[float]:
        return [round(float(end), 3) for end in np.percentile(self.draws, [2.5, 97.5])]


@dataclass(frozen=True)
class Scorer:
    tokenizer: Tokenizer
    judges: Mapping[str, Judge] = field(default_factory=dict)
    style_lines: tuple[Sequence[str], Sequence[str]] = ((), ())  # For the baseline of a random line.
    relevance: "RelevanceJudge | None" = None
    left_out: str | None = None  # Why there is no relevance judge, if one was asked for.
    own: OwnMetrics = field(default_factory=dict)

    def with_own(self, own: OwnMetrics) -> "Scorer":
        for name, metric in own.items():
            if not (isinstance(name, str) and name.isidentifier() and callable(metric)) or name in COLUMNS:
                raise UserError(f"{name!r} cannot name a metric, or is no function. Use a name such as my_metric.")
        return replace(self, own=own)

    def scores(self, rows: Sequence[Row]) -> Scores:
        scores: Scores = {}
        for style in STYLES:
            if answered := [row for row in cleaned(rows) if row.predictions[style]]:
                estimates = self.estimates(answered, style)
                scores[f"s{style}"] = {name: round(one.value, 3) for name, one in estimates.items()}
                scores.setdefault("intervals", {})[f"s{style}"] = {name: e.interval for name, e in estimates.items()}
                scores.setdefault("floors", {})[f"s{style}"] = self.trivial_baselines(answered, style)
                scores.setdefault("contexts", {})[f"s{style}"] = len(answered)
                if answered[0].references[style]:
                    signature = metrics.sacrebleu([""] * len(answered), [row.references[style] for row in answered])[1]
                    scores.setdefault("sacrebleu_signature", {})[f"s{style}"] = signature
        scores["judges"] = {name: judge.about for name, judge in self.judges.items()}
        if self.relevance:
            scores["judges"]["relevance"] = self.relevance.about
        if self.left_out:
            scores["left_out"] = self.left_out
        return dict(sorted(scores.items(), key=lambda item: item[0] not in ("s0", "s1")))

    def estimates(self, rows: Sequence[Row], style: int, draws: int = DRAWS) -> dict[str, Estimate]:
        """Each position among the predictions is scored by itself. A context with fewer repeats its own."""
        rows = cleaned(rows)
        positions = [
            self._metrics(rows, style, [row.predictions[style][n % len(row.predictions[style])] for row in rows])
            for n in range(max(len(row.predictions[style]) for row in rows))
        ]

        def averaged(name: str, counts: Counts) -> Values:
            return np.mean([position[name](counts) for position in positions], 0)

        return {
            name: estimate(partial(averaged, name), len(rows), draws, name == "distinct")
            for name in (*COLUMNS, *self.own)
            if name in positions[0]
        }

    def _metrics(self, rows: Sequence[Row], style: int, replies: list[str]) -> dict[str, Metric]:
        ids = self._ids(replies)
        copies = [
            100 * (copied_share(reply, row.context) >= COPY_SHARE) for reply, row in zip(replies, rows, strict=True)
        ]
        verdicts = {name: judge.says(style, replies) for name, judge in self.judges.items()}
        found = {"distinct": metrics.distinct(ids), "copy_rate": metrics.mean(copies)}
        found |= {name: metrics.mean(100 * verdict) for name, verdict in verdicts.items()}
        if self.relevance:
            found["relevance"] = metrics.mean(self.relevance([row.context for row in rows], replies))
        for name, metric in self.own.items():
            values = np.asarray(
                metric([row.context for row in rows], replies, [row.references[style] for row in rows]), float
            )
            if values.shape != (len(rows),) or not np.isfinite(values).all():
                raise UserError(
                    f"The metric {name} must give one finite number for each reply, also without references."
                )
            found[name] = metrics.mean(values)
        if rows[0].references[style]:
            texts = [row.references[style] for row in rows]
            references = metrics.References([self._ids(group) for group in texts])
            found |= {
                "bleu1": references.bleu(ids, 1),
                "bleu2": references.bleu(ids, 2),
                "bleu1_lift": references.lift(ids),
            }
            found["sacrebleu"] = metrics.sacrebleu(replies, texts)[0]
            if {"bert", "svm"} <= verdicts.keys():
                found["j"] = metrics.mean(references.sentence_bleu1(ids) * verdicts["bert"] * verdicts["svm"])
        return found

    def trivial_baselines(self, rows: Sequence[Row], style: int) -> Scores:
        def score(replies: Sequence[str], references: Sequence[list[str]]) -> dict[str, float]:
            made = [
                Row(row.context, (group, group), ([reply], [reply]))
                for row, reply, group in zip(rows, replies, references, strict=True)
            ]
            return {name: round(one.value, 3) for name, one in self.estimates(made, style, draws=0).items()}

        references = [row.references[style] for row in rows]
        baselines = {"echo": score([row.context for row in rows], references)}
        if lines := self.style_lines[style] or [text for group in references for text in group]:
            chosen = np.resize(np.random.default_rng(0).permutation(len(lines)), len(rows))
            drawn = [lines[line] for line in chosen.tolist()]
            baselines["random_line"] = score(drawn, references)
            if self.relevance:  # Only this score is meant to notice them.
                rng, texts = Random(0), [group[0] for group in references] if references[0] else drawn
                found = self.relevance([row.context for row in rows], [shuffled(text, rng) for text in texts])
                baselines["shuffled_words"] = {"relevance": round(float(found.mean()), 3)}
        if references[0]:  # Their BLEU means something only against a second reference.
            others = all(len(group) > 1 for group in references)
            baselines["human"] = score(
                [group[0] for group in references], [group[1:] if others else [] for group in references]
            )
        return baselines

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [tokens.tolist() for tokens in self.tokenizer.encode(texts)]


def estimate(metric: Metric, contexts: int, draws: int, counts_types: bool = False) -> Estimate:
    value, rng = float(metric(np.ones((1, contexts)))[0]), np.random.default_rng(0)
    if not draws or contexts < 2:
        return Estimate(value, np.full(max(draws, 1), value), contexts)
    if not counts_types:
        counts = rng.multinomial(contexts, np.full(contexts, 1 / contexts), draws)
        return Estimate(value, metric(counts.astype(float)), contexts)
    # A context drawn twice adds no new bigram, which would bias the bootstrap. Random halves have the same spread.
    halves = metric(rng.permuted(np.tile(np.arange(contexts) % 2.0, (draws, 1)), axis=1))
    return Estimate(value, value + halves - halves.mean(), contexts)
