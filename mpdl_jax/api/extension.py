"""A researcher's own file, for `--extend`. Only this option runs code; no config or run folder can."""

import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from data_pipeline.errors import UserError
from mpdl_jax.method import Algorithm
from mpdl_jax.settings.config import Config

WANTED = "algorithm(config), which returns an Algorithm, or callback(metrics), or a dictionary `metrics`"


class Extension(NamedTuple):
    build: Callable[[Config], Any] | None = None
    callbacks: tuple[Callable[[dict[str, Any]], object], ...] = ()
    metrics: Mapping[str, Any] = MappingProxyType({})

    def algorithm(self, config: Config) -> Algorithm | None:
        if self.build and not isinstance(built := self.build(config), Algorithm):
            raise UserError(f"The file of --extend must define {WANTED}.")
        return built if self.build else None


def load_extension(path: Path | None) -> Extension:
    if path is None:
        return Extension()
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give --extend a Python file.")
    names = runpy.run_path(str(path))
    build, callback, metrics = names.get("algorithm"), names.get("callback"), names.get("metrics")
    found = Extension(build, (callback,) if callable(callback) else (), metrics if isinstance(metrics, dict) else {})
    if not any(found) or not (build is None or callable(build)):
        raise UserError(f"{path} must define {WANTED}.")
    return found
