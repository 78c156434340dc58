"""The runs of a sweep: where each lives, what is left of it, and the work that several share."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.storage import write_text
from experiments.ablation.studies import NO_RERANK, PROMPTED, System
from experiments.environment import child_environment
from mpdl_jax.runs.begun import keeping
from mpdl_jax.runs.best import keep_newest_and_best
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import RunFolder, format_1_config
from mpdl_jax.runs.lock import in_turn, without_locks
from mpdl_jax.runs.results import Result
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import (
    CONFIG,
    Flat,
    flatten,
    load_config,
    read_config,
    read_settings,
    to_yaml,
    with_overrides,
)
from mpdl_jax.settings.variants import variant_settings
from mpdl_jax.terminal import err, printable, silenced, warn
from mpdl_jax.training.initialization import resolve

NOT_THE_EXPERIMENT = ("name", "machine.", "generation.", "evaluation.")
ONLY_AFTER_THE_FREEZE = (
    "training.steps",
    *(f"method.{start}" for start in ("use_d", "dual", "pseudo_", "re", "discriminator_pretrain")),
)
SFUSION = "sfusion"


@dataclass(frozen=True)
class Run:
    system: System
    config: Config
    folder: Path

    def __str__(self) -> str:
        return f"{self.folder}{f' as {self.system.name}' * self.only_scores}"

    @property
    def is_sfusion(self) -> bool:
        return SFUSION in self.system.variants

    @property
    def only_scores(self) -> bool:
        """Then its folder is another run's."""
        return self.system != self.system.trained

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints.of(self.folder)

    @property
    def done_steps(self) -> int:
        return max(self.checkpoints.steps(), default=0)

    def is_finished(self, scored: bool) -> bool:
        if not scored:
            return self.done_steps >= self.config.training.steps and not self.is_sfusion
        return self.current_result() is not None

    def current_result(self) -> Result | None:
        """`mpdl evaluate` may since have scored another step, seed or test file, which moved this one aside."""
        return next((result for result in Result.every(self.folder) if not result.differences(self.config)), None)


def plan(
    source: str | Path, typed: Flat, systems: Sequence[System], seeds: int, root: Path, full: Config | None = None
) -> list[Run]:
    """`full` is the full model's config as it begins or began, so that all runs train on the same rows."""
    base, runs = load_config(source, typed), []
    for seed in range(base.seed, base.seed + seeds):
        for system in dict.fromkeys(system.trained for system in systems):
            name = "-".join(
                [base.name, *([system.name] if system != System() else []), *([f"seed{seed}"] if seed > 0 else [])]
            )
            sizes = {"data.transfer_size": system.transfer_size, "data.dialogue_size": system.dialogue_size}
            own = {"name": name, "seed": seed} | {key: size for key, size in sizes.items() if size}
            variants = [variant for variant in system.variants if variant != SFUSION]
            with silenced():  # The sweep has said all that once.
                config = with_overrides(resolve(load_config(source, typed, variants)), own)
                config = keeping(config, full) if full else config
            wanted = {key: value for variant in variants for key, value in variant_settings(variant, base).items()}
            if beaten := [key for key, value in wanted.items() if typed.get(key, value) != value]:
                earlier = with_overrides(config, wanted)
                if format_1_config(_folder_for(earlier, root)):
                    warn(f"{name} began when a variant beat a typed {beaten[0]}, so it keeps the variant's.")
                    config = earlier
                else:
                    warn(f"{name} has the typed {', '.join(beaten)}, not the variant's.")
            runs.append(Run(system, config, _folder_for(config, root)))
    return runs


def rescorings(runs: Sequence[Run], systems: Sequence[System], prompts: Flat) -> list[Run]:
    """For those of `systems` that differ from a planned run only in how it is scored."""
    changes = {PROMPTED: prompts | {"generation.prompted": True}, NO_RERANK: {"generation.rerank": 1}}

    def config(run: Run, system: System) -> Config:
        return with_overrides(run.config, {k: v for name in system.variants for k, v in changes.get(name, {}).items()})

    return [
        Run(system, config(run, system), run.folder)
        for run in runs
        for system in systems
        if system != system.trained == run.system
    ]


def sharing_the_freeze(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups of runs that have not begun, and that are identical up to the freeze step."""
    groups = defaultdict(list)
    for run in runs:
        if (
            not (run.folder.exists() or run.is_sfusion)
            and 0 < run.config.method.freeze_steps < run.config.training.steps
        ):
            groups[_identity(run.config, ONLY_AFTER_THE_FREEZE), run.config.method.dual == "inverse"].append(run)
    return [group for group in groups.values() if len(group) > 1]


def execute(run: Run, everything: Sequence[Run], scored: bool) -> bool:
    """In a process of its own, so that a failure loses no other run. Returns whether it succeeded."""
    if not _share_freeze(run, everything):
        return False
    trains = run.done_steps < run.config.training.steps
    module = (
        ["experiments.sfusion"] if run.is_sfusion else ["mpdl_jax", "train", *(["--no-eval"] if not scored else [])]
    )
    succeeded = _call(module, run.config, run.folder)
    if succeeded and trains and not run.is_sfusion:  # A run that someone else finished stays as it is.
        keep_newest_and_best(RunFolder.open(run.folder))
        run.checkpoints.drop_optimizer()
        err.print(printable(f"{run.folder} keeps only its last and its best weights, without the optimizer's state."))
    return succeeded


def _share_freeze(run: Run, everything: Sequence[Run]) -> bool:
    group = next((group for group in sharing_the_freeze(everything) if run in group), None)
    if group is None:
        return True
    trunk = run.folder.with_name(f"freeze-{_identity(run.config, ONLY_AFTER_THE_FREEZE)}")
    trunk.parent.mkdir(parents=True, exist_ok=True)
    with in_turn(trunk.with_name(f".{trunk.name}.lock")):  # Another task of a job array may be doing this.
        if run.folder.exists():
            return True
        err.print(
            printable(f"Training the freeze stage once, for {', '.join(member.folder.name for member in group)}.")
        )
        config = with_overrides(run.config, {"training.steps": run.config.method.freeze_steps})
        if (trunk / CONFIG).is_file():  # Another member may have begun it.
            config = with_overrides(config, read_settings(trunk / CONFIG))
        if not _call(["mpdl_jax", "train", "--no-eval"], config, trunk):
            return False
        keep_newest_and_best(RunFolder.open(trunk))
        for member in (member for member in group if not member.folder.exists()):
            _fork(trunk, member)
        shutil.rmtree(trunk)
    return True


def _fork(trunk: Path, run: Run) -> None:
    def link_or_copy(source: str, target: str) -> None:
        try:  # Checkpoint files never change, so they can be shared.
            os.link(source, target) if trunk / "checkpoints" in Path(source).parents else shutil.copy(source, target)
        except OSError:
            shutil.copy(source, target)

    scratch = run.folder.with_name(f".{run.folder.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    shutil.copytree(trunk, scratch, copy_function=link_or_copy, ignore=without_locks)
    write_text(scratch / CONFIG, to_yaml(run.config))
    scratch.rename(run.folder)


def _call(module: list[str], config: Config, folder: Path) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, CONFIG)).write_text(to_yaml(config), encoding="utf-8")
        command = [sys.executable, "-P", "-m", *module, str(path), "--out", str(folder)]
        with subprocess.Popen(command, stdout=sys.stderr, env=child_environment()) as process:
            # Ctrl-C reaches the child by itself; SIGTERM is passed on. Either way it saves before it ends.
            received: list[int] = []

            def note(number: int, _: object) -> None:
                received.append(number)
                if number == signal.SIGTERM:
                    process.terminate()

            before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
            process.wait()
            for number, handler in before.items():
                signal.signal(number, handler)
    if received:
        sys.exit(128 + received[0])
    return process.returncode == 0


def _folder_for(config: Config, root: Path) -> Path:
    """The folder that holds this experiment. A new one gets the plain name, unless that is taken."""
    plain = root / config.name
    for folder in (*sorted(root.glob(f"{config.name}-{'[0-9a-f]' * 8}")), plain):
        with suppress(UserError):
            stored, untested = read_config(folder / CONFIG), ("data.test",)  # The test file shapes no weight.
            if _identity(stored, untested) == _identity(keeping(config, stored), untested):
                return folder
    return root / f"{config.name}-{_identity(config)}" if plain.exists() else plain


def _identity(config: Config, ignored: tuple[str, ...] = ()) -> str:
    settings = {
        key: value
        for key, value in flatten(config.model_dump()).items()
        if not key.startswith(NOT_THE_EXPERIMENT + ignored)
    }
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
