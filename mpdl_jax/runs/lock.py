"""Taking a folder to write in: it must be a run or empty, free, closed, and on a disk with room."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from data_pipeline.errors import UserError
from mpdl_jax.runs.folder import MANIFEST, read_manifest
from mpdl_jax.terminal import warn

LOCK = ".lock"


def check_folder(folder: Path, marker: str = MANIFEST, option: str = "--out") -> None:
    if (folder / MANIFEST).exists():
        read_manifest(folder)
    if (
        folder.exists()
        and not (folder / marker).exists()
        and (not folder.is_dir() or not all(map(_is_leftover, folder.iterdir())))
    ):
        raise UserError(f"{folder} exists and is not a run, so it is left alone. Choose another {option}.")
    for parent, folders, files in os.walk(folder):
        if link := next((path for name in folders + files if (path := Path(parent, name)).is_symlink()), None):
            raise UserError(f"{link} is a link, and a run writes only inside its folder. Replace it by a copy.")


@contextmanager
def claimed(folder: Path, marker: str = MANIFEST) -> Iterator[None]:
    """The kernel holds the lock, so it ends with the process, however that ends."""
    check_folder(folder, marker)
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LOCK).touch()
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Choose another --out.") from error
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another process is working in {folder}. Wait for it, or choose another --out.") from None
    except (OSError, NotImplementedError):
        warn(f"The file system of {folder} has no locks. Make sure that no second process trains there.")
    try:
        yield
    finally:
        lock.release()


def require_space(folder: Path, needed_bytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed_bytes:
        raise UserError(
            f"The checkpoints need {needed_bytes / 1e6:,.0f} MB more, and {folder} has {free / 1e6:,.0f} MB free. "
            "Free some space, choose another --out, or --set machine.keep_checkpoints=1 and machine.keep_best=false."
        )


def _is_leftover(path: Path) -> bool:
    """Of a run that was killed before it had a manifest."""
    return path.name == LOCK or (path.name.startswith(".") and path.name.endswith(f".{MANIFEST}"))
