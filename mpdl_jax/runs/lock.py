"""Taking a folder to write in: it must be a run or empty, free, closed, and on a disk with room."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from data_pipeline.errors import UserError
from data_pipeline.storage import is_stray
from mpdl_jax.runs.folder import MANIFEST, STYLES, TEACHER, TEACHER_ANSWERS, read_manifest

LOCK, RESULTS_LOCK = ".lock", ".lock-results"
LEASE_SECONDS = 20
without_locks = shutil.ignore_patterns(f"{LOCK}*")  # For a copy of a run.


def check_folder(folder: Path, marker: str = MANIFEST, option: str = "--out") -> None:
    if (folder / MANIFEST).exists():
        read_manifest(folder)
    if (
        folder.exists()
        and not (folder / marker).exists()
        and (not folder.is_dir() or not all(map(_is_leftover, folder.iterdir())))
    ):
        raise UserError(f"{folder} exists and is not a run, so it is left alone. Choose another {option}.")
    refuse_links(folder)


def refuse_links(folder: Path) -> None:
    for parent, folders, files in os.walk(folder):
        if link := next((path for name in folders + files if (path := Path(parent, name)).is_symlink()), None):
            raise UserError(f"{link} is a link, and a run writes only inside its folder. Replace it by a copy.")


@contextmanager
def claimed(folder: Path, marker: str = MANIFEST) -> Iterator[None]:
    check_folder(folder, marker)
    with exclusive(folder, "--out"):
        yield


@contextmanager
def exclusive(folder: Path, option: str) -> Iterator[None]:
    """A second process is refused."""
    with writing_in(folder, option):
        try:
            lock = _acquire(folder / LOCK, waits=False)
        except Timeout:
            raise UserError(
                f"Another process is working in {folder}. Wait for it, or choose another {option}."
            ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def writing_in(folder: Path, option: str) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Choose another {option}.") from error


@contextmanager
def in_turn(path: Path) -> Iterator[None]:
    """A second process waits."""
    lock = _acquire(path, waits=True)
    try:
        yield
    finally:
        lock.release()


def results_lock(run: Path) -> AbstractContextManager[None]:
    """A run may be scored while it trains, and by several commands at once."""
    return in_turn(run / RESULTS_LOCK)


def require_space(folder: Path, needed_bytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed_bytes:
        raise UserError(
            f"The checkpoints need {needed_bytes / 1e6:,.0f} MB more, and {folder} has {free / 1e6:,.0f} MB free. "
            "Free some space, choose another --out, or --set machine.keep_checkpoints=1 and machine.keep_best=false."
        )


def _acquire(path: Path, waits: bool) -> BaseFileLock:
    """The kernel's lock ends with its process. Where a file system has none, a lease ends when it is not renewed."""
    try:
        (lock := FileLock(path, fallback_to_soft=False)).acquire(timeout=-1 if waits else 0)
    except Timeout:
        raise
    except (OSError, NotImplementedError):
        lease = SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=LEASE_SECONDS)
        lease.acquire(timeout=-1 if waits else 1.2 * LEASE_SECONDS)
        return lease
    return lock


def _is_leftover(path: Path) -> bool:
    """Of a file manager, or of a run that was killed before it had a manifest."""
    is_scratch = path.name[0] == "." and path.name.endswith((MANIFEST, TEACHER))
    is_teachers = path.name.startswith(("teacher", STYLES)) and path.with_name(TEACHER_ANSWERS).is_file()
    return is_stray(path.name) or path.name.startswith(LOCK) or is_scratch or is_teachers
