"""Orbax checkpoints that are whole or known not to be.

`checkpoints/<step>/` has one Orbax folder for each item, so inference loads only what it needs, and the
checksums of all their files, since Orbax does not notice a flipped bit. It gets its name once it is complete.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, Self

import jax

from data_pipeline.errors import UserError
from data_pipeline.storage import is_stray, read_json
from mpdl_jax.runs.folder import FORMAT
from mpdl_jax.runtime.flat import named_arrays
from mpdl_jax.terminal import warn

CHECKSUMS = "checksums.json"
WEIGHTS = ("forward", "backward", "discriminators")
OPTIMIZER, OWN_DISCRIMINATORS = "optimizer", "own_discriminators"


class Damaged(UserError):
    pass


class Condition(IntEnum):
    DAMAGED = 0
    WEIGHTS_ONLY = 1  # The optimizer's state was deleted.
    WHOLE = 2


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    @classmethod
    def of(cls, run: Path) -> Self:
        return cls(run / "checkpoints")

    def steps(self) -> list[int]:
        names = [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []
        return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]{0,17}", name))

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
            listed = json.loads((folder / CHECKSUMS).read_bytes())[item]
            wanted = {name: crc for name, crc in listed.items() if not is_stray(Path(name).name)}
            whole = bool(wanted) and wanted == checksums(folder / item, only=wanted)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            whole = False
        if not whole:
            raise Damaged(f"The checkpoint {folder} is damaged: the files of `{item}` fail their checksums.")

    def condition(self, step: int) -> Condition:
        present = [item for item in (OPTIMIZER, OWN_DISCRIMINATORS) if (self.folder / str(step) / item).exists()]
        try:
            for item in (*WEIGHTS, *present):
                self.verify(step, item)
            self.format(step)
        except Damaged:
            return Condition.DAMAGED
        return Condition.WHOLE if OPTIMIZER in present else Condition.WEIGHTS_ONLY

    def fingerprint(self, step: int) -> str | None:
        """Of that step's weights, if it is kept. Copies share it, and it outlasts the optimizer's state."""
        try:
            sums = read_json(self.folder / str(step) / CHECKSUMS)
        except UserError:
            return None
        weights = {item: files for item, files in sums.items() if item not in (OPTIMIZER, "format")}
        return hashlib.sha256(json.dumps(weights, sort_keys=True).encode()).hexdigest()[:16]

    def format(self, step: int) -> int:
        """Of a verified checkpoint. A resumed run can hold checkpoints of two formats."""
        number = json.loads((self.folder / str(step) / CHECKSUMS).read_bytes()).get("format", 1)
        if number not in range(1, FORMAT + 1):
            raise Damaged(f"The checkpoint {self.folder / str(step)} has an unknown format. Upgrade mpdl-jax.")
        return number

    def restore(self, step: int, item: str, layout: Any) -> Any:
        """`layout` gives shapes and shardings, which need not be those it was saved with."""
        ocp, wanted, path = orbax(), named_arrays(layout), (self.folder / str(step) / item).resolve()
        try:
            how = ocp.checkpoint_utils.construct_restore_args(wanted)
            arrays = ocp.PyTreeCheckpointer().restore(path, args=ocp.args.PyTreeRestore(wanted, restore_args=how))
            if any(arrays[name].shape != array.shape for name, array in wanted.items()):
                raise ValueError("its shapes are not this model's")
        except Exception as error:  # Orbax and TensorStore raise almost anything at a file they cannot read.
            raise Damaged(f"Cannot read the checkpoint {path} ({str(error)[:200]}). Copy the run again.") from error
        return jax.tree.unflatten(jax.tree.structure(layout), [arrays[name] for name in wanted])

    def copy_from(self, other: "Checkpoints", step: int) -> None:
        """It takes the place of any that is here only once it is known to have arrived whole."""
        scratch = Checkpoints(self.folder / "partial")
        shutil.rmtree(scratch.folder, ignore_errors=True)
        try:
            shutil.copytree(other.folder / str(step), scratch.folder / str(step))
            if not scratch.condition(step):
                raise Damaged(f"The copy of step {step} in {self.folder} fails its checksums. Check that disk.")
            if step in self.steps():
                self.remove(step)
            (scratch.folder / str(step)).rename(self.folder / str(step))
        finally:
            shutil.rmtree(scratch.folder, ignore_errors=True)

    def set_aside_after(self, step: int) -> None:
        for newer in (newer for newer in self.steps() if newer > step):
            self.set_aside(newer)

    def set_aside(self, step: int) -> None:
        shutil.rmtree(self.folder / f"damaged-{step}", ignore_errors=True)
        (self.folder / str(step)).rename(self.folder / f"damaged-{step}")

    def remove(self, step: int) -> None:
        """It is renamed first, so that a kill leaves no half checkpoint."""
        shutil.rmtree(self.folder / "old", ignore_errors=True)
        shutil.rmtree((self.folder / str(step)).rename(self.folder / "old"))

    def has_optimizer(self) -> bool:
        return any((self.folder / str(step) / OPTIMIZER).is_dir() for step in self.steps())

    def drop_optimizer(self) -> None:
        """A third of the size is left. The run can still generate, but not go on training."""
        for step in self.steps():
            shutil.rmtree(self.folder / str(step) / OPTIMIZER, ignore_errors=True)


@cache
def orbax() -> Any:
    """It is slow to import, and a command that fails early never needs it."""
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Its errors are raised too, and we explain them.
    return ocp


def checksums(folder: Path, sync: bool = False, only: Collection[str] | None = None) -> dict[str, int]:
    """With `only`, a file that was put there later does not count."""
    sums = {}
    for path in sorted(path for path in folder.rglob("*") if not (path.is_dir() or is_stray(path.name))):
        name = path.relative_to(folder).as_posix()
        if only is not None and name not in only:
            continue
        if not path.is_file():
            raise OSError(f"{path} is not a plain file")
        crc = 0
        with path.open("rb") as file:
            while block := file.read(2**22):
                crc = zlib.crc32(block, crc)
            if sync:
                os.fsync(file.fileno())
        sums[name] = crc
    return sums
