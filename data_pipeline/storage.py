"""Where caches live, how small files are read, and how a file is replaced without ever being half written."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from safetensors import SafetensorError

from data_pipeline.errors import UserError

MAX_JSON_BYTES = 16 * 2**20


def local_path(given: str | Path, option: str) -> Path:
    """Or `gs://bucket` would quietly be a folder named `gs:` on this disk."""
    if found := re.fullmatch(r"file:(?://(?:localhost)?)?(/(?!/).*)", str(given)):
        return Path(unquote(found[1]))
    if scheme := re.match(r"([A-Za-z][A-Za-z\d+.-]+):(?:/|$)", str(given)):
        advice = "Write three slashes" if scheme[1] == "file" else "Mount it, or use a path on this machine"
        raise UserError(f"{scheme[1]}:// starts an address that {option} cannot be. {advice}.")
    return Path(given).expanduser()


def is_stray(name: str) -> bool:
    """Whether a file manager or a cloud drive leaves files of this name."""
    return name.startswith("._") or name.lower() in (".ds_store", "desktop.ini", "thumbs.db", "icon\r", ".directory")


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    """Libraries that write large files each report a full disk in their own way."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        free = shutil.disk_usage(next(folder for folder in path.absolute().parents if folder.is_dir())).free
        raise UserError(
            f"Cannot write {path} ({getattr(error, 'strerror', None) or error}), where {free / 1e6:,.0f} MB are free. "
            "Nothing was kept of it. Free some disk space, or name another place."
        ) from error


def cache_folder(topic: str) -> Path:
    """The folder for one kind of thing that can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpdl-jax"
    folder = Path(os.environ.get("MPDL_CACHE_DIR") or default) / topic
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` on success. A link at `path` is replaced, not followed."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch path beside `path`. The folder that is made there gets that name once it is complete."""
    scratch = path.absolute().with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    scratch.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def set_aside(paths: Sequence[Path], archive: Path, label: str) -> Path:
    """Moves files and folders into a folder in `archive` that is named by the files' content.

    They are whole there before the first of them goes, so a kill loses nothing.
    """
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()
    if not (target := archive / f"{label}-{digest[:8]}").exists():
        try:
            with new_folder(target) as scratch:
                scratch.mkdir()
                for path in paths:
                    copy = partial(shutil.copytree, symlinks=True) if path.is_dir() else shutil.copy2
                    copy(path, scratch / path.name)  # type: ignore[operator]
        except OSError as error:
            raise UserError(
                f"Cannot keep a copy of {paths[0]} in {archive} ({str(error)[-100:]}), so nothing was replaced. "
                "Free some disk space, and run the same command again."
            ) from error
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return target


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES // 2**20} MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} ({error}). Copy it again.") from error
    return content
