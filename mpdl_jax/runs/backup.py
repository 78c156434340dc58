"""A copy of a run and its results on slow, lasting storage, such as Google Drive. It has only the newest checkpoint."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.storage import replacing
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import EMBEDDINGS, MANIFEST, RunFolder
from mpdl_jax.runs.lock import check_folder
from mpdl_jax.runs.results import EARLIER, PARTS, copy_results, has_results, keep_results, same_results
from mpdl_jax.runs.sameness import as_resumed, experiment_differences, refuse
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG
from mpdl_jax.terminal import err, printable, warn


def restore(backup: Path, folder: Path, config: Config) -> None:
    """Brings the run back if it is gone from `folder`, and refuses a backup that holds something else."""
    check_folder(backup, option="--backup")
    if backup.resolve().is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(backup.resolve()):
        raise UserError("--backup names the run folder itself, or one inside or around it. Choose another folder.")
    copies, own = Checkpoints(backup / "checkpoints"), Checkpoints(folder / "checkpoints")
    if not (copies.steps() or has_results(backup)):
        return
    copy = RunFolder.open(backup)
    if copies.steps() and not folder.exists():
        as_resumed(copy, config, "--backup")
        err.print(printable(f"Copying the run back from {backup}."))
        scratch = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.copytree(backup, scratch).rename(folder)
        return
    without_weights = (folder / CONFIG).is_file() and not copies.steps()  # They were deleted to free space.
    if own.steps() or without_weights:
        refuse(copy, experiment_differences(copy, RunFolder.open(folder)), "--backup")
    step = max(copies.steps(), default=0)
    other_weights = step in copies.steps() and own.fingerprint(step) not in (None, copies.fingerprint(step))
    if (max(own.steps(), default=-1) < step and not without_weights) or other_weights:
        raise UserError(f"{backup} holds another run than {folder}, or a later step. Move one of the two away.")


def back_up(folder: Path, backup: Path) -> bool:
    """Returns whether it worked. A failure is a warning, since the run itself is safe."""
    source, target = Checkpoints(folder / "checkpoints"), Checkpoints(backup / "checkpoints")
    try:
        backup.mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.glob("[!.]*"), key=lambda path: path.name != MANIFEST):
            if path.is_file() and path.name not in PARTS and not (path.name == EMBEDDINGS and target.steps()):
                with replacing(backup / path.name) as scratch:
                    shutil.copyfile(path, scratch)
        for step in set(source.steps()[-1:]) - set(target.steps()):
            _copy_whole(source.folder / str(step), target.folder / str(step), "partial")
            target.prune(keep=1)
        for earlier in (folder / EARLIER).glob("[!.]*"):
            if earlier.is_dir() and not (backup / EARLIER / earlier.name).exists():
                _copy_whole(earlier, backup / EARLIER / earlier.name, ".partial")
        if not same_results(folder, backup):
            keep_results(backup)
        copy_results(folder, backup)
    except OSError as error:
        warn(f"Cannot copy the run to {backup} ({str(error)[:200]}). Its last checkpoint there is untouched.")
        return False
    return True


@contextmanager
def backed_up_after(folder: Path, backup: Path | None) -> Iterator[None]:
    """For a command's last step. Here a failed copy is an error, since no later one will make up for it."""
    try:
        yield
    finally:
        copied = backup is None or back_up(folder, backup)
    if not copied:
        raise UserError(f"{folder} is whole, but its backup is not. Mend that, and run the same command again.")


def _copy_whole(source: Path, target: Path, scratch_name: str) -> None:
    shutil.rmtree(target.with_name(scratch_name), ignore_errors=True)
    shutil.copytree(source, target.with_name(scratch_name)).rename(target)
