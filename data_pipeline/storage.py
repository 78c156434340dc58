"""Where caches live, how small files are read, and how a file is replaced without ever being half written."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError

MAX_JSON_BYTES = 16 * 2**20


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


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def set_aside(paths: Sequence[Path], archive: Path, label: str) -> Path:
    """Moves files and folders into a folder in `archive` that is named by the files' content.

    They are whole there before the first of them goes, so a kill loses nothing.
    """
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()
    if not (target := archive / f"{label}-{digest[:8]}").exists():
        (scratch := archive / f".{uuid.uuid4().hex}").mkdir(parents=True)
        try:
            for path in paths:
                if path.is_dir():
                    shutil.copytree(path, scratch / path.name, symlinks=True)
                else:
                    shutil.copy2(path, scratch / path.name)
        except OSError as error:
            shutil.rmtree(scratch)
            raise UserError(
                f"Cannot keep a copy of {path} in {archive} ({str(error)[-100:]}), so nothing was replaced. "
                "Free some disk space, and run the same command again."
            ) from error
        scratch.rename(target)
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
