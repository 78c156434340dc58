"""Orbax checkpoints that are whole or known not to be.

`checkpoints/<step>/` has one Orbax folder for each item, so inference loads only what it needs, and the
checksums of all their files, since Orbax does not notice a flipped bit. It gets its name once it is complete.
"""

import json
import logging
import os
import re
import shutil
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils

from data_pipeline.errors import UserError
from data_pipeline.storage import write_text
from mpdl_jax.runs.folder import FORMAT
from mpdl_jax.terminal import warn

CHECKSUMS = "checksums.json"
WEIGHTS = ("forward", "backward", "discriminators")
OPTIMIZER = "optimizer"


class Damaged(UserError):
    pass


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        names = [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []
        return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]{0,17}", name))

    def save(self, step: int, items: Mapping[str, Any], keep: int) -> None:
        """Every process calls it. The older checkpoints go only when the new one is whole."""
        partial, final = self.folder.resolve() / "partial", self.folder / str(step)
        _on_first_process(lambda: shutil.rmtree(partial, ignore_errors=True))
        try:
            for name, tree in items.items():
                _checkpointer().save(partial / name, named_arrays(tree))
            _on_first_process(lambda: self._commit(partial, final, keep))
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError.
            shutil.rmtree(partial, ignore_errors=True)
            found = re.search(r"No space left on device|File too large|Disk quota exceeded", str(error))
            raise UserError(
                f"Cannot save step {step} in {self.folder}: {found[0] if found else str(error)[:200]}.\n"
                "Earlier checkpoints are untouched. Free some disk space, and run the same command again."
            ) from error

    def newest_whole(self, items: Iterable[str]) -> int | None:
        """None if there is no checkpoint at all."""
        steps, items = self.steps(), list(items)
        for step in reversed(steps):
            try:
                for item in items:
                    self.verify(step, item)
                return step
            except Damaged as damage:
                if step == steps[0]:
                    raise
                warn(f"{damage} Using the one before it.")
        return None

    def verify(self, step: int, item: str) -> None:
        folder = self.folder / str(step)
        try:
            whole = json.loads((folder / CHECKSUMS).read_bytes())[item] == _checksums(folder / item)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            whole = False
        if not whole:
            raise Damaged(f"The checkpoint {folder} is damaged: the files of `{item}` fail their checksums.")

    def format(self, step: int) -> int:
        """Of a verified checkpoint. A resumed run can hold checkpoints of two formats."""
        number = json.loads((self.folder / str(step) / CHECKSUMS).read_bytes()).get("format", 1)
        if number not in range(1, FORMAT + 1):
            raise Damaged(f"The checkpoint {self.folder / str(step)} has an unknown format. Upgrade mpdl-jax.")
        return number

    def restore(self, step: int, item: str, layout: Any) -> Any:
        """`layout` gives shapes and shardings, which need not be those it was saved with."""
        import orbax.checkpoint as ocp

        wanted, path = named_arrays(layout), (self.folder / str(step) / item).resolve()
        try:
            how = ocp.checkpoint_utils.construct_restore_args(wanted)
            arrays = _checkpointer().restore(path, args=ocp.args.PyTreeRestore(wanted, restore_args=how))
            if any(arrays[name].shape != array.shape for name, array in wanted.items()):
                raise ValueError("its shapes are not this model's")
        except Exception as error:  # Orbax and TensorStore raise almost anything at a file they cannot read.
            raise Damaged(f"Cannot read the checkpoint {path} ({str(error)[:200]}). Copy the run again.") from error
        return jax.tree.unflatten(jax.tree.structure(layout), [arrays[name] for name in wanted])

    def set_aside_after(self, step: int) -> None:
        for newer in (newer for newer in self.steps() if newer > step):
            shutil.rmtree(self.folder / f"damaged-{newer}", ignore_errors=True)
            (self.folder / str(newer)).rename(self.folder / f"damaged-{newer}")

    def has_optimizer(self) -> bool:
        return any((self.folder / str(step) / OPTIMIZER).is_dir() for step in self.steps())

    def keep_only_weights(self) -> None:
        """A third of the size. The run can still generate, but not go on training."""
        self.prune(keep=1)
        for step in self.steps():
            shutil.rmtree(self.folder / str(step) / OPTIMIZER, ignore_errors=True)

    def _commit(self, partial: Path, final: Path, keep: int) -> None:
        for marker in partial.glob("*/commit_success.txt"):  # Orbax writes this machine's path into it.
            marker.write_bytes(b"")
        sums = {item.name: _checksums(item, sync=True) for item in partial.iterdir()}
        write_text(partial / CHECKSUMS, json.dumps({"format": FORMAT, **sums}, indent=1))
        partial.rename(final)
        self.prune(keep)

    def prune(self, keep: int) -> None:
        for step in self.steps()[:-keep]:  # Renamed first, so that a kill leaves no half checkpoint.
            shutil.rmtree(self.folder / "old", ignore_errors=True)
            shutil.rmtree((self.folder / str(step)).rename(self.folder / "old"))


def named_arrays(tree: Any) -> dict[str, Any]:
    """Names such as `blocks.0.mlp_in.weight`, which do not depend on how Flax wraps a parameter."""
    names = {}
    for path, array in jax.tree.leaves_with_path(tree):
        parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        names[".".join(part for part in parts if part not in ("value", "raw_value", "_raw_value"))] = array
    return names


@cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Its errors are raised too, and we explain them.
    _ignore_late_writes()
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))  # Weights barely compress.


def _ignore_late_writes() -> None:
    """When one write fails, Orbax closes its event loop, and each write still under way would print a traceback."""
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        error = unraisable.exc_value
        if not (isinstance(error, RuntimeError) and str(error) == "Event loop is closed"):
            report(unraisable)

    sys.unraisablehook = hook
    logging.getLogger("asyncio").addFilter(lambda record: not re.search("orbax|OCDBT", record.getMessage()))
    warnings.filterwarnings("ignore", r"coroutine '\w*serialize.*' was never awaited")


def _checksums(folder: Path, sync: bool = False) -> dict[str, int]:
    sums = {}
    for path in sorted(path for path in folder.rglob("*") if not path.is_dir()):
        if not path.is_file():
            raise OSError(f"{path} is not a plain file")
        crc = 0
        with path.open("rb") as file:
            while block := file.read(2**22):
                crc = zlib.crc32(block, crc)
            if sync:
                os.fsync(file.fileno())
        sums[path.relative_to(folder).as_posix()] = crc
    return sums


def _on_first_process(action: Callable[[], object]) -> None:
    if jax.process_index() == 0:
        action()
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("checkpoint")
