"""Zip files, within limits on what they unpack to."""

import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from data_pipeline import limits
from data_pipeline.errors import UserError
from data_pipeline.files import open_file

MAGIC = b"PK\3\4"
_SIGNS = {"word/document.xml": ".docx", "META-INF/container.xml": ".epub", "[Content_Types].xml": ".xlsx"}


def archive_kind(path: Path) -> str | None:
    """The suffix that its content calls for. None if it is no zip file."""
    with open_file(path) as file:
        if file.read(len(MAGIC)) != MAGIC or not (
            path.suffix.lower() in (".zip", *_SIGNS.values()) or zipfile.is_zipfile(file)
        ):
            return None
    with _opened(path) as archive:
        names = set(archive.namelist())
        kind = next((kind for name, kind in _SIGNS.items() if name in names), ".zip")
        if kind != ".zip":
            _check_sizes(path, archive.infolist())
        return kind


@contextmanager
def unpacked(path: Path, wanted: Callable[[Path], bool]) -> Iterator[tuple[Path, list[str]]]:
    """A scratch folder with the files that are `wanted`, and the names of the others."""
    with tempfile.TemporaryDirectory() as scratch:
        with _opened(path) as archive:
            members = {member: wanted(Path(member.filename)) for member in archive.infolist() if not member.is_dir()}
            _check_sizes(path, chosen := [member for member, is_wanted in members.items() if is_wanted])
            archive.extractall(scratch, chosen)  # It keeps each inside the folder, and makes no link.
        yield Path(scratch), [member.filename for member, is_wanted in members.items() if not is_wanted]


def _check_sizes(path: Path, members: list[zipfile.ZipInfo]) -> None:
    """The library reads no more of a member than its declared size."""
    most = limits.most_unpacked(path.stat().st_size)
    if sum(member.file_size for member in members) > most or len(members) > limits.MAX_ARCHIVE_FILES:
        raise UserError(
            f"{path} unpacks to more than {most // 2**20:,} MiB or {limits.MAX_ARCHIVE_FILES:,} files. "
            "Unpack it and use a part of it."
        )


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError, OverflowError) as error:
        raise UserError(f"Cannot unpack {path} ({str(error)[:120]}). Unpack it yourself, or copy it again.") from error
