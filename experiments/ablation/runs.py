"""The runs of a sweep: where each lives, what is left of it, and the work that several share."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from data_pipeline.buckets import exists
from data_pipeline.errors import UserError
from data_pipeline.storage import new_folder, write_text
from experiments.ablation.grid import settings_at
from experiments.ablation.studies import LORA, NO_EXTENSION, NO_RERANK, PROMPTED, Point, System
from experiments.environment import child_environment
from mpdl_jax.runs.best import keep_newest_and_best
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import MANIFEST, TEACHER_ANSWERS, RunFolder, read_config
from mpdl_jax.runs.lock import in_turn, without_locks
from mpdl_jax.runs.results import Result
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG, Flat, flatten, read_settings, to_yaml, with_overrides
from mpdl_jax.settings.variants import WITHOUT_ADDITIONS, variant_settings
from mpdl_jax.terminal import err, printable, warn

NOT_THE_EXPERIMENT = ("name", "machine.", "generation.", "evaluation.")
ONLY_AFTER_THE_FREEZE = (
    "training.steps",
    *(f"method.{start}" for start in ("use_d", "dual", "pseudo_", "re", "discriminator_pretrain")),
)
SFUSION = "sfusion"
PLAIN_LORA, LORA_RANK = Path(__file__).with_name("plain_lora.py"), 16
NO_TEACHER = WITHOUT_ADDITIONS["no-teacher"]  # A typed teacher is for the other rows.


@dataclass(frozen=True)
class Run:
    system: System
    config: Config
    folder: Path
    extension: Path | None = None
    backups: str | None = None  # The folder or address that has a copy of each run.

    def __str__(self) -> str:
        return f"{self.folder} as {self.system.name}" if self.only_scores else str(self.folder)

    @property
    def is_sfusion(self) -> bool:
        return SFUSION in self.system.variants

    @property
    def only_scores(self) -> bool:
        """Then its folder is another run's."""
        return self.system != self.system.trained

    @property
    def backup(self) -> str | None:
        return f"{self.backups}/{self.folder.name}" if self.backups and not self.is_sfusion else None

    @property
    def has_begun(self) -> bool:
        return self.folder.exists() or bool(self.backup and exists(f"{self.backup}/{MANIFEST}"))

    def scored_on(self, split: str) -> "Run":
        return replace(self, config=with_overrides(self.config, {"evaluation.split": split}))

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
    full_at: Callable[[Point], Config],
    typed: Flat,
    systems: Sequence[System],
    seeds: int,
    root: Path,
    extension: Path | None = None,
    backups: str | None = None,
) -> list[Run]:
    """`full_at` gives the full model's config at a point of the grid. What was `typed` beats a variant."""
    runs = []
    for turn, system in product(range(seeds), dict.fromkeys(one.trained for one in systems)):
        full, given = full_at(system.settings), typed | settings_at(system.settings)
        seed, own_file = full.seed + turn, None if {LORA, NO_EXTENSION, SFUSION} & {*system.variants} else extension
        parts = [full.name, own_file and re.sub(r"\W", "_", own_file.stem), system.suffix, seed and f"seed{seed}"]
        name = "-".join(map(str, filter(None, parts)))
        sizes = {"data.transfer_size": system.transfer_size, "data.dialogue_size": system.dialogue_size}
        own = {"name": name, "seed": seed} | {key: size for key, size in sizes.items() if size}
        wanted = {key: value for one in system.variants for key, value in _settings_of(one, full).items()}
        if beaten := [key for key, value in wanted.items() if given.get(key, value) != value and key not in NO_TEACHER]:
            warn(f"{name} has the typed {', '.join(beaten)}, not the variant's.")
        config = with_overrides(full, {key: value for key, value in wanted.items() if key not in beaten} | own)
        own_file = PLAIN_LORA if LORA in system.variants else own_file
        runs.append(Run(system, config, _folder_for(config, root), own_file, backups))
    return runs


def _settings_of(variant: str, full: Config) -> Flat:
    if variant == LORA:  # Its backward tower learns no dialogue, so the reranker cannot ask it.
        return {"model.adapter_rank": full.model.adapter_rank or LORA_RANK, "generation.rerank_backward": False}
    return {} if variant in (SFUSION, NO_EXTENSION) else variant_settings(variant, full)


def rescorings(runs: Sequence[Run], systems: Sequence[System], prompts: Flat) -> list[Run]:
    """For those of `systems` that differ from a planned run only in how it is scored."""
    changes = {PROMPTED: prompts | {"generation.prompted": True}, NO_RERANK: {"generation.rerank": 1}}

    def config(run: Run, system: System) -> Config:
        own = {key: value for name in system.variants for key, value in changes.get(name, {}).items()}
        return with_overrides(run.config, own | settings_at(tuple({*system.settings} - {*run.system.settings})))

    return [
        replace(run, system=system, config=config(run, system))
        for run in runs
        for system in systems
        if system != system.trained == run.system
    ]


def sharing_the_freeze(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups of runs that have not begun, and that are identical up to the freeze step."""
    groups = defaultdict(list)
    for run in runs:
        if (
            not (run.has_begun or run.is_sfusion or run.extension)  # An own algorithm may read any setting.
            and 0 < run.config.method.freeze_steps < run.config.training.steps
        ):
            groups[_identity(run.config, ONLY_AFTER_THE_FREEZE), run.config.method.dual == "inverse"].append(run)
    return [group for group in groups.values() if len(group) > 1]


def execute(run: Run, everything: Sequence[Run], scored: bool) -> bool:
    """In a process of its own, so that a failure loses no other run. Returns whether it succeeded."""
    if not _share_freeze(run, everything):
        return False
    if not run.has_begun:
        _share_answers(run.config, run.folder, everything)
    trains = run.done_steps < run.config.training.steps
    module = (
        ["experiments.sfusion"] if run.is_sfusion else ["mpdl_jax", "train", *(["--no-eval"] if not scored else [])]
    )
    module += [f"--{name}={value}" for name, value in (("extend", run.extension), ("backup", run.backup)) if value]
    succeeded = _call(module, run.config, run.folder)
    if succeeded and trains and not run.is_sfusion:  # A run that someone else finished stays as it is.
        keep_newest_and_best(RunFolder.open(run.folder))
        run.checkpoints.drop_optimizer()
        err.print(printable(f"{run.folder} keeps only its last and its best weights, without the optimizer's state."))
    return succeeded


def _share_answers(config: Config, folder: Path, everything: Sequence[Run]) -> None:
    """So that the teacher is not asked what another run of the sweep has asked it."""
    saved = [path for run in everything if (path := run.folder / TEACHER_ANSWERS).is_file()]
    if config.has_teacher and saved and not folder.exists():
        lots = dict.fromkeys(line for path in saved for line in path.read_text(encoding="utf-8").split("\n")[:-1])
        with new_folder(folder) as scratch:
            scratch.mkdir()
            write_text(scratch / TEACHER_ANSWERS, "".join(f"{line}\n" for line in lots))


def _share_freeze(run: Run, everything: Sequence[Run]) -> bool:
    group = next((group for group in sharing_the_freeze(everything) if run in group), None)
    if group is None:
        return True
    trunk = _trunk_for(run)
    trunk.parent.mkdir(parents=True, exist_ok=True)
    with in_turn(trunk.with_name(f".{trunk.name}.lock")):  # Another task of a job array may be doing this.
        if run.folder.exists():
            return True
        err.print(
            printable(f"Training the freeze stage once, for {', '.join(member.folder.name for member in group)}.")
        )
        config = with_overrides(run.config, {"training.steps": run.config.method.freeze_steps, "machine.wandb": None})
        if (trunk / CONFIG).is_file():  # Another member may have begun it.
            config = with_overrides(config, read_settings(trunk / CONFIG))
        _share_answers(config, trunk, everything)
        if not _call(["mpdl_jax", "train", "--no-eval"], config, trunk):
            return False
        keep_newest_and_best(RunFolder.open(trunk))
        for member in (member for member in group if not member.folder.exists()):
            _fork(trunk, member)
        shutil.rmtree(trunk)
    return True


def _trunk_for(run: Run) -> Path:
    """One that has begun is found by its config, since a release that adds a setting changes every identity."""
    wanted = _identity(run.config, ONLY_AFTER_THE_FREEZE)
    for path in sorted(run.folder.parent.glob(f"freeze-*/{CONFIG}")):
        with suppress(UserError):
            if _identity(read_config(path), ONLY_AFTER_THE_FREEZE) == wanted:
                return path.parent
    return run.folder.with_name(f"freeze-{wanted}")


def _fork(trunk: Path, run: Run) -> None:
    def link_or_copy(source: str, target: str) -> None:
        try:  # Checkpoint files never change, so they can be shared.
            os.link(source, target) if trunk / "checkpoints" in Path(source).parents else shutil.copy(source, target)
        except OSError:
            shutil.copy(source, target)

    with new_folder(run.folder) as scratch:
        shutil.copytree(trunk, scratch, copy_function=link_or_copy, ignore=without_locks)
        write_text(scratch / CONFIG, to_yaml(run.config))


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


def same_experiment(first: Config, second: Config) -> bool:
    return _identity(first, ("data.test",)) == _identity(second, ("data.test",))  # The test file shapes no weight.


def _folder_for(config: Config, root: Path) -> Path:
    """The folder whose stored config is this experiment. A new one gets the plain name, unless that is taken."""
    plain = root / config.name
    for folder in (*sorted(root.glob(f"{config.name}-{'[0-9a-f]' * 8}")), plain):
        with suppress(UserError):
            if same_experiment(read_config(folder / CONFIG), config):
                return folder
    return root / f"{config.name}-{_identity(config)}" if plain.exists() and not _is_only_taught(plain) else plain


def _is_only_taught(folder: Path) -> bool:
    """It was stopped while its teacher wrote."""
    return (folder / TEACHER_ANSWERS).is_file() and not (folder / CONFIG).exists()


def _identity(config: Config, ignored: tuple[str, ...] = ()) -> str:
    settings = {
        key: value
        for key, value in flatten(config.model_dump()).items()
        if not key.startswith(NOT_THE_EXPERIMENT + ignored)
    }
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
