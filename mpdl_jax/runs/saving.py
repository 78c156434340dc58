"""Writes checkpoints in the background, and rotates them, with Orbax's manager."""

import json
import logging
import re
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils

from data_pipeline.buckets import Mirror
from data_pipeline.errors import UserError
from data_pipeline.storage import write_text
from mpdl_jax.runs.checkpoints import CHECKSUMS, checksums, orbax
from mpdl_jax.runs.folder import FORMAT
from mpdl_jax.runtime.flat import named_arrays

UNFINISHED = "*.orbax-checkpoint-tmp*"


class Saver:
    """Every process calls it alike. Older checkpoints go only when the new one is whole and has its checksums.

    Processes that share only a bucket give their arrays to the first, which saves them alone.
    """

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep, self._step = folder.resolve(), keep, 0
        self._manager: Any = None
        self._alone = jax.process_count() > 1 and Mirror.of(folder.parent) is not None

    def save(self, step: int, items: Mapping[str, Any], also_keep: int | None = None) -> None:
        """Returns once the arrays are on the host."""
        self.wait()
        ocp, self._step = orbax(), step
        arrays, who = {name: named_arrays(tree) for name, tree in items.items()}, ocp.options.MultiprocessingOptions()
        if self._alone:
            arrays = multihost_utils.process_allgather(arrays, tiled=True)
            who = ocp.options.MultiprocessingOptions(active_processes={0}, barrier_sync_key_prefix="alone")
            if jax.process_index() > 0:
                return
            self._folder.mkdir(exist_ok=True)
        _ignore_late_writes()
        policies = ocp.checkpoint_managers
        self._remove_unfinished()
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(
                [policies.LatestN(self._keep), policies.CustomSteps([] if also_keep is None else [also_keep])]
            ),
            async_options=ocp.AsyncOptions(post_finalization_callback=self._add_checksums),
            lightweight_initialize=True,
            multiprocessing_options=who,
            create=not self._alone,
        )
        # Weights barely compress. On a GPU, pinned memory for a whole checkpoint would never be given back.
        plain = {"use_compression": False, "enable_pinned_host_transfer": False, "multiprocessing_options": who}
        handlers = {name: ocp.PyTreeCheckpointHandler(**plain) for name in items}
        with self._explaining_failure():
            self._manager = ocp.CheckpointManager(self._folder, options=options, item_handlers=handlers)
            trees = {name: ocp.args.PyTreeSave(tree) for name, tree in arrays.items()}
            self._manager.save(step, args=ocp.args.Composite(**trees), force=True)

    def check(self) -> None:
        """Raises if a save has ended in failure.

        Not by the manager's `check_for_errors`: that can take the error from Orbax's own thread, which then sees none
        and deletes the older checkpoints. Several processes must wait together, so they find out at the next save.
        """
        if self._manager and jax.process_count() == 1 and not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        if self._manager:
            with self._explaining_failure():
                self._manager.close()
                if jax.process_index() == 0:
                    _blank_markers(self._folder / str(self._step), "")
            self._manager = None

    def _add_checksums(self) -> None:
        """On the first process, when all is written and before the folder gets its name."""
        (folder,) = self._folder.glob(f"{self._step}{UNFINISHED.removeprefix('*')}")
        _blank_markers(folder, "*/")
        sums = {item.name: checksums(item, sync=True) for item in folder.iterdir() if item.is_dir()}
        write_text(folder / CHECKSUMS, json.dumps({"format": FORMAT, **sums}, indent=1))

    def _remove_unfinished(self) -> None:
        if jax.process_index() == 0:
            for folder in (
                *self._folder.glob(UNFINISHED),
                self._folder / "partial",
            ):  # The last is of a copy that was cut off.
                shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError.
            self._manager = None
            self._remove_unfinished()
            found = re.search(r"No space left on device|File too large|Disk quota exceeded", str(error))
            raise UserError(
                f"Cannot save step {self._step} in {self._folder}: {found[0] if found else str(error)[:200]}.\n"
                "Earlier checkpoints are untouched. Free some disk space, and run the same command again."
            ) from error


def _blank_markers(folder: Path, inside: str) -> None:
    """Orbax writes this machine's path into them."""
    for marker in folder.glob(f"{inside}commit_success.txt"):
        marker.write_bytes(b"")


@cache
def _ignore_late_writes() -> None:
    """When one write fails, Orbax closes its event loop under the others, and has no setting to keep them quiet."""
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        error = unraisable.exc_value
        if not (isinstance(error, RuntimeError) and str(error) == "Event loop is closed"):
            report(unraisable)

    sys.unraisablehook = hook
    logging.getLogger("asyncio").addFilter(lambda record: not re.search("orbax|OCDBT", record.getMessage()))
    warnings.filterwarnings("ignore", r"coroutine '\w*serialize.*' was never awaited")
