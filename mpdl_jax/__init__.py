"""Multi-Pass Dual Learning for stylized dialogue, in pure JAX. These names are the whole public API."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from data_pipeline.errors import UserError
from mpdl_jax.settings.config import Config, Decoding
from mpdl_jax.settings.loading import load_config

if TYPE_CHECKING:  # JAX is imported on first use, so that `mpdl --help` is quick.
    from mpdl_jax.inference.model import Model

__all__ = ["Config", "Decoding", "UserError", "load", "load_config", "train"]


def load(run: str | Path) -> Model:
    """Opens a run folder. Weights are checked now, and loaded when they are first needed."""
    from mpdl_jax.inference.model import Model
    from mpdl_jax.runs.folder import RunFolder

    return Model(RunFolder.open(run))


def train(config: Config | str | Path) -> Path:
    """Trains or resumes a config, a preset or a YAML file, and returns the run folder."""
    from mpdl_jax.training import loop

    return loop.train(config if isinstance(config, Config) else load_config(config))
