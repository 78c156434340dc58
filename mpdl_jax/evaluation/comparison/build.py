"""Systems side by side: the same judges and baselines for all, and each tested against the first."""

import hashlib
import json
from collections.abc import Sequence

from mpdl_jax.evaluation.comparison.significance import correct, describe_test, summarise
from mpdl_jax.evaluation.comparison.systems import Systems
from mpdl_jax.evaluation.comparison.table import Comparison
from mpdl_jax.evaluation.metrics.scorer import COLUMNS, TRIVIAL_BASELINES, Scorer
from mpdl_jax.evaluation.predictions import STYLES, Row, aligned, cleaned
from mpdl_jax.evaluation.summary import remarks


def compare(scorer: Scorer, systems: Systems, styles: Sequence[str], notes: Sequence[str] = ()) -> Comparison:
    comparison = Comparison("Replies", styles, columns=COLUMNS | {name: name for name in scorer.own})
    for style in reversed(STYLES):
        if not (answers := answers_in(systems, style)):
            continue
        estimates = {name: [scorer.estimates(rows, style) for rows in seeds] for name, seeds in answers.items()}
        first, key = next(iter(answers)), f"s{style}"
        comparison.figures[key] = {
            name: {
                metric: summarise(
                    [seed[metric] for seed in seeds], [seed[metric] for seed in estimates[first] if name != first]
                )
                for metric in seeds[0]
            }
            for name, seeds in estimates.items()
        }
        correct(comparison.figures[key])
        test = cleaned(answers[first][0])
        comparison.beside[key] = {
            TRIVIAL_BASELINES[name]: baseline for name, baseline in scorer.trivial_baselines(test, style).items()
        }
        comparison.notes.append(f"In {styles[style]}: {_describe(test, style)}. Differences are against {first}.")
        if lacking := [name for name in systems if name not in answers]:
            comparison.notes.append(f"There are no replies in {styles[style]} from {', '.join(lacking)}.")

    comparison.notes.append(describe_test([len(seeds) for seeds in systems.values()]))
    comparison.notes.extend(remarks(scorer.scores([]) | {"styles": styles}))
    comparison.origins.update({name: [replies.origin for replies in seeds] for name, seeds in systems.items()})
    comparison.notes.extend(system_notices(systems))
    comparison.notes.extend(notes)
    return comparison


def system_notices(systems: Systems) -> list[str]:
    """One that does not hold for every system names those for which it does."""
    of_system = {
        name: [notice for replies in seeds if replies.result for notice in replies.result.scores.get("notices", ())]
        for name, seeds in systems.items()
    }
    notices = []
    for notice in dict.fromkeys(notice for own in of_system.values() for notice in own):
        names = [name for name, own in of_system.items() if notice in own]
        notices.append(notice if len(names) == len(systems) else f"{', '.join(names)}: {notice}")
    return notices


def answers_in(systems: Systems, style: int) -> dict[str, list[list[Row]]]:
    """Of the systems that reply in the style, on one test: a run's, or else the first that has references."""
    present = {
        name: seeds
        for name, seeds in systems.items()
        if any(row.predictions[style] for replies in seeds for row in replies.rows)
    }
    if not present:
        return {}
    test = min(
        (replies for seeds in present.values() for replies in seeds),
        key=lambda replies: (not any(row.references[style] for row in replies.rows), replies.result is None),
    )
    return {
        name: [aligned(replies.rows, test.rows, style, str(replies.path), str(test.path)) for replies in seeds]
        for name, seeds in present.items()
    }


def _describe(test: Sequence[Row], style: int) -> str:
    content = sorted((row.context, sorted(row.references[style])) for row in test)
    return f"{len(test):,} contexts, with checksum {hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8]}"
