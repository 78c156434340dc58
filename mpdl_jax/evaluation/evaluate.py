"""A run -> predictions.jsonl and scores.json."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.prepared import PreparedData, RewriteCase
from mpdl_jax.evaluation.metrics import functions as metrics
from mpdl_jax.evaluation.metrics.build import scorer_for_run
from mpdl_jax.evaluation.metrics.published import published_scores
from mpdl_jax.evaluation.metrics.scorer import OwnMetrics, Scorer, Scores
from mpdl_jax.evaluation.predictions import STYLES, Row, cleaned, group, unanswered, write_predictions
from mpdl_jax.evaluation.rival import against_the_teacher
from mpdl_jax.inference.generator import Generator
from mpdl_jax.inference.probe import Probe
from mpdl_jax.method.mappings import FORWARD, REPLY, Mapping
from mpdl_jax.runs.folder import notices
from mpdl_jax.runs.results import PREDICTIONS, REPLIES, origin, store_results
from mpdl_jax.settings.config import Config, Generation
from mpdl_jax.terminal import err

PROMPTED_NOTICE = "These replies come from the untrained base under a prompt, not from the trained model."
T = TypeVar("T")
Reply = Callable[[Sequence[str], int], list[str]]  # (contexts, style) -> replies


@dataclass(frozen=True)
class Evaluated:
    scores: Scores
    rows: list[Row]  # As a user reads them, without SRJT's clean-up.


def evaluate_run(generator: Generator, data: PreparedData, own: OwnMetrics) -> Evaluated:
    run, config = generator.weights.run, generator.weights.run.config
    scorer = scorer_for_run(run, data).with_own(own)
    settings = as_scored(generator)
    cut = {}

    def reply(contexts: Sequence[str], style: int) -> list[str]:
        texts, finished = generator.reply(contexts, style, settings, config.seed)
        cut[f"s{style}"] = int((~finished).sum())
        return texts

    rows = answer(cases(data, config), reply)
    scores: Scores = scorer.scores(rows) | {"cut_replies": cut}
    trained = generator.is_trained  # The rest scores the towers, which a prompted base does not use.
    for style in STYLES if trained else ():
        if not (style and config.method.dual == "none") and (perplexity := _perplexity(generator, rows, style)):
            scores.setdefault("reference_perplexity", {})[f"s{style}"] = perplexity
    if trained and config.method.transfer != "none":
        scores["rewrite"] = rewrite_scores(generator, scorer, data, STYLES)
    if trained and config.has_teacher:
        scores |= against_the_teacher(generator, scorer, settings, rows)
    scores |= describe(run.path, config, data, generator.weights.step)
    scores |= {"target_style": run.styles.main} if run.styles.main else {}
    scores["notices"] += map(str, run.manifest.changes) if trained else [PROMPTED_NOTICE]
    if generator.weights.bits != config.model.weight_bits:
        scores["notices"].append("These scores are from the base in 8 bits, since it did not fit this machine in 16.")
    if any(cut.values()):
        scores["notices"].append(
            f"{sum(cut.values()):,} replies stop short at the limit of {settings.max_tokens} tokens."
        )
    return Evaluated(scores, rows)


def as_scored(generator: Generator) -> Generation:
    """Returns the settings that users get. For a run that is scored by the protocol, it applies that instead."""
    config = generator.weights.run.config
    generator.by_sentence = config.evaluation.max_tokens is None
    return config.generation.model_copy(
        update={"max_tokens": config.evaluation.max_tokens or config.generation.max_tokens}
    )


def write_results(run: Path, config: Config, evaluated: Evaluated, into: Path | None = None) -> Evaluated:
    """Returns them as they are stored. `into` is a further style's folder."""
    with tempfile.TemporaryDirectory() as scratch:
        write_predictions(Path(scratch, PREDICTIONS), cleaned(evaluated.rows))
        write_predictions(Path(scratch, REPLIES), evaluated.rows)
        return Evaluated(
            store_results(run, Path(scratch), evaluated.scores, config.machine.data_dir, into or run), evaluated.rows
        )


def describe(run: Path, config: Config, data: PreparedData, step: int) -> Scores:
    tested = config.evaluation.split == "test" and bool(data.test)
    overlaps = data.overlaps if config.evaluation.split == "test" else ()
    return {
        "styles": list(config.data.styles),
        "split": "test" if tested else "validation",
        **origin(run, config, data, step),
        "sample": bool(notices(config)),
        "notices": [*notices(config), *map(str, overlaps)],
        "overlaps": [overlap._asdict() for overlap in overlaps],
        "published": published_scores(config, data),
    }


def cases(data: PreparedData, config: Config) -> list[Row]:
    """The contexts to answer, with their references. Held-out contexts have none in the style, so none are used."""
    if config.evaluation.split == "test" and data.test:
        rows = unanswered(data.test)
    elif data.validation_rows:
        rows = unanswered(data.validation_rows)
    else:
        rows = group(Row(context, ([], []), ([], [])) for context in data.validation.contexts.texts())
    if not rows:
        raise UserError(
            "There is no test file, and too little dialogue to hold any out. Use `mpdl evaluate RUN --test FILE`."
        )
    return evenly_spaced(rows, config.evaluation.max_contexts)


def answer(rows: list[Row], reply: Reply) -> list[Row]:
    """One prediction for each test row; in a style without references, one for each context."""
    for style in STYLES:
        has_references = any(row.references[style] for row in rows)
        asked = [row for row in rows for _ in (row.references[style] if has_references else [None])]
        err.print(f"Replying to {len(asked):,} contexts in S{style}.")
        for row, text in zip(asked, reply([row.context for row in asked], style), strict=True):
            row.predictions[style].append(text)
    return rows


def _perplexity(generator: Generator, rows: list[Row], style: int) -> float | None:
    pairs = [(row.context, reference) for row in rows for reference in row.references[style]]
    if not pairs:
        return None
    contexts, references = (generator.encode(side) for side in zip(*pairs, strict=True))
    nll = Probe(generator.weights).nll(Mapping(FORWARD, REPLY, style), contexts, references)
    return round(math.exp(min(nll.sum() / sum(len(reference) + 1 for reference in references), 700)), 2)


def rewrite_scores(generator: Generator, scorer: Scorer, data: PreparedData, styles: Sequence[int]) -> Scores:
    run, scores, settings = generator.weights.run, {}, as_scored(generator)
    held_out = [side.texts() for side in (data.validation.transfer_s0, data.validation.transfer_s1)]
    for style in styles:
        tested = run.config.evaluation.split == "test" and data.rewrite_test[style]
        pairs = tested or [
            RewriteCase(source, (target,)) for source, target in zip(held_out[1 - style], held_out[style], strict=True)
        ]
        if not (pairs := evenly_spaced(pairs, run.config.evaluation.max_rewrites)):
            continue
        err.print(f"Rewriting {len(pairs):,} texts into S{style}.")
        sources, references = zip(*pairs, strict=True)
        made = generator.rewrite(sources, style, settings, run.config.seed)
        rewritten, cut = made.reported(settings), int((~made.finished).sum())
        found: Scores = {"texts": len(pairs), "cut": cut, "split": "test" if tested else "validation"}
        for name, texts in (("bleu", rewritten), ("bleu_of_copying", sources)):
            bleu, found["signature"] = metrics.sacrebleu(texts, references, lowercase=True)
            found[name] = round(float(bleu(np.ones((1, len(pairs))))[0]), 3)
        scores[f"s{style}"] = found | {
            name: round(100 * float(judge.says(style, rewritten).mean()), 3) for name, judge in scorer.judges.items()
        }
    return scores


def evenly_spaced(items: list[T], most: int | None) -> list[T]:
    """Not the first, since test files are often sorted."""
    return (
        items if most is None or most >= len(items) else [items[number * len(items) // most] for number in range(most)]
    )
