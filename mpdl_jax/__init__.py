"""Multi-Pass Dual Learning for stylized dialogue, in pure JAX. These names, with `method`'s, are the public API."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_pipeline.errors import UserError
from mpdl_jax import method
from mpdl_jax.settings import loading
from mpdl_jax.settings.config import Config, Decoding

if TYPE_CHECKING:  # JAX is imported on first use, so that `mpdl --help` is quick.
    from mpdl_jax.inference.model import Model

__all__ = ["Config", "Decoding", "UserError", "evaluate", "load", "load_config", "method", "relevance", "train"]


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None, variants: Sequence[str] = ()) -> Config:
    """`source` is a preset's name or a YAML file. `overrides` are by dotted key, as for `--set`. They beat variants."""
    from mpdl_jax.runs.folder import out_folder, preset_as_begun

    source = preset_as_begun(source, out_folder(loading.load_config(source, overrides, variants)))
    return loading.load_config(source, overrides, variants)


def load(run: str | Path, step: int | str | None = None, *, persona: str | None = None) -> Model:
    """Opens a run folder, at its newest checkpoint, at a kept `step`, or at its "best".

    On a chat base, `persona` is a line that is added to the system prompt.
    """
    from mpdl_jax.inference.model import Model
    from mpdl_jax.runs.folder import RunFolder

    return Model(RunFolder.open(run).with_persona(persona), step)


def train(
    config: Config | str | Path,
    *,
    algorithm: method.Algorithm | None = None,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
) -> Path:
    """Trains or resumes a config, a preset or a YAML file, and returns the run folder.

    `algorithm` replaces `method.paper_algorithm(config)`. Each callback gets every step's row of metrics.jsonl.
    """
    from mpdl_jax.training import loop

    return loop.train(config if isinstance(config, Config) else load_config(config), algorithm, callbacks)


def evaluate(
    run: str | Path, overrides: Mapping[str, Any] | None = None, *, step: int | str | None = None
) -> dict[str, Any]:
    """Does what `mpdl evaluate RUN --json` does, and returns what it prints. `overrides` are as for its `--set`."""
    from mpdl_jax.evaluation.report.page import evaluate_and_report
    from mpdl_jax.inference.settings import scoring_changes
    from mpdl_jax.runs.folder import RunFolder

    return evaluate_and_report(RunFolder.open(run, scoring_changes(overrides or {})), step).scores


def relevance(contexts: Sequence[str], replies: Sequence[str]) -> list[float]:
    """How well each reply answers its context, from 0 to 100. The first call on a machine trains the judge."""
    from mpdl_jax.evaluation.judges.relevance import relevance_of

    return relevance_of(contexts, replies, Path(os.environ.get("MPDL_DATA_DIR") or "data").expanduser())
