"""The commands that write sheets for people to fill in, and read them back."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from data_pipeline.errors import UserError
from mpdl_jax.api.configs import settings_of
from mpdl_jax.cli.options import DataDir, Json, Prefix, Run, Seed, Style, StyleNames, Test
from mpdl_jax.cli.use import open_generator
from mpdl_jax.entry_point import split_files
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.terminal import out, printable, warn

NewSheet = Annotated[Path, Option("--out", metavar="SHEET.csv", help="A new file.")]


def rating_sheet(
    systems: Annotated[list[Path], Argument(metavar="RUN_OR_FILE...", help="Run folders or prediction files.")],
    sheet: NewSheet,
    style: Style = "s1",
    styles: StyleNames = None,
    scale: Annotated[str, Option(metavar="LOW-HIGH", help="Such as 1-5.")] = "0-1",
    contexts: Annotated[int, Option(min=1, help="How many to draw.")] = 100,
    test: Test = None,
    data_dir: DataDir = None,
    seed: Seed = 0,
) -> None:
    """Write a blind, shuffled sheet on which people rate several systems."""
    from mpdl_jax.evaluation.comparison.contenders import UNNAMED, named_systems, read_systems
    from mpdl_jax.evaluation.human.rating_sheet import About, Scale, key_path, write_rating_sheet

    typed = settings_of(None, test=split_files(test), styles=styles, data_dir=data_dir)
    chosen, found = Scale.parse(scale), read_systems(named_systems(systems), typed, style)
    index = with_overrides(Config(), {"data.styles": found.styles}).style_index(style)
    if found.styles == UNNAMED:
        warn("The sheet cannot tell raters which style is meant. Name the styles, as in --styles informal formal.")
    about = About(scale=chosen, style=found.styles[index], notes=found.warnings)
    items = write_rating_sheet(sheet, found.systems, index, contexts, seed, about)
    out.print(
        printable(
            f"{sheet} has {items} replies to rate {chosen}. Give each rater a copy, "
            f"and keep {key_path(sheet)} and {About.path(key_path(sheet))} to yourself."
        )
    )


def ratings(
    sheets: Annotated[list[Path], Argument(metavar="SHEET...", help="One filled sheet for each rater.")],
    key: Annotated[Path, Option(metavar="SHEET.key.json", help="Written beside the blank sheet.")],
    scale: Annotated[
        str | None, Option(metavar="LOW-HIGH", help="By default the one that the sheet asked for.")
    ] = None,
    prefix: Prefix = None,
    as_json: Json = False,
) -> None:
    """Read filled rating sheets: means, intervals, tests and agreement."""
    from mpdl_jax.evaluation.comparison.formats import save
    from mpdl_jax.evaluation.human.rating_sheet import Scale
    from mpdl_jax.evaluation.human.ratings import rating_table, read_ratings
    from mpdl_jax.evaluation.summary import print_table

    results, comparison = read_ratings(key, sheets, Scale.parse(scale) if scale else None)
    if as_json:
        out.print(json.dumps(results, indent=1))
    else:
        print_table(rating_table(results))
        comparison.print()
    if prefix:
        save(comparison, prefix)


def context_sheet(
    run: Run,
    sheet: NewSheet,
    replies: Annotated[int, Option(min=1, help="At most this many.")] = 500,
    seed: Seed = 0,
    data_dir: DataDir = None,
) -> None:
    """Start a test set: six guessed contexts for each held-out reply, for people to rewrite."""
    from mpdl_jax.evaluation.human.context_sheet import write_context_sheet

    folder = RunFolder.open(run, settings_of(None, data_dir=data_dir))
    held_out = folder.data().validation
    s0, s1 = (side.texts(replies) for side in (held_out.transfer_s0, held_out.transfer_s1))
    pairs = list(zip(s0, s1, strict=True)) or [("", text) for text in held_out.style_text.texts(replies)]
    if not pairs:
        raise UserError(f"{run} held out no styled text. Train with more of it, and data.validation_size above 0.")
    write_context_sheet(sheet, pairs, open_generator(folder).guess_contexts, seed)
    out.print(
        printable(f"{sheet} has {len(pairs)} replies. Have a context written for each, then run `mpdl test-set`.")
    )


def test_set(
    sheet: Annotated[Path, Argument(help="A filled context sheet.")],
    test_file: Annotated[Path, Option("--out", metavar="TEST.jsonl", help="A new file, for --test.")],
) -> None:
    """Turn a filled context sheet into a test file."""
    from mpdl_jax.evaluation.human.context_sheet import read_context_sheet

    filled, blank = read_context_sheet(sheet, test_file)
    out.print(printable(f"{test_file} has {filled} contexts. {blank} rows had none, and were left out."))
