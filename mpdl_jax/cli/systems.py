"""The options that name systems and their test file, which `evaluate`, `compare` and `rating-sheet` share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from data_pipeline.errors import UserError
from mpdl_jax.cli.train_options import PAIR
from mpdl_jax.runs.folder import data_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG, read_config, with_overrides
from mpdl_jax.terminal import warn

if TYPE_CHECKING:
    from mpdl_jax.evaluation.comparison.systems import Systems

Test = Annotated[str | None, Option(metavar="FILE", help="Rows of style, context and reply; by default the run's.")]
LineStyle = Annotated[str | None, Option(metavar="NAME", help="Of plain lines that answer only one style's rows.")]
Prefix = Annotated[Path | None, Option("--out", metavar="PREFIX", help="Write PREFIX.md, .tex, .csv and .json.")]
UNNAMED = ("S0", "S1")


@dataclass(frozen=True)
class Contenders:
    systems: Systems
    styles: tuple[str, str]
    warnings: list[str]  # They have been shown.


def name_systems(paths: Sequence[Path], with_seeds: Sequence[str] = ()) -> dict[str, list[Path]]:
    """`with_seeds` is what `--system` was given."""
    systems: dict[str, list[Path]] = {}
    for number, path in enumerate(paths, 1):
        name = path.name if path.name and [other.name for other in paths].count(path.name) == 1 else str(path)
        systems[f"{name} ({number})" if name in systems else name] = [path]
    for given in with_seeds:
        name, _, listed = map(str.strip, given.partition("="))
        if not (name and all(listed.split(","))):
            raise UserError(f"--system needs NAME=SEED1,SEED2, each seed a run or a file, not {given!r}.")
        if name in systems:
            raise UserError(f"Two systems are called {name}. List all seeds of one system in one --system.")
        systems[name] = [Path(seed.strip()).expanduser() for seed in listed.split(",")]
        if len({path.resolve() for path in systems[name]}) < len(systems[name]):
            raise UserError(f"--system {name} names one seed twice. Name each once.")
    return systems


def read_systems(
    paths: Mapping[str, Sequence[Path]],
    test: str | None,
    styles: tuple[str, str] | None,
    style: str | None,
    data_dir: str | None,
    run: Config | None = None,
) -> Contenders:
    """Style names and the test file that are not given are `run`'s, or the first run's among the systems."""
    from mpdl_jax.evaluation.comparison.systems import TestFile, on_test, read_replies, result_at, warnings_about

    must_match = bool(test or (run and run.data.test))
    if run is None and (result := next(filter(None, (result_at(p) for seeds in paths.values() for p in seeds)), None)):
        run = with_overrides(read_config(result.run / CONFIG), result.scoring_settings)
    typed = {
        "data.test": test and test.split(PAIR),
        "data.styles": styles or (None if run else UNNAMED),
        "machine.data_dir": data_dir,
    }
    config = with_overrides(run or Config(), {key: value for key, value in typed.items() if value})
    data = config.data
    file = TestFile(data.test, data_folder(config), data.styles, data.reading.test) if data.test else None
    index = None if style is None else config.style_index(style)
    systems = {name: [read_replies(path, file, index) for path in seeds] for name, seeds in paths.items()}
    if file and must_match:
        systems = {name: [on_test(replies, file) for replies in seeds] for name, seeds in systems.items()}
    for warning in (warnings := warnings_about(systems, data_dir)):
        warn(warning)
    return Contenders(systems, config.data.styles, warnings)
