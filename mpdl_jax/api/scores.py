"""Scoring one system, and comparing several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_pipeline.buckets import folder_for
from data_pipeline.errors import UserError
from data_pipeline.in_memory import Given, as_names
from data_pipeline.storage import local_path
from mpdl_jax.api.configs import settings_of
from mpdl_jax.inference.settings import scoring_changes
from mpdl_jax.runs.folder import MANIFEST, RunFolder, data_folder
from mpdl_jax.settings.loading import Flat, from_flat
from mpdl_jax.terminal import err, printable, warn

if TYPE_CHECKING:
    from mpdl_jax.evaluation.comparison.table import Comparison
    from mpdl_jax.evaluation.metrics.scorer import OwnMetrics, Scorer

JUDGING = ("evaluation.bert", "evaluation.gpt2", "evaluation.relevance")


def evaluate(
    run: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    step: int | str | None = None,
    backup: str | Path | None = None,
    test: Given | None = None,
    predictions: Given | None = None,
    style: str | None = None,
    styles: tuple[str, str] | None = None,
    transfer: Given | None = None,
    base_model: str | None = None,
    data_dir: str | Path | None = None,
    metrics: OwnMetrics | None = None,
    summary: bool = False,
) -> dict[str, Any]:
    """Scores a run and writes its report, or scores anyone's predictions. Returns what `--json` prints.

    Args:
        run: The run's folder. With `predictions`, it lends its judges and its test set.
        overrides: Settings of evaluation.*, generation.*, data.test, seed or machine.compute_type, by dotted key.
        step: A kept checkpoint's number, or "best". By default it is the newest.
        backup: A folder that then gets a copy of the run and its results.
        test: Records of style, context and reply, in a file or in memory. By default they are the run's.
        predictions: A reply for each test row, or records in SRJT's format, in a file or in memory.
        style: Of a run, the one target style to score. By default all are, and the further ones' scores are returned
            under "more_styles". Of predictions, the style whose rows they answer, if not all.
        styles: The names of the two styles, for predictions.
        transfer: For predictions, the pairs from which the style judges learn.
        base_model: For predictions, the GPT-2 that gives the tokenizer and the SVM's embeddings.
        data_dir: The folder of the known corpora.
        metrics: Your own, by name. Each gets the contexts, the replies and their references, and scores each reply.
        summary: Print the tables too, as the command does.
    """
    if run is not None and all(given is None for given in (predictions, transfer, base_model, styles)):
        changes = scoring_changes(settings_of(overrides, test=test, data_dir=data_dir))
        return _score_run(_views(RunFolder.open(run, changes), style, changes), step, backup, summary, metrics)
    if step or backup or predictions is None:
        raise UserError(
            "Name a run folder, or --predictions FILE. --step and --backup are only for a run's own replies, "
            "and --styles, --transfer and --base-model are only for a file."
        )
    from mpdl_jax.evaluation.comparison.contenders import named_systems, read_systems
    from mpdl_jax.evaluation.summary import print_summary

    changes = _judge_changes(overrides, data_dir)
    folder = RunFolder.open(run, changes) if run else None
    folder = folder.styled(style)[0] if folder and style and not styles else folder
    typed = settings_of(None, test=test, styles=styles, data_dir=data_dir)
    found = read_systems(named_systems({"predictions": predictions}), typed, style, folder.config if folder else None)
    replies, *others = found.systems["predictions"]
    if others:
        raise UserError("`predictions` takes one set of replies. Give several seeds to `compare`.")
    scores = _scorer(folder, base_model, transfer, changes).with_own(metrics or {}).scores(replies.rows)
    scores |= {"styles": found.styles, "made_from": replies.origin, "notices": found.warnings}
    if summary:
        print_summary(scores)
    return scores


def compare(
    systems: Sequence[str | Path] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    test: Given | None = None,
    style: str | None = None,
    styles: tuple[str, str] | None = None,
    transfer: Given | None = None,
    base_model: str | None = None,
    data_dir: str | Path | None = None,
    metrics: OwnMetrics | None = None,
    judge: str | None = None,
    judge_model: str | None = None,
    judge_contexts: int = 100,
) -> Comparison:
    """Scores systems with the same judges, and tests each against the first.

    The result has `figures`, and gives its table by `print()`, `markdown()` and `latex()`.

    Args:
        systems: Run folders or prediction files. Or a dictionary from a system's name to one of those, to its replies
            in memory, or to a list with one of these for each seed.
        overrides: Settings of the judges, by dotted key.
        out: The start of the names of the .md, .tex, .csv and .json files to write.
        test: As for `evaluate`. By default it is the first run's.
        style: As for `evaluate`.
        styles: As for `evaluate`.
        transfer: As for `evaluate`. By default the judges are the first run's.
        base_model: As for `evaluate`.
        data_dir: As for `evaluate`.
        metrics: As for `evaluate`.
        judge: A chat model, as a hub name, a folder or an address. It adds blind win rates against the first system.
        judge_model: The model at that address.
        judge_contexts: The most contexts that the judge reads, evenly spaced.
    """
    from mpdl_jax.evaluation.comparison import build, formats
    from mpdl_jax.evaluation.comparison.contenders import named_systems, read_systems

    named, changes = named_systems(systems), _judge_changes(overrides, data_dir)
    named = {name: [_in_style(seed, style) for seed in seeds] for name, seeds in named.items()}
    if sum(map(len, named.values())) < 2:
        raise UserError("Name at least two run folders or prediction files.")
    if out:
        formats.table_paths(prefix := local_path(out, "--out"))
    found = read_systems(named, settings_of(None, test=test, styles=styles, data_dir=data_dir), style)
    results = [replies.result for seeds in found.systems.values() for replies in seeds if replies.result]
    judging = next((r.opened(changes) for r in results if (r.run / MANIFEST).is_file()), None)
    scorer = _scorer(judging, base_model, transfer, changes).with_own(metrics or {})
    comparison = build.compare(scorer, found.systems, found.styles, found.warnings)
    if judge or judge_model:
        from mpdl_jax.evaluation.comparison.win_rates import with_win_rates

        comparison = with_win_rates(comparison, found.systems, scorer, judge or "", judge_model, judge_contexts)
    for notice in build.system_notices(found.systems):
        err.print(printable(notice), style="yellow")
    if out:
        formats.save(comparison, prefix)
    return comparison


def relevance(contexts: Sequence[str], replies: Sequence[str]) -> list[float]:
    """Returns how well each reply answers its context, from 0 to 100. The first call on a machine trains the judge.

    Args:
        contexts: The messages.
        replies: One for each message.
    """
    from mpdl_jax.evaluation.judges.relevance import relevance_of

    return relevance_of(contexts, replies, data_folder(from_flat(settings_of(None))))


def _in_style(seed: Any, style: str | None) -> Any:
    """Of a run with several target styles, the folder that has that one's results."""
    if (
        style
        and isinstance(seed, Path)
        and (seed / MANIFEST).is_file()
        and (run := RunFolder.open(seed)).config.data.more_styles
    ):
        return run.styled(style)[0].style_path
    return seed


def _views(run: RunFolder, style: str | None, changes: Flat) -> list[RunFolder]:
    if style is None:
        return list(map(run.of_style, range(len(run.config.data.target_names))))
    view, index = run.styled(style)
    if not index or max(view.styles.shares) < 1:
        raise UserError(
            "A run is scored for a target style, along with the everyday one. Name one, or leave --style out."
        )
    data = view.config.data.model_copy(update={"test": run.config.data.test} if "data.test" in changes else {})
    return [replace(view, config=view.config.model_copy(update={"data": data}))]


def _score_run(
    views: Sequence[RunFolder],
    step: int | str | None,
    backup: str | Path | None,
    summary: bool,
    metrics: OwnMetrics | None,
) -> dict[str, Any]:
    from mpdl_jax.evaluation.evaluate import Evaluated
    from mpdl_jax.evaluation.report.page import evaluate_and_report
    from mpdl_jax.evaluation.summary import print_summary
    from mpdl_jax.inference.weights import Weights
    from mpdl_jax.runs.backup import backed_up_after, claimed_backup
    from mpdl_jax.runs.results import caveats
    from mpdl_jax.runs.tracker import send_scores

    def show(found: Evaluated) -> None:
        if summary:
            print_summary(found.scores, found.rows)
        for caveat in () if summary else caveats(found.scores["differences"]):
            warn(caveat)

    run, copy = views[0], folder_for(backup, "--backup") if backup else None
    with claimed_backup(copy, run.path, run.whole or run.config), backed_up_after(run.path, copy):
        weights = Weights(run, step=step)
        first, *more = every = [evaluate_and_report(weights.of(view), show, metrics or {}).scores for view in views]
        send_scores(run, every)
    return first | ({"more_styles": {scores["styles"][1]: scores for scores in more}} if more else {})


def _judge_changes(overrides: Mapping[str, Any] | None, data_dir: str | Path | None) -> Flat:
    changes = settings_of(overrides, data_dir=data_dir)
    if idle := [key for key in changes if not key.startswith((*JUDGING, "machine.data_dir"))]:
        raise UserError(
            f"{idle[0]} cannot change replies that are already written. "
            f"Here --set takes keys that start with {', '.join(JUDGING)}."
        )
    return changes


def _scorer(run: RunFolder | None, base_model: str | None, transfer: Given | None, changes: Flat) -> Scorer:
    """It has the run's judges, unless others are named."""
    from mpdl_jax.evaluation.metrics.build import scorer_for_files, scorer_for_run

    if run and transfer is None and not base_model:
        # The judges do not need the test, and it may be gone.
        run = RunFolder.open(run.path, changes | {"data.test": None}).of_style(run.styles)
        return scorer_for_run(run, run.data())
    config = from_flat(changes)
    return scorer_for_files(base_model, as_names(transfer), data_folder(config), config.evaluation)
