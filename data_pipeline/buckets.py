"""Files at gs:// and s3:// addresses. Commands work on a copy in the cache, which is kept in step with the bucket.

A bucket has no rename, so a checkpoint counts only once its checksums are there, and they are sent last.
It has no lock either, so the last job to start training leaves its mark, and any earlier one stops at its next save.
"""

import hashlib
import json
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any, Self

from filelock import FileLock

from data_pipeline.errors import UserError
from data_pipeline.storage import cache_folder, local_path, read_json, replacing, write_text

EXTRAS = {"gs": "gcsfs", "s3": "s3fs"}
PATIENCE_SECONDS, RETRY_SECONDS, AT_ONCE = 300.0, 3, 8
INDEX, WRITER = ".index.json", ".writer"
RUN_FILES = {"run.json", "config.yaml", "teacher-answers.jsonl", ""}  # The last is an address that is one file.
_ADDRESS = re.compile(r"(gs|s3):/+([^/].*?)/*")  # A `Path` has lost the second slash.
_CHECKPOINT = re.compile(r"checkpoints/[^/]+/")
_COMMIT = re.compile(r"checkpoints/\d+/checksums\.json")
# The address, the mark last seen there, and each file's [version there, size, time] when last in step.
Index = dict[str, Any]

_marks: dict[Path, str] = {}  # That this process has left, by its copy.


class OutOfReach(UserError):
    pass


def address_of(given: str | Path) -> str | None:
    return f"{found[1]}://{found[2]}" if (found := _ADDRESS.fullmatch(str(given))) else None


def absolute(given: str | Path, option: str) -> str:
    return address_of(given) or str(local_path(given, option).absolute())


def folder_for(given: str | Path, option: str) -> Path:
    """A path on this machine. For an address, it is an up-to-date copy of that folder or file."""
    if not (address := address_of(given)):
        return local_path(given, option)
    home = cache_folder("buckets").resolve() / hashlib.sha256(address.encode()).hexdigest()[:16]
    home.mkdir(0o700, exist_ok=True)
    mirror = Mirror(address, home / (address.rpartition("/")[2].lstrip(".") or "run"))
    mirror.download(only_a_run=option != "a corpus")
    return mirror.folder


def exists(given: str) -> bool:
    """It downloads nothing."""
    if not (address := address_of(given)):
        return local_path(given, "--backup").exists()
    return _patiently(address, lambda: _file_system(address).exists(address), None)


def upload(folder: Path, take_over: bool = False, give_up: Event | None = None) -> None:
    """If `folder` is the copy of one in a bucket."""
    if mirror := Mirror.of(folder):
        mirror.upload(take_over, give_up)


def try_place(given: str) -> None:
    """Writes, reads and deletes one small file there."""
    import fsspec

    address = address_of(given)
    files = _file_system(address) if address else fsspec.filesystem("file", auto_mkdir=True)
    name = f"{address or local_path(given, '--out').absolute()}/.check-{uuid.uuid4().hex}"

    def round_trip() -> None:
        files.pipe_file(name, b"mpdl")
        found = files.cat_file(name)
        files.rm_file(name)
        if found != b"mpdl":
            raise OSError("it gave back other bytes")

    (at_once := Event()).set()
    _patiently(given, round_trip, at_once)


@dataclass(frozen=True)
class Mirror:
    address: str
    folder: Path

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        folder = folder.resolve()
        is_ours = (folder.parent / INDEX).is_file() and folder.parent.parent == cache_folder("buckets").resolve()
        return cls(read_json(folder.parent / INDEX)["address"], folder) if is_ours else None

    def download(self, only_a_run: bool = True) -> None:
        _patiently(self.address, lambda: self._download(only_a_run), None)

    def upload(self, take_over: bool, give_up: Event | None) -> None:
        _patiently(self.address, lambda: self._upload(take_over), give_up)

    def _download(self, only_a_run: bool) -> None:
        """What was changed here and not yet sent stays, unless another job has taken over since."""
        with self._index() as (files, index):
            there, known, here = _whole(self._versions(files)), index["files"], self._stamps()
            unsent = set(_changed(here, known))
            if only_a_run and there and RUN_FILES.isdisjoint(there):
                raise UserError(f"{self.address} holds files, and is not a run. Name a run, or a new place inside it.")
            if (writer := self._writer(files)) != index["writer"]:
                if unsent:
                    kept = self.folder.rename(self.folder.with_name(f"unsent-{uuid.uuid4().hex[:8]}"))
                    print(
                        f"Another job has taken over {self.address}. What was not sent is in {kept}.", file=sys.stderr
                    )
                    here, unsent = {}, set()
                index["writer"] = writer
                _marks.pop(self.folder, None)
                for name in known.keys() - here.keys():
                    del known[name]
            for name in sorted(known.keys() - there.keys() - unsent, key=_is_no_commit):
                (self.folder / name).unlink(missing_ok=True)
                with suppress(OSError):
                    for parent in (self.folder / name).parents:
                        parent.rmdir()  # Only an empty one goes.
                del known[name]

            def fetch(name: str) -> None:
                (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as scratch:
                    files.get_file(self._at(name), str(scratch))
                known[name] = [there[name], *_stamp(path)]

            _commits_last(fetch, [n for n in there.keys() - unsent if there[n] != known.get(n, [None])[0]])

    def _upload(self, take_over: bool) -> None:
        with self._index() as (files, index):
            known, here = index["files"], self._stamps()
            changed = _changed(here, known)
            if not (take_over or changed or known.keys() - here.keys()):
                return
            if take_over:
                files.pipe_file(self._at(WRITER), (mark := uuid.uuid4().hex).encode())
                index["writer"] = _marks[self.folder] = mark
            elif _marks.get(self.folder, index["writer"]) != self._writer(files):
                raise UserError(
                    f"Another job has taken over {self.address}, so this one stops. Its files are in {self.folder}."
                )

            def send(name: str) -> None:
                if _CHECKPOINT.match(name):
                    files.put_file(str(self.folder / name), self._at(name))
                else:  # A log grows meanwhile, and some stores put a broken-off upload in the place of the whole file.
                    files.pipe_file(scratch := self._at(f".sending/{name}"), (self.folder / name).read_bytes())
                    files.cp_file(scratch, self._at(name))
                    files.rm_file(scratch)
                known[name] = [_version(files.info(self._at(name))), *here[name]]

            _commits_last(send, sorted(changed, key=lambda name: name not in RUN_FILES))
            there = self._versions(files)
            cut_off = there.keys() - _whole(there).keys() if self.folder in _marks else set()
            for name in sorted((known.keys() | cut_off) - here.keys(), key=_is_no_commit):
                if name in there:
                    files.rm_file(self._at(name))
                known.pop(name, None)

    @contextmanager
    def _index(self) -> Iterator[tuple[Any, Index]]:
        path, files = self.folder.with_name(INDEX), _file_system(self.address)
        with FileLock(path.with_name(".lock")):
            index = read_json(path) if path.is_file() else {"address": self.address, "writer": None, "files": {}}
            try:
                yield files, index
            finally:
                write_text(path, json.dumps(index))

    def _at(self, name: str) -> str:
        return f"{self.address}/{name}" if name else self.address

    def _writer(self, files: Any) -> str | None:
        try:
            return files.cat_file(self._at(WRITER)).decode()
        except FileNotFoundError:
            return None

    def _versions(self, files: Any) -> dict[str, str]:
        """By name. Where the address is one file, its name is empty."""
        root, listed = self.address.partition("://")[2], files.find(self.address, detail=True)
        return {
            name: _version(about)
            for path, about in listed.items()
            if (path == root or path.startswith(f"{root}/")) and not path.endswith("/") and about["type"] == "file"
            if not _is_hidden(name := path.removeprefix(root).lstrip("/"))
        }

    def _stamps(self) -> dict[str, list[int]]:
        paths = {path.relative_to(self.folder).as_posix(): path for path in self.folder.rglob("*")} | {"": self.folder}
        return _whole({name: _stamp(path) for name, path in paths.items() if not _is_hidden(name) and path.is_file()})


def _file_system(address: str) -> Any:
    import fsspec

    scheme = address.partition(":")[0]
    try:
        return fsspec.filesystem(scheme, use_listings_cache=False)
    except ImportError:
        advice = f"Run `MPDL_EXTRAS={scheme} ./run.sh setup`, or `pip install {EXTRAS[scheme]}`"
        raise UserError(f"{scheme}:// needs the package {EXTRAS[scheme]}. {advice}.") from None


def _patiently(address: str, work: Callable[[], Any], give_up: Event | None) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return work()
        except UserError:
            raise
        except Exception as error:  # Each store's client has its own kinds.
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            is_lasting = isinstance(error, PermissionError | FileNotFoundError) or "redentials" in cause
            if is_lasting or time.monotonic() > deadline or (give_up or Event()).wait(RETRY_SECONDS):
                advice = "Check that it exists, and your credentials" if is_lasting else "Check the network"
                raise OutOfReach(f"Cannot use {address} ({cause}). {advice}, and run the command again.") from error


def _commits_last(copy: Callable[[str], None], names: list[str]) -> None:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(copy, filter(_is_no_commit, names)))
    for name in filter(_COMMIT.fullmatch, names):
        copy(name)


def _whole(files: dict[str, Any]) -> dict[str, Any]:
    """Without the files of checkpoints that are unfinished."""
    done = {name.removesuffix("checksums.json") for name in filter(_COMMIT.fullmatch, files)}
    return {name: value for name, value in files.items() if not (step := _CHECKPOINT.match(name)) or step[0] in done}


def _is_no_commit(name: str) -> bool:
    return not _COMMIT.fullmatch(name)


def _is_hidden(name: str) -> bool:
    """Locks and scratch files are, and so is any name that leads out of the folder."""
    return "/." in f"/{name}"


def _version(about: dict[str, Any]) -> str:
    return str(about.get("ETag") or about.get("generation"))


def _changed(here: dict[str, list[int]], known: dict[str, list[Any]]) -> list[str]:
    """The files written here since they were last in step with the bucket."""
    return [name for name, stamp in here.items() if stamp != known.get(name, [None])[1:]]


def _stamp(path: Path) -> list[int]:
    found = path.stat()
    return [found.st_size, found.st_mtime_ns]
