"""The settings that a sweep starts from, which are those of `mpdl train` with the same options."""

import subprocess
import sys
from pathlib import Path

from data_pipeline.errors import UserError
from experiments.ablation.runs import plan
from experiments.ablation.studies import System
from experiments.environment import child_environment
from mpdl_jax.cli.train_options import TrainOptions, choose_source
from mpdl_jax.runs.folder import format_1_config, preset_as_begun
from mpdl_jax.settings.loading import Flat, flatten, load_config
from mpdl_jax.settings.schedule import SCHEDULE
from mpdl_jax.terminal import silenced, warn

PAPER, CHAT = "tcfc_formal", "shakespeare_chat"


def choose_recipe(
    preset: str | None, options: TrainOptions, default: str = PAPER, routed: bool = False
) -> tuple[str, Flat]:
    """The preset or file to load, and the settings that go over it."""
    typed, root = options.overrides, Path(options.out or "runs")
    own_files = preset is None and bool(
        typed.get("data.style_text") or typed.get("data.transfer") or typed.get("data.speaker")
    )
    if own_files and (kept := _as_in_format_1(PAPER, typed)):
        warn(f"This sweep began when one's own files took {PAPER}'s settings, so it keeps them.")
        return PAPER, kept
    named = None if own_files else preset or default
    source, typed = choose_source(named, options, lambda config: root / config.name, _on_a_cpu, routed)
    config = load_config(source, typed)
    source = str(preset_as_begun(source, root / config.name, root / f"{config.name}-seed{config.seed}"))
    if (kept := _as_in_format_1(source, typed)) and load_config(source, kept) != load_config(source, typed):
        warn("This sweep began when a schedule did not follow --steps, so it keeps its own.")
        return source, kept
    return source, typed


def _as_in_format_1(source: str, typed: Flat) -> Flat | None:
    """The typed settings with the source's own schedule, if a sweep of format 1 has a run with them."""
    untyped = flatten(load_config(source, {k: v for k, v in typed.items() if k != "training.steps"}).model_dump())
    kept = {key: untyped[key] for key in SCHEDULE} | typed
    with silenced():
        (run,) = plan(source, kept, [System()], 1, Path(load_config(source, kept).machine.out or "runs"))
    return kept if format_1_config(run.folder) else None


def _on_a_cpu() -> bool:
    """Asked of another process, since this one would keep a TPU or an exclusive GPU from the runs."""
    command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    answer = subprocess.run(command, capture_output=True, text=True, env=child_environment(), check=False)
    if answer.returncode:
        raise UserError("JAX cannot start on this machine's devices. `mpdl check` says why.")
    return answer.stdout.split()[-1] == "cpu"
