"""From what a user names as systems to their replies on one test. Scoring, comparing and rating share this."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.buckets import folder_for
from data_pipeline.errors import UserError
from data_pipeline.in_memory import are_files, listed
from mpdl_jax.evaluation.comparison.systems import (
    InMemory,
    Systems,
    TestFile,
    on_test,
    read_replies,
    result_at,
    warnings_about,
)
from mpdl_jax.runs.folder import data_folder, read_config
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG, Flat, with_overrides
from mpdl_jax.terminal import warn

UNNAMED = ("S0", "S1")
Seeds = list[Path | InMemory]


class Contenders(NamedTuple):
    systems: Systems
    styles: tuple[str, str]
    warnings: list[str]  # They have been shown.


def named_systems(systems: Sequence[str | Path] | Mapping[str, Any]) -> dict[str, Seeds]:
    if isinstance(systems, Mapping):
        return {str(name): _seeds(str(name), given) for name, given in systems.items()}
    given, named = listed(systems), dict[str, Seeds]()
    names = [Path(one).name if isinstance(one, str | os.PathLike) else f"system {n}" for n, one in enumerate(given, 1)]
    for number, (name, one) in enumerate(zip(names, given, strict=True), 1):
        name = name if name and names.count(name) == 1 else str(one)
        named[f"{name} ({number})" if name in named else name] = _seeds(name, one)
    return named


def read_systems(named: Mapping[str, Seeds], typed: Flat, style: str | None, run: Config | None = None) -> Contenders:
    """The test and the styles' names that `typed` lacks are `run`'s, or the first run's among the systems."""
    must_match = bool(typed.get("data.test") or (run and run.data.test))
    paths = [seed for seeds in named.values() for seed in seeds if isinstance(seed, Path)]
    if run is None and (result := next(filter(None, map(result_at, paths)), None)):
        run = with_overrides(read_config(result.run / CONFIG), result.scoring_settings).of_style(result.style)
    config = with_overrides(run, typed) if run else with_overrides(Config(), {"data.styles": UNNAMED} | typed)
    data = config.data
    file = TestFile(data.test, data_folder(config), data.styles, data.reading.test) if data.test else None
    index = None if style is None else config.style_index(style)
    systems = {name: [read_replies(seed, file, index) for seed in seeds] for name, seeds in named.items()}
    if file and must_match:
        systems = {name: [on_test(replies, file) for replies in seeds] for name, seeds in systems.items()}
    for warning in (warnings := warnings_about(systems, typed.get("machine.data_dir"))):
        warn(warning)
    return Contenders(systems, data.styles, warnings)


def _seeds(name: str, given: Any) -> Seeds:
    items = listed(given)
    if isinstance(given, str) or (items and are_files(items)):
        paths: Seeds = [folder_for(item, "a system") for item in items]
        if len({Path(item).expanduser().resolve() for item in items}) < len(items):
            raise UserError(f"The system {name} names one seed twice. Name each once.")
        return paths
    if items and all(isinstance(item, Iterable) and not isinstance(item, str | Mapping) for item in items):
        return [InMemory(f"{name} (seed {number})", listed(item)) for number, item in enumerate(items)]
    return [InMemory(name, items)]
