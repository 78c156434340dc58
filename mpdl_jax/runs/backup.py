"""A copy of a run on slow, lasting storage, such as Google Drive. Only what is whole is copied, in either direction."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from data_pipeline.buckets import upload
from data_pipeline.errors import UserError
from data_pipeline.in_memory import RECORDS
from data_pipeline.storage import is_stray, new_folder, replacing
from mpdl_jax.runs.checkpoints import Checkpoints, Condition
from mpdl_jax.runs.folder import (
    FIXED_FILES,
    MANIFEST,
    METRICS,
    PSEUDO,
    STYLES,
    TEACHER,
    RunFolder,
    read_config,
    read_json,
    read_manifest,
)
from mpdl_jax.runs.lock import check_folder, claimed, exclusive, refuse_links, results_lock, without_locks
from mpdl_jax.runs.migration import FORMAT
from mpdl_jax.runs.results import EARLIER, PARTS, copy_results, has_results, keep_results, same_results
from mpdl_jax.runs.sameness import as_resumed, experiment_differences, refuse
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG
from mpdl_jax.terminal import err, printable, warn

KEPT = 2  # Drive deletes at once and uploads later, so the one before must stay until the next is made.


@contextmanager
def claimed_backup(backup: Path | None, folder: Path, config: Config) -> Iterator[None]:
    """For a whole command. It refuses a backup that holds something else, and brings back what the run has lost."""
    with ExitStack() as stack:
        if backup:
            if backup.resolve().is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(backup.resolve()):
                raise UserError(
                    "--backup names the run folder itself, or one inside or around it. Choose another folder."
                )
            refuse_links(backup) if _shares_weights(folder, backup) else check_folder(backup, option="--backup")
            stack.enter_context(exclusive(backup, "--backup"))
            _restore(backup, folder, config)
            upload(backup, take_over=True)
        yield


def back_up(folder: Path, backup: Path) -> bool:
    """Returns whether it worked. A failure is a warning, since the run itself is safe."""
    try:
        if _holds_a_run(backup) or (backup / CONFIG).exists():  # A lock does not reach another machine through Drive.
            _require_own(backup, folder)
        _copy_files(RunFolder.open(folder), backup)
        _copy_checkpoints(Checkpoints.of(folder), Checkpoints.of(backup))
        with results_lock(folder):
            _copy_results(folder, backup)
    except (OSError, UserError) as error:
        warn(f"Cannot copy the run to {backup} ({str(error)[:400]}). Its last checkpoint there is untouched.")
        return False
    return True


@contextmanager
def backed_up_after(folder: Path, backup: Path | None) -> Iterator[None]:
    """For a command's last step. Here a failed copy is an error, since no later one will make up for it."""
    try:
        yield
    finally:
        copied = backup is None or back_up(folder, backup)
        for each in filter(None, (folder, backup)):
            upload(each)
    if not copied:
        raise UserError(f"{folder} is whole, but its backup is not. Mend that, and run the same command again.")


def _restore(backup: Path, folder: Path, config: Config) -> None:
    if not _holds_a_run(backup):
        (backup / CONFIG).unlink(missing_ok=True)  # Of a first copy that was cut off.
    elif Checkpoints.of(backup).steps() and not folder.exists():
        as_resumed(RunFolder.open(backup), config, "--backup")
        err.print(printable(f"Copying the run back from {backup}."))
        _copy_whole(backup, folder)
    else:
        repair_settings(folder, backup)
        _require_own(backup, folder, may_lack_steps=not Checkpoints.of(folder).steps() and _same_log(folder, backup))
        _repair(folder, backup)


def _same_log(folder: Path, backup: Path) -> bool:
    """Losses to the last digit show that two folders hold one run, where no weights are left to show it."""
    own, copy = (path.read_bytes() if path.is_file() else b"" for path in (folder / METRICS, backup / METRICS))
    return bool(copy) and own.startswith(copy)


def repair_settings(folder: Path, backup: Path) -> None:
    with suppress(UserError):
        if read_json(folder / MANIFEST).get("format") in range(FORMAT + 1, 1000):  # A later release's is not damaged.
            return
    for name, read in ((MANIFEST, read_manifest), (CONFIG, lambda run: read_config(run / CONFIG))):
        try:
            read(folder)
        except UserError:
            if _shares_weights(folder, backup):
                read(backup)
                with suppress(FileNotFoundError):
                    (folder / name).replace(folder / f"{name}.damaged")
                warn(f"{folder / name} cannot be read, so the copy from {backup} takes its place.")
                _copy_file(backup / name, folder / name)


def _holds_a_run(backup: Path) -> bool:
    return bool(Checkpoints.of(backup).steps()) or any(backup.glob("checkpoints/damaged-*")) or has_results(backup)


def _shares_weights(folder: Path, backup: Path) -> bool:
    own, copies = Checkpoints.of(folder), Checkpoints.of(backup)
    return any((found := own.fingerprint(step)) and found == copies.fingerprint(step) for step in copies.steps())


def _require_own(backup: Path, folder: Path, may_lack_steps: bool = False) -> None:
    own, copies = Checkpoints.of(folder), Checkpoints.of(backup)
    try:
        copy = RunFolder.open(backup)
    except UserError:
        if not _shares_weights(folder, backup):
            raise
        warn(f"The settings in {backup} are damaged. Its weights are this run's, so it gets this run's settings.")
    else:
        if (folder / CONFIG).is_file():
            refuse(copy, experiment_differences(copy, RunFolder.open(folder)), "--backup")
    newest = max(own.steps(), default=-1)
    later = any(step > newest and copies.condition(step) for step in copies.steps())
    other = any(
        own.fingerprint(step) != copies.fingerprint(step) and own.condition(step) and copies.condition(step)
        for step in set(own.steps()) & set(copies.steps())
    )
    if (later and not may_lack_steps) or other or not (folder / CONFIG).is_file():
        raise UserError(f"{backup} holds another run than {folder}, or a later step. Move one of the two away.")


def _repair(folder: Path, backup: Path) -> None:
    run, own, copies = RunFolder.open(folder), Checkpoints.of(folder), Checkpoints.of(backup)
    wanted = Condition.WHOLE if own.has_optimizer() else Condition.WEIGHTS_ONLY
    conditions = {step: own.condition(step) for step in own.steps()}
    newest = max((step for step, condition in conditions.items() if condition >= wanted), default=-1)
    steps = [
        step
        for step in copies.steps()
        if (step in conditions or step > newest)
        and (found := conditions.get(step, Condition.DAMAGED)) < wanted
        and copies.condition(step) > found
    ]
    names = [name for name in FIXED_FILES if not run.is_intact(name) and run.at(backup).is_intact(name)]
    names += [TEACHER] * (not (folder / TEACHER).exists() and (backup / TEACHER).is_file())
    if steps or names:
        with claimed(folder):
            for step in steps:
                warn(f"Step {step} in {folder} is damaged or gone, so it is copied back from {backup}.")
                own.copy_from(copies, step)
            for name in names:
                warn(f"{folder / name} is damaged or gone, so it is copied back from {backup}.")
                _copy_file(backup / name, folder / name)


def _copy_files(run: RunFolder, backup: Path) -> None:
    """The manifest comes first, since it marks the folder as a run."""
    backup.mkdir(parents=True, exist_ok=True)
    for path in sorted(run.path.glob("[!.]*"), key=lambda path: path.name != MANIFEST):
        if not path.is_file() or path.name in PARTS or is_stray(path.name):
            continue
        if path.name.endswith(RECORDS) and (backup / path.name).exists():
            continue
        if path.name in FIXED_FILES and (run.at(backup).is_intact(path.name) or not run.is_intact(path.name)):
            continue
        if path.name in (METRICS, PSEUDO) and (backup / path.name).exists() and not _is_whole_log(run, path.name):
            warn(f"{path} is damaged, so {backup} keeps its own.")
            continue
        _copy_file(path, backup / path.name)


def _is_whole_log(run: RunFolder, name: str) -> bool:
    try:
        last = max((int(row["step"]) for row in run.log(name)), default=0)
    except UserError:
        return False
    return name != METRICS or last >= max(Checkpoints.of(run.path).steps(), default=0)


def _copy_checkpoints(source: Checkpoints, target: Checkpoints) -> None:
    copies, chosen = {step: target.condition(step) for step in target.steps()}, 0
    for step in (step for step, condition in copies.items() if not condition):
        warn(f"The backup's checkpoint {target.folder / str(step)} is damaged, so whole ones take its place.")
    for step in reversed(source.steps()):
        if chosen < KEPT and (condition := source.condition(step)):
            chosen += 1
            if condition > copies.get(step, Condition.DAMAGED):
                target.copy_from(source, step)
                copies[step] = condition
    whole = sorted(step for step, condition in copies.items() if condition)
    if source.steps() and not whole:
        raise UserError("none of its checkpoints is whole")
    for step in copies.keys() - set(whole[-KEPT:]):
        target.remove(step) if whole and step < whole[-1] else target.set_aside(step)


def _copy_results(folder: Path, backup: Path) -> None:
    for earlier in (folder / EARLIER).glob("[!.]*"):
        if earlier.is_dir() and not (backup / EARLIER / earlier.name).exists():
            _copy_whole(earlier, backup / EARLIER / earlier.name)
    if not same_results(folder, backup):
        keep_results(backup)
    copy_results(folder, backup)
    for style in folder.glob(f"{STYLES}/[!.]*"):
        (copy := backup / STYLES / style.name).mkdir(parents=True, exist_ok=True)
        for file in filter(Path.is_file, style.glob("teacher*")):
            _copy_file(file, copy / file.name)
        _copy_results(style, copy)


def _copy_file(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)


def _copy_whole(source: Path, target: Path) -> None:
    with new_folder(target) as scratch:
        shutil.copytree(source, scratch, ignore=without_locks)
