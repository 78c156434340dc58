"""How often a judge prefers each system's reply in the target style to the first system's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from data_pipeline.errors import UserError
from mpdl_jax.evaluation.comparison.build import answers_in
from mpdl_jax.evaluation.comparison.significance import correct, summarise
from mpdl_jax.evaluation.comparison.systems import Systems
from mpdl_jax.evaluation.comparison.table import Comparison
from mpdl_jax.evaluation.evaluate import evenly_spaced
from mpdl_jax.evaluation.judges.pairwise import Pair, judge_sense, judge_style
from mpdl_jax.evaluation.metrics.functions import mean
from mpdl_jax.evaluation.metrics.scorer import DRAWS, Scorer, estimate
from mpdl_jax.evaluation.predictions import Row
from mpdl_jax.inference.prompting.opening import asking
from mpdl_jax.runs.folder import read_config
from mpdl_jax.runs.sharing import shown_chat_model
from mpdl_jax.settings.config import is_address
from mpdl_jax.settings.loading import CONFIG
from mpdl_jax.terminal import err, printable, warn

SHOWN_LINES, LINE_WORDS = 12, range(7, 21)


def with_win_rates(
    comparison: Comparison, systems: Systems, scorer: Scorer, judge: str, model: str | None, most: int
) -> Comparison:
    answers = {name: [evenly_spaced(rows, most) for rows in seeds] for name, seeds in answers_in(systems, 1).items()}
    if len(answers) < 2 or most < 2 or not judge:
        raise UserError("Win rates need a --judge, two systems with replies in the target style, and two contexts.")
    (first, theirs), *others = answers.items()
    lines = scorer.style_lines[1] or [text for row in theirs[0] for text in row.references[1]]
    lines = sorted(evenly_spaced(list(lines), 10 * SHOWN_LINES), key=lambda line: len(line.split()) not in LINE_WORDS)
    figures, contexts, unanswered = comparison.figures["s1"], len(theirs[0]), 0
    even = [estimate(mean([50.0] * contexts), contexts, DRAWS)]
    with asking("judge", judge, model, "the contexts, the replies and some lines of the style") as journal:
        for name, seeds in others:
            err.print(printable(f"The judge reads {name} beside {first}."))
            pairs = [_pairs(rows, theirs[seed % len(theirs)]) for seed, rows in enumerate(seeds)]
            verdicts = {"sense_wins": [judge_sense(journal, own) for own in pairs]}
            verdicts |= (
                {"style_wins": [judge_style(journal, own, lines[:SHOWN_LINES]) for own in pairs]} if lines else {}
            )
            for score, found in verdicts.items():
                unanswered += sum(one.unanswered for one in found)
                rates = [estimate(mean(100 * one.wins), contexts, DRAWS) for one in found]
                figures[first][score], figures[name][score] = {"value": 50.0}, summarise(rates, even * len(rates))
    correct(figures)
    shown = shown_chat_model(judge, model)
    warnings = list(_conflicts(systems, model if is_address(judge) else judge, judge))
    warnings += [f"The judge answered {unanswered:,} questions with neither yes nor no. Those pairs are ties."] * bool(
        unanswered
    )
    warnings += ["There are no lines of the style to show the judge. Give some, as --transfer."] * (not lines)
    for warning in warnings:
        warn(warning)
    note = (
        f"Wins are the share of {contexts:,} contexts in which {shown} prefers a system's reply to {first}'s. "
        "It sees no system's name, and is asked in both orders. A tie counts half, and 50 is even."
    )
    columns = {score: f"{score.replace('_', ' ')} by {shown}" for score in ("sense_wins", "style_wins")}
    return replace(comparison, columns={**comparison.columns, **columns}, notes=[*comparison.notes, note, *warnings])


def _pairs(own: Sequence[Row], other: Sequence[Row]) -> list[Pair]:
    return [
        Pair(row.context, row.predictions[1][0], its.predictions[1][0]) for row, its in zip(own, other, strict=True)
    ]


def _conflicts(systems: Systems, model: str | None, judge: str) -> Iterator[str]:
    """A model tends to prefer its own way of writing."""

    def is_judge(name: str | None) -> bool:
        return PurePath(name or "").name.lower() == PurePath(model or judge).name.lower()

    for name, seeds in systems.items():
        for config in (read_config(replies.result.run / CONFIG) for replies in seeds[:1] if replies.result):
            teacher = config.teacher.model or config.teacher_name if config.has_teacher else None
            for role in (role for role, own in (("base", config.model.base), ("teacher", teacher)) if is_judge(own)):
                yield f"The judge is also the {role} of {name}, and may favour it."
