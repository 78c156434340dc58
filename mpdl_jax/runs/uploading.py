"""Sending a run to its bucket while it trains, and keeping the copies of a cluster's processes alike."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event

import jax
from jax.experimental import multihost_utils

from data_pipeline.buckets import Mirror, OutOfReach, upload
from mpdl_jax.terminal import warn


class Uploader:
    """It tries in the background until the next save, so a bucket that is out of reach does not stop training."""

    def __init__(self, *folders: Path | None) -> None:
        self._folders = [folder for folder in folders if folder and Mirror.of(folder)]
        self._thread, self._give_up = ThreadPoolExecutor(1), Event()
        self.is_needed, self._sending = bool(self._folders), list[Future[None]]()

    def start(self) -> None:
        self._give_up = Event()
        if jax.process_index() == 0:
            self._sending = [self._thread.submit(upload, folder, give_up=self._give_up) for folder in self._folders]

    def finish(self) -> None:
        """Before the folder's checkpoints change."""
        self._give_up.set()
        while self._sending:
            try:
                self._sending.pop().result()
            except OutOfReach as error:
                warn(f"{str(error).partition(' Check ')[0]} The run goes on, and the next save tries again.")


def on_the_first_process(folder: Path, work: Callable[[], object] = lambda: None) -> None:
    """If the processes share only a bucket, the first does `work` and all get its files. Otherwise each does it."""
    if jax.process_count() == 1 or not (mirror := Mirror.of(folder)):
        work()
        return
    if jax.process_index() == 0:
        work()
        upload(folder)
    multihost_utils.sync_global_devices("bucket")
    if jax.process_index() > 0:
        mirror.download()
    multihost_utils.sync_global_devices("copied")
