"""Scores a Shakespeare run's decoding without touching the test set, or the run.

SDGC has no validation split. validation_contexts.tsv stands in: a model-written context for lines of the Shakespeare
validation split, each given by its number from 1. everyday_messages.txt is model-written too, and has no references.
"""

if __name__ == "__main__":
    from environment import enter

    enter(__file__)

from pathlib import Path
from typing import Annotated

from typer import Option

from data_pipeline.corpora import locate
from data_pipeline.errors import UserError
from data_pipeline.files import read_text, split_lines
from mpdl_jax.api.configs import settings_of
from mpdl_jax.cli.options import Assignments, DataDir, Run, assigned
from mpdl_jax.entry_point import run_script, start_devices
from mpdl_jax.evaluation.evaluate import as_scored, rewrite_scores
from mpdl_jax.evaluation.metrics.build import scorer_for_run
from mpdl_jax.evaluation.predictions import Row
from mpdl_jax.evaluation.summary import print_summary
from mpdl_jax.inference.prompted import generator_for
from mpdl_jax.inference.settings import scoring_changes
from mpdl_jax.inference.weights import Weights
from mpdl_jax.runs.folder import RunFolder, data_folder
from mpdl_jax.terminal import out, printable

CONTEXTS = Path(__file__).with_name("validation_contexts.tsv")
MESSAGES = Path(__file__).with_name("everyday_messages.txt")
VALIDATION_LINES = 1218
SHAKESPEARE = 1


def tune_decoding(
    folder: Run,
    rewrite: Annotated[bool, Option("--rewrite", help="Score rewriting instead of replies.")] = False,
    everyday: Annotated[bool, Option("--everyday", help="Score and print replies to everyday messages.")] = False,
    data_dir: DataDir = None,
    assignments: Assignments = None,
) -> None:
    """Score a run's Shakespeare on validation data. Try a decoding with --set."""
    changes = scoring_changes(settings_of(assigned(assignments), data_dir=data_dir))
    opened = RunFolder.open(folder, changes | {"evaluation.split": "validation"})
    config = opened.config
    if config.data.transfer != ("shakespeare",):
        raise UserError(
            f"{folder} did not train on the `shakespeare` corpus. "
            "Use `mpdl evaluate RUN --set evaluation.split=validation`."
        )
    start_devices()
    generator, data = generator_for(Weights(opened)), opened.data()
    scorer = scorer_for_run(opened, data)
    rows: list[Row] = []
    if rewrite:
        scores = scorer.scores([]) | {"rewrite": rewrite_scores(generator, scorer, data, [SHAKESPEARE])}
    else:
        rows = everyday_rows() if everyday else validation_rows(data_folder(config))
        settings = as_scored(generator)
        replies = generator.reply([row.context for row in rows], SHAKESPEARE, settings, config.seed).reported(settings)
        for row, reply in zip(rows, replies, strict=True):
            row.predictions[SHAKESPEARE].append(reply)
        scores = scorer.scores(rows)
    print_summary(scores | {"styles": config.data.styles, "split": "validation"}, [] if everyday else rows)
    for row in rows if everyday else ():
        out.print(printable(f"{row.context}  →  {row.predictions[SHAKESPEARE][0]}"))


def everyday_rows() -> list[Row]:
    return [Row(message, ([], []), ([], [])) for message in split_lines(read_text(MESSAGES))]


def validation_rows(data_dir: Path) -> list[Row]:
    read = locate(["shakespeare"], "transfer", data_dir).read_validation
    pairs = read().records if read else []
    if len(pairs) != VALIDATION_LINES:
        raise UserError(
            f"The contexts fit a Shakespeare validation split of {VALIDATION_LINES:,} lines, not {len(pairs):,}. "
            "Use the corpus as its makers ship it."
        )
    numbered = (line.split("\t") for line in split_lines(read_text(CONTEXTS))[1:])
    return [Row(context, ([], [pairs[int(number) - 1][SHAKESPEARE]]), ([], [])) for number, context in numbered]


def main() -> None:
    run_script(tune_decoding, "tune_decoding.py")


if __name__ == "__main__":
    main()
