"""`mpdl evaluate`, `report` and `compare`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mpdl_jax
from data_pipeline.buckets import upload
from data_pipeline.errors import UserError
from mpdl_jax.api.configs import settings_of
from mpdl_jax.api.extension import load_extension
from mpdl_jax.cli.options import (
    Assignments,
    DataDir,
    Extend,
    Json,
    Prefix,
    Run,
    Step,
    StyleNames,
    Test,
    Transfer,
    assigned,
)
from mpdl_jax.entry_point import split_files, start_devices
from mpdl_jax.runs.folder import STYLES, RunFolder
from mpdl_jax.terminal import out, printable, warn

BaseModel = Annotated[
    str | None,
    Option(metavar="NAME_OR_DIR", help="For files: a GPT-2, which gives the tokenizer and the SVM's embeddings."),
]
LineStyle = Annotated[
    str | None,
    Option(metavar="NAME", help="The one target style to score, or that of plain lines that answer only its rows."),
]


def evaluate(
    run: Annotated[Path | None, Argument(help="A run folder.")] = None,
    predictions: Annotated[
        Path | None, Option(metavar="FILE", help="Score this file instead: SRJT's format, or one reply a line.")
    ] = None,
    test: Test = None,
    style: LineStyle = None,
    styles: StyleNames = None,
    transfer: Transfer = None,
    base_model: BaseModel = None,
    data_dir: DataDir = None,
    assignments: Assignments = None,
    as_json: Json = False,
    step: Step = None,
    backup: Annotated[Path | None, Option(metavar="DIR", help="Then copy the run and its results here.")] = None,
    extend: Extend = None,
) -> None:
    """Score a run on its test set, or score anyone's predictions. With both, the run lends its judges and test file."""
    start_devices()
    judging = _judging(test, style, styles, transfer, base_model, data_dir, extend)
    scores = mpdl_jax.evaluate(
        run, assigned(assignments), step=step, backup=backup, predictions=predictions, summary=not as_json, **judging
    )
    if as_json:
        out.print(json.dumps(scores, indent=1))


def report(run: Run, data_dir: DataDir = None) -> None:
    """Write report.html again, from the run's scores if it has them."""
    from mpdl_jax.evaluation.report.page import report_again
    from mpdl_jax.runs.results import Result, caveats

    folder = RunFolder.open(run).path
    if not (results := list(Result.readable([folder, *sorted(folder.glob(f"{STYLES}/*"))]))):
        return evaluate(run, data_dir=data_dir)
    for result in results:
        path, evaluated = report_again(result, settings_of(None, data_dir=data_dir).get("machine.data_dir"))
        for caveat in caveats(evaluated.scores["differences"]):
            warn(caveat)
        out.print(printable(str(path)))
    return upload(folder)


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
    transfer: Transfer = None,
    base_model: BaseModel = None,
    data_dir: DataDir = None,
    assignments: Assignments = None,
    as_json: Json = False,
    extend: Extend = None,
    judge: Annotated[str | None, Option(metavar="NAME|FOLDER|URL", help="A chat model, for blind win rates.")] = None,
    judge_model: Annotated[str | None, Option(metavar="NAME", help="The model at the judge's address.")] = None,
    judge_contexts: Annotated[int, Option(min=2, help="The most that the judge reads.")] = 100,
) -> None:
    """Put systems side by side under the same judges, each tested against the first."""
    from mpdl_jax.evaluation.comparison.contenders import named_systems

    named = named_systems(systems or ())
    for given in with_seeds or ():
        name, _, seeds = map(str.strip, given.partition("="))
        if not (name and all(seeds.split(","))):
            raise UserError(f"--system needs NAME=SEED1,SEED2, each seed a run or a file, not {given!r}.")
        if name in named:
            raise UserError(f"Two systems are called {name}. List all seeds of one system in one --system.")
        named[name] = [Path(seed.strip()) for seed in seeds.split(",")]
    judging = _judging(test, style, styles, transfer, base_model, data_dir, extend)
    judging |= {"judge": judge, "judge_model": judge_model, "judge_contexts": judge_contexts}
    start_devices()
    comparison = mpdl_jax.compare(named, assigned(assignments), out=prefix, **judging)
    if as_json:
        out.print(json.dumps(dict(sorted(comparison.figures.items())), indent=1))
    else:
        comparison.print()


def _judging(
    test: str | None,
    style: str | None,
    styles: Any,
    transfer: str | None,
    base_model: str | None,
    data_dir: str | None,
    extend: Path | None,
) -> dict[str, Any]:
    files = {"test": split_files(test), "transfer": split_files(transfer)}
    return files | {
        "metrics": load_extension(extend).metrics,
        "style": style,
        "styles": styles,
        "base_model": base_model,
        "data_dir": data_dir,
    }
