"""`mpdl evaluate`, `report` and `compare`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from data_pipeline.errors import UserError
from data_pipeline.storage import read_json
from mpdl_jax.cli.train_options import PAIR, Files
from mpdl_jax.cli.use import StepOption
from mpdl_jax.evaluation.predictions import Row, read_predictions
from mpdl_jax.inference.settings import scoring_changes
from mpdl_jax.runs.folder import PREDICTIONS, REPLIES, SCORES, RunFolder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import Flat, parse_assignments, with_overrides
from mpdl_jax.terminal import err, out, printable

if TYPE_CHECKING:
    from mpdl_jax.evaluation.evaluate import Evaluated
    from mpdl_jax.evaluation.scoring import Scorer

Json = Annotated[bool, Option("--json", help="Print JSON.")]
BaseModel = Annotated[
    str | None,
    Option(metavar="NAME_OR_DIR", help="For files: a GPT-2, which gives the tokenizer and the SVM's embeddings."),
]
DataDir = Annotated[str | None, Option(metavar="DIR", envvar="MPDL_DATA_DIR", help="Holds the named corpora.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="evaluation.*, generation.*, data.test or seed.")
]
Systems = Annotated[list[Path], Argument(metavar="RUN_OR_FILE...", help="Run folders or prediction files.")]


def evaluate(
    run: Annotated[Path | None, Argument(help="A run folder.")] = None,
    predictions: Annotated[
        Path | None, Option(metavar="FILE", help="Score this file, in SRJT's format, instead.")
    ] = None,
    transfer: Files = None,
    base_model: BaseModel = None,
    data_dir: DataDir = None,
    assignments: Assignments = None,
    as_json: Json = False,
    step: StepOption = None,
) -> None:
    """Score a run on its test set, or score anyone's predictions."""
    if run is not None and not (predictions or transfer or base_model):
        return score_run(run, allowed_changes(assignments, data_dir), as_json, step)
    if run is not None or step or predictions is None:
        raise UserError("Name a run folder, or else --predictions FILE with --transfer and --base-model if wanted.")
    from mpdl_jax.evaluation.tables import print_summary

    rows = read_predictions(predictions)
    scores = _file_scorer(base_model, transfer, _judge_changes(assignments, data_dir)).scores(rows)
    return out.print(json.dumps(scores, indent=1)) if as_json else print_summary(scores)


def report(run: Annotated[Path, Argument(help="A run folder.")], data_dir: DataDir = None) -> None:
    """Write report.html again, from the run's scores if it has them."""
    if not ((run / SCORES).is_file() and (run / REPLIES).is_file()):
        return score_run(run, allowed_changes(None, data_dir))
    from mpdl_jax.evaluation.evaluate import Evaluated
    from mpdl_jax.evaluation.report import write_report
    from mpdl_jax.inference.weights import Weights
    from mpdl_jax.runs.checkpoints import Checkpoints

    folder = RunFolder.open(run, allowed_changes(None, data_dir))
    evaluated = Evaluated(read_json(run / SCORES), read_predictions(run / REPLIES))
    scored = evaluated.scores.get("step")
    weights = Weights(folder, step=scored if scored in Checkpoints(run / "checkpoints").steps() else None)
    return out.print(printable(str(write_report(weights, folder.data(), evaluated))))


def compare(
    systems: Systems,
    transfer: Files = None,
    base_model: BaseModel = None,
    data_dir: DataDir = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Put systems side by side, each with a paired bootstrap test against the first."""
    from mpdl_jax.evaluation.compare import compare as compare_systems
    from mpdl_jax.evaluation.compare import comparison_tables
    from mpdl_jax.evaluation.scorers import scorer_for_run
    from mpdl_jax.evaluation.tables import print_table
    from mpdl_jax.runs.folder import notices

    if len(systems) < 2:
        raise UserError("Name at least two run folders or prediction files.")
    rows, changes = read_systems(systems, PREDICTIONS), _judge_changes(assignments, data_dir)
    runs = [RunFolder.open(path, changes) for path in systems if path.is_dir()]
    if runs and not (transfer or base_model):  # The first run's judges judge all.
        scorer = scorer_for_run(runs[0], runs[0].data())
    else:
        scorer = _file_scorer(base_model, transfer, changes)
    comparison = compare_systems(scorer, {name: [found] for name, found in rows.items()})
    if as_json:
        out.print(json.dumps(comparison, indent=1))
    else:
        for table in comparison_tables(comparison, runs[0].config.data.styles if runs else ("S0", "S1")):
            print_table(table)
    for notice in {notice for run in runs for notice in notices(run.config)}:
        err.print(notice, style="yellow")


def score_run(path: Path, changes: Flat | None = None, as_json: bool = False, step: str | None = None) -> None:
    run = RunFolder.open(path, changes)
    from mpdl_jax.evaluation.report import evaluate_and_report
    from mpdl_jax.evaluation.tables import print_summary
    from mpdl_jax.runtime import process

    def show(found: Evaluated) -> None:
        out.print(json.dumps(found.scores, indent=1)) if as_json else print_summary(found.scores, found.rows)

    process.start()
    evaluate_and_report(run, step, show)


def read_systems(paths: Sequence[Path], file_in_run: str) -> dict[str, list[Row]]:
    systems: dict[str, list[Row]] = {}
    for number, path in enumerate(paths, 1):
        if path.is_dir() and not (path / file_in_run).is_file():
            raise UserError(f"{path} has no {file_in_run}. Run `mpdl evaluate {path}` first.")
        name = path.name if path.name and [other.name for other in paths].count(path.name) == 1 else str(path)
        systems[f"{name} ({number})" if name in systems else name] = read_predictions(
            path / file_in_run if path.is_dir() else path
        )
    return systems


def allowed_changes(assignments: list[str] | None, data_dir: str | None) -> Flat:
    return scoring_changes(parse_assignments(assignments or ()) | ({"machine.data_dir": data_dir} if data_dir else {}))


def _judge_changes(assignments: list[str] | None, data_dir: str | None) -> Flat:
    if idle := [
        key
        for key in parse_assignments(assignments or ())
        if not key.startswith(("evaluation.bert", "evaluation.gpt2"))
    ]:
        raise UserError(f"{idle[0]} cannot change replies that are already written. Here --set takes evaluation.bert*.")
    return allowed_changes(assignments, data_dir)


def _file_scorer(base_model: str | None, transfer: str | None, changes: Flat) -> Scorer:
    from mpdl_jax.evaluation.scorers import scorer_for_files
    from mpdl_jax.runs.folder import data_folder

    config = with_overrides(Config(), changes)
    return scorer_for_files(
        base_model,
        transfer.split(PAIR) if transfer else (),
        data_folder(config),
        config.evaluation,
    )
