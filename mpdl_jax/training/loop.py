"""The training loop. It does the I/O and none of the maths."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

import jax

from data_pipeline.buckets import upload
from data_pipeline.errors import UserError
from mpdl_jax.method.algorithm import Step
from mpdl_jax.method.pieces import Algorithm
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.runs.backup import back_up
from mpdl_jax.runs.best import Best
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import MANIFEST, RunFolder, out_folder
from mpdl_jax.runs.lock import check_folder, claimed, results_lock
from mpdl_jax.runs.logger import MetricsLogger
from mpdl_jax.runs.results import keep_results
from mpdl_jax.runs.saving import Saver
from mpdl_jax.runs.uploading import Uploader
from mpdl_jax.runtime.process import use_compilation_cache
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import err
from mpdl_jax.training.folder_setup import open_folder, require_nothing_to_lose
from mpdl_jax.training.initialization import Start, Teach, resolve, resume, start_new
from mpdl_jax.training.memory import advice_when_out_of_memory
from mpdl_jax.training.profiling import STEP, Profile, profiled_steps, tracing
from mpdl_jax.training.state import checkpoint_items
from mpdl_jax.training.train_step import Trainer
from mpdl_jax.training.validation import validate

Callback = Callable[[dict[str, Any]], object]
MAX_SKIPPED_IN_A_ROW = 16  # Enough for float16's loss scale to fall from its start to below 1.


class Request(IntEnum):
    NONE = 0
    SAVE = 1
    STOP = 2


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after it was saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def train(
    config: Config,
    algorithm: Algorithm | None = None,
    callbacks: Sequence[Callback] = (),
    *,
    profile: Profile = False,
    check: Callable[[Config, Architecture], None] | None = None,
    backup: Path | None = None,
    teach: Teach | None = None,
) -> Path:
    """Trains, or goes on from the newest checkpoint. `check` may object, once the inputs are known to be good.

    The caller must have claimed the `backup`.
    """
    if algorithm is not None:
        algorithm.check()
    use_compilation_cache()
    config, folder = resolve(config), out_folder(config)
    writes, checkpoints = jax.process_index() == 0, Checkpoints.of(folder)
    if writes:
        check_folder(folder)
    with ExitStack() as stack, advice_when_out_of_memory():
        existed = (folder / MANIFEST).exists()  # Otherwise no folder is made until the inputs are known to be good.
        if writes and existed:
            stack.enter_context(claimed(folder))
        if checkpoints.steps():
            start = resume(config, RunFolder.open(folder), algorithm)
        else:
            if existed:
                require_nothing_to_lose(folder, config)
            start = start_new(config, folder, algorithm, teach)
        profiled = profiled_steps(profile, start.run.config, start.step + 1)
        if check:
            check(start.run.config, start.run.architecture)
        if writes:
            if not existed:
                stack.enter_context(claimed(folder))
            open_folder(start, checkpoints)
            upload(folder, take_over=start.state is not None)
            for each in filter(None, (backup, folder)):
                stack.callback(upload, each)  # Also when a signal or an error ends the run.
        saver = Saver(checkpoints.folder, start.run.config.machine.keep_checkpoints)
        stack.callback(saver.wait)
        if start.step < config.training.steps:
            metrics_logger = (
                stack.enter_context(MetricsLogger(start.run, start.algorithm, start.tokenizer, start.step))
                if writes
                else None
            )
            loop = TrainingLoop(start, saver, metrics_logger, callbacks, backup)
            stack.callback(loop.uploader.finish)
            del start  # Or its state would outlive the first step.
            loop.run(profiled)
            if writes:
                with results_lock(folder):
                    keep_results(folder)  # Of an earlier step, scored while the run trained.
        elif start.state:  # A run of no steps is its base model, ready to be tried and scored.
            saver.save(0, checkpoint_items(start.state))
            saver.wait()
    return folder


class TrainingLoop:
    def __init__(
        self,
        start: Start,
        saver: Saver,
        metrics_logger: MetricsLogger | None,
        callbacks: Sequence[Callback],
        backup: Path | None,
    ) -> None:
        self.config, self.folder, self.first_step = start.run.config, start.run.path, start.step + 1
        self.saver, self.metrics_logger, self.callbacks, self.backup = saver, metrics_logger, callbacks, backup
        self.best, self.trainer = Best.of(start.run, start.step), Trainer.of(start)
        self.uploader = Uploader(self.folder, backup)
        self.last_save, self.last_finish = time.monotonic(), 0.0
        self.signal_number, self.skipped = 0, False
        self.failure: Exception | None = None  # A callback's.

    def run(self, profiled: range) -> None:
        """Another thread waits for each step and logs it, so the next one is queued without a pause."""
        machine, last_step = self.config.machine, self.config.training.steps
        pending: Future[Request] | None = None
        with ThreadPoolExecutor(1) as logger, self._catching_signals(), ExitStack() as trace:
            for number in range(self.first_step, last_step + 1):
                if number in profiled[:1]:
                    jax.block_until_ready(self.trainer.learner.state)
                    trace.enter_context(tracing(self.folder / "profile", profiled))
                began = time.perf_counter()
                agreed = self.trainer.learner.devices.highest(self._request())  # All hosts act on it at the same step.
                with jax.profiler.StepTraceAnnotation(STEP, step_num=number):
                    step = self.trainer.step(number)
                validates = machine.validate_every > 0 and (number % machine.validate_every == 0 or number == last_step)
                request = pending.result() if pending else Request.NONE
                pending = logger.submit(self._log, step, began, validates, agreed)
                self.saver.check()
                if jax.process_count() == 1:  # There is nobody to agree with.
                    request = max(request, self._request())

                saves = number % machine.save_every == 0 or number == last_step
                ends_trace = number in profiled[-1:]
                if not (request or validates or saves or ends_trace):
                    continue
                request, pending = max(request, pending.result()), None
                if ends_trace:
                    trace.close()
                stops = request == Request.STOP and number < last_step
                is_best = machine.keep_best and self.best.step == number
                if stops or number == last_step or is_best or ((saves or request) and not self.skipped):
                    self._save(number, waits=stops or number == last_step)
                if stops:
                    err.print(f"Stopped and saved at step {number}. Run the same command to go on.")
                    raise self.failure or Stopped(self.signal_number or signal.SIGTERM)
        if self.failure:
            raise self.failure

    def _log(self, step: Step, began: float, validates: bool, request: Any) -> Request:
        """While this validates, the loop waits."""
        metrics, replies = self.trainer.metrics(step), None
        began, self.last_finish = max(began, self.last_finish), time.perf_counter()
        row = {"step": step.number, "seconds": round(self.last_finish - began, 5)} | metrics
        self.skipped = "skipped" in row
        if validates:
            losses, replies = validate(self.trainer, step.number)
            row |= losses
            self.best.consider(row)
        if self.metrics_logger:
            self.metrics_logger.write(step, row, replies)
            self._call_back(row)
        if self.skipped and int(step.outcome.skipped_in_a_row) >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"{MAX_SKIPPED_IN_A_ROW} updates in a row were not finite, so training stops at step {step.number}. "
                "The checkpoints are as they were.\n"
                "Try a lower training.learning_rate, or --set machine.compute_type=float32."
            )
        return Request(int(request))

    def _call_back(self, row: dict[str, Any]) -> None:
        """A callback that fails stops the run as a signal does, so that no training is lost."""
        try:
            for callback in () if self.failure else self.callbacks:
                callback(dict(row))
        except Exception as error:
            self.failure = error

    def _save(self, number: int, waits: bool) -> None:
        if self.metrics_logger:
            self.metrics_logger.sync()
        learner = self.trainer.learner
        learner.make_room()
        self.uploader.finish()
        self.saver.save(
            number, checkpoint_items(learner.state), self.best.step if self.config.machine.keep_best else None
        )
        # A CPU has no idle core to write with, and the next step would have to copy the state.
        if waits or self.backup or self.uploader.is_needed or not learner.devices.platform.queue_ahead:
            self.saver.wait()
        if self.backup:
            back_up(self.folder, self.backup)
        self.uploader.start()
        self.last_save = time.monotonic()

    def _request(self) -> Request:
        if self.signal_number or self.failure:
            return Request.STOP
        return Request(time.monotonic() - self.last_save > 60 * self.config.machine.save_minutes)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            if self.signal_number == number == signal.SIGINT:
                raise KeyboardInterrupt  # A second Ctrl-C does not wait for the save.
            self.signal_number = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
