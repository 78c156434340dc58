"""A researcher's own file, for `mpdl train --extend`. Only this option runs code; no config or run folder can."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from mpdl_jax.method import Algorithm
from mpdl_jax.settings.config import Config


def load_extension(path: Path, config: Config) -> tuple[Algorithm | None, list[Callable[[dict[str, Any]], object]]]:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give --extend a Python file.")
    names = runpy.run_path(str(path))
    build, callback = names.get("algorithm"), names.get("callback")
    algorithm = build(config) if callable(build) else None
    if not isinstance(algorithm, Algorithm) and (build is not None or not callable(callback)):
        raise UserError(f"{path} must define algorithm(config), which returns an Algorithm, or callback(metrics).")
    return algorithm, [callback] if callable(callback) else []
