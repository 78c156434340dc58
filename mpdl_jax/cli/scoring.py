"""`mpdl evaluate`, `report` and `compare`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from data_pipeline.errors import UserError
from data_pipeline.storage import local_path
from mpdl_jax.cli.systems import LineStyle, Prefix, Test, name_systems, read_systems
from mpdl_jax.cli.train_options import PAIR, Files, StyleNames, with_options
from mpdl_jax.cli.use import StepOption
from mpdl_jax.inference.settings import scoring_changes
from mpdl_jax.runs.folder import MANIFEST, RunFolder, data_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import Flat, merged, parse_assignments, with_overrides
from mpdl_jax.terminal import err, out, printable, warn

if TYPE_CHECKING:
    from mpdl_jax.evaluation.evaluate import Evaluated
    from mpdl_jax.evaluation.metrics.scorer import Scorer

Json = Annotated[bool, Option("--json", help="Print JSON.")]
BaseModel = Annotated[
    str | None,
    Option(metavar="NAME_OR_DIR", help="For files: a GPT-2, which gives the tokenizer and the SVM's embeddings."),
]
DataDir = Annotated[str | None, Option(metavar="DIR", envvar="MPDL_DATA_DIR", help="Holds the named corpora.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="evaluation.*, generation.*, data.test or seed.")
]


def evaluate(
    run: Annotated[Path | None, Argument(help="A run folder.")] = None,
    predictions: Annotated[
        Path | None, Option(metavar="FILE", help="Score this file instead: SRJT's format, or one reply a line.")
    ] = None,
    test: Test = None,
    style: LineStyle = None,
    styles: StyleNames = None,
    transfer: Files = None,
    base_model: BaseModel = None,
    data_dir: DataDir = None,
    assignments: Assignments = None,
    as_json: Json = False,
    step: StepOption = None,
    backup: Annotated[Path | None, Option(metavar="DIR", help="Then copy the run and its results here.")] = None,
) -> None:
    """Score a run on its test set, or score anyone's predictions. With both, the run lends its judges and test file."""
    if run is not None and not (predictions or transfer or base_model or style or styles):
        changes = merged(allowed_changes(assignments, data_dir), {"data.test": test.split(PAIR)} if test else {})
        from mpdl_jax.runs.backup import backed_up_after, claimed_backup

        opened, backup = RunFolder.open(run), backup and local_path(backup, "--backup")
        with claimed_backup(backup, opened.path, opened.config), backed_up_after(opened.path, backup):
            return score_run(run, changes, as_json, step)
    if step or backup or predictions is None:
        raise UserError(
            "Name a run folder, or --predictions FILE. --step and --backup are only for a run's own replies, "
            "and --style, --styles, --transfer and --base-model are only for a file."
        )
    from mpdl_jax.evaluation.summary import print_summary

    changes = _judge_changes(assignments, data_dir)
    folder = RunFolder.open(run, changes) if run else None
    found = read_systems({"": [predictions]}, test, styles, style, data_dir, folder.config if folder else None)
    (replies,) = found.systems[""]
    scores = _scorer(folder, base_model, transfer, changes).scores(replies.rows)
    scores |= {"styles": found.styles, "made_from": replies.origin, "notices": found.warnings}
    return out.print(json.dumps(scores, indent=1)) if as_json else print_summary(scores)


def report(run: Annotated[Path, Argument(help="A run folder.")], data_dir: DataDir = None) -> None:
    """Write report.html again, from the run's scores if it has them."""
    from mpdl_jax.evaluation.report.page import report_again
    from mpdl_jax.runs.results import Result

    if (result := next(Result.readable([RunFolder.open(run).path]), None)) is None:
        return score_run(run, allowed_changes(None, data_dir))
    path, evaluated = report_again(result, data_dir)
    _warn_of_differences(evaluated)
    return out.print(printable(str(path)))


def compare(
    systems: Annotated[
        list[Path] | None, Argument(metavar="[RUN_OR_FILE]...", help="Run folders or prediction files, a system each.")
    ] = None,
    with_seeds: Annotated[
        list[str] | None, Option("--system", metavar="NAME=SEED1,SEED2", help="A system, with a run or file a seed.")
    ] = None,
    test: Test = None,
    style: LineStyle = None,
    styles: StyleNames = None,
    prefix: Prefix = None,
    transfer: Files = None,
    base_model: BaseModel = None,
    data_dir: DataDir = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Put systems side by side under the same judges, each tested against the first."""
    from mpdl_jax.evaluation.comparison.build import compare as compare_systems
    from mpdl_jax.evaluation.comparison.build import system_notices
    from mpdl_jax.evaluation.comparison.formats import save, table_paths

    paths, changes = name_systems(systems or (), with_seeds or ()), _judge_changes(assignments, data_dir)
    if sum(map(len, paths.values())) < 2:
        raise UserError("Name at least two run folders or prediction files.")
    if prefix:
        table_paths(prefix)
    found = read_systems(paths, test, styles, style, data_dir)
    results = [replies.result for seeds in found.systems.values() for replies in seeds if replies.result]
    judging = next((RunFolder.open(r.run, changes) for r in results if (r.run / MANIFEST).is_file()), None)
    scorer = _scorer(judging, base_model, transfer, changes)
    comparison = compare_systems(scorer, found.systems, found.styles, found.warnings)
    if as_json:
        out.print(json.dumps(dict(sorted(comparison.figures.items())), indent=1))
    else:
        comparison.print()
    for notice in system_notices(found.systems):
        err.print(printable(notice), style="yellow")
    if prefix:
        save(comparison, prefix)


def score_run(path: Path, changes: Flat | None = None, as_json: bool = False, step: str | None = None) -> None:
    run = RunFolder.open(path, changes)
    from mpdl_jax.evaluation.report.page import evaluate_and_report
    from mpdl_jax.evaluation.summary import print_summary
    from mpdl_jax.runtime import process

    def show(found: Evaluated) -> None:
        if as_json:
            _warn_of_differences(found)
        out.print(json.dumps(found.scores, indent=1)) if as_json else print_summary(found.scores, found.rows)

    process.start()
    evaluate_and_report(run, step, show)


def _warn_of_differences(evaluated: Evaluated) -> None:
    from mpdl_jax.runs.results import caveats

    for caveat in caveats(evaluated.scores["differences"]):
        warn(caveat)


def allowed_changes(assignments: list[str] | None, data_dir: str | None) -> Flat:
    return scoring_changes(with_options(assignments, {"machine.data_dir": data_dir} if data_dir else {}))


def _judge_changes(assignments: list[str] | None, data_dir: str | None) -> Flat:
    judging = ("evaluation.bert", "evaluation.gpt2", "evaluation.relevance")
    if idle := [key for key in parse_assignments(assignments or ()) if not key.startswith(judging)]:
        raise UserError(
            f"{idle[0]} cannot change replies that are already written. "
            f"Here --set takes keys that start with {', '.join(judging)}."
        )
    return allowed_changes(assignments, data_dir)


def _scorer(run: RunFolder | None, base_model: str | None, transfer: str | None, changes: Flat) -> Scorer:
    """The run's judges, unless others are named."""
    from mpdl_jax.evaluation.metrics.build import scorer_for_files, scorer_for_run

    if run and not (transfer or base_model):
        run = RunFolder.open(run.path, changes | {"data.test": None})  # The judges do not need it, and it may be gone.
        return scorer_for_run(run, run.data())
    config = with_overrides(Config(), changes)
    return scorer_for_files(
        base_model, transfer.split(PAIR) if transfer else (), data_folder(config), config.evaluation
    )
