"""The run beside its teacher, on the held-out messages that the teacher answered under its prompt."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mpdl_jax.evaluation.metrics.scorer import Scorer, Scores
from mpdl_jax.evaluation.predictions import Row, in_style
from mpdl_jax.inference.generator import Generator
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.rerank import best_candidates
from mpdl_jax.runs.sharing import shown_teacher
from mpdl_jax.settings.config import Generation

COMPARED = ("relevance", "svm", "bert")


def against_the_teacher(generator: Generator, scorer: Scorer, settings: Generation, made: Sequence[Row]) -> Scores:
    """Both choose among equally many replies. `made` are the run's own under `settings`, which may be used again."""
    run, candidates = generator.weights.run, defaultdict[str, list[dict]](list)
    for row in run.taught():
        if row.get("kind") == "rival":
            candidates[row["context"]].append(row)
    if not candidates:
        return {}
    contexts, each = list(candidates), min(settings.rerank, *map(len, candidates.values()))
    ours = {row.context: row.predictions[1][0] for row in made if row.predictions[1] and each == settings.rerank}
    settings, new = settings.model_copy(update={"rerank": each}), [text for text in contexts if text not in ours]
    ours |= zip(new, generator.reply(new, 1, settings, run.config.seed).texts, strict=True)

    rows = [row for own in candidates.values() for row in own[:each]]
    if each > 1:
        sides = (run.tokenizer.encode([row[key] for row in rows]) for key in ("context", "reply"))
        whole = np.array([row["finished"] for row in rows])
        rows = [rows[n] for n in best_candidates(Probe(generator.weights), *sides, whole, 1.0, settings)]  # type: ignore[call-arg,arg-type]
    own, theirs = (
        scorer.estimates([Row(text, ([], []), in_style(1, [replies[text]])) for text in contexts], 1)
        for replies in (ours, {row["context"]: row["reply"] for row in rows})
    )
    compared = {
        name: {
            "ours": round(own[name].value, 3),
            "teacher": round(theirs[name].value, 3),
            "lead": own[name]._replace(draws=own[name].draws - theirs[name].draws).interval,
        }
        for name in COMPARED
        if name in own
    }
    return {"rival": {"teacher": shown_teacher(run.config), "contexts": len(contexts), "rerank": each, "s1": compared}}
