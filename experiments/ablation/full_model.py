"""The config of a sweep's full model, which is the one that `mpdl train` takes for the same options."""

import glob
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, product
from pathlib import Path

from data_pipeline.errors import UserError
from experiments.ablation.runs import same_experiment
from experiments.environment import child_environment
from mpdl_jax.api.configs import configure, resumed
from mpdl_jax.api.facts import LEAST_BYTES, Machine
from mpdl_jax.runs.begun import keeping
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import Flat, with_overrides
from mpdl_jax.settings.recipes import CHARACTER, Recipe
from mpdl_jax.terminal import silenced, warn
from mpdl_jax.training.initialization import resolve

PAPER, CHAT = "tcfc_formal", "shakespeare_chat"


def full_model(source: str | Path, typed: Flat, root: Path, routed: bool = False) -> Config:
    """A sweep that has begun goes on with its stored settings, also on another kind of device."""
    config = resolve(configure(source, typed, machine=Machine(_on_a_cpu, routed, _usable), resumes=False))
    with silenced():
        for run in _begun(root, config, [config.name, PAPER] if source == CHARACTER else [config.name]):
            others = (configure(source, typed, machine=one, resumes=False) for one in _every_machine(routed))
            for fresh in (keeping(resolve(one), run.config) for one in chain([config], others)):
                if same_experiment(fresh, run.config):
                    return fresh
            stored = resolve(resumed(Recipe(), typed, run.config))
            # The presets of format 1 are gone, so such a run counts if it agrees with what was typed.
            as_long = run.config.training.steps == config.training.steps or not run.config.name.startswith(config.name)
            if run.manifest.first_format == 1 and as_long and same_experiment(stored, run.config):
                break
        else:
            return config
    warn(f"This sweep began with an earlier release's preset, so it keeps the settings of {run.path}.")
    return with_overrides(stored, {"name": stored.name.removesuffix(f"-seed{stored.seed}")})


def _begun(root: Path, config: Config, names: list[str]) -> Iterator[RunFolder]:
    for name in (f"{name}-seed{config.seed}" if config.seed else name for name in names):
        for folder in sorted(root.glob(f"{glob.escape(name)}*")):
            with suppress(UserError):
                if (run := RunFolder.open(folder)).config.name == name:
                    yield run


def _every_machine(routed: bool) -> Iterator[Machine]:
    for cpu, size in product((True, False), (0, *LEAST_BYTES.values())):
        yield Machine(cpu.__bool__, routed, lambda _, size=size: size)  # type: ignore[misc]


def _on_a_cpu() -> bool:
    return _device(None)[0] == "True"


def _usable(asked: Config) -> float:
    return float(_device(asked.machine.memory_gb)[1])


@cache
def _device(memory_gb: float | None) -> list[str]:
    """Another process is asked, since this one would keep a TPU or an exclusive GPU from the runs."""
    config = f"Config(machine={{'memory_gb': {memory_gb}}})"
    script = f"from mpdl_jax.api.facts import Config, on_a_cpu, usable_here; print(on_a_cpu(), usable_here({config}))"
    answer = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=child_environment(), check=False
    )
    if answer.returncode:
        raise UserError("JAX cannot start on this machine's devices. `mpdl check` says why.")
    return answer.stdout.split()[-2:]
