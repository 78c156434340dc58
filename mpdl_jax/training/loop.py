"""The training loop. It does the I/O and none of the maths."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from pathlib import Path

import jax

from data_pipeline.errors import UserError
from mpdl_jax.method.algorithm import Step
from mpdl_jax.runs.backup import back_up, restore
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import MANIFEST, PREDICTIONS, REPLIES, REPORT, SCORES, RunFolder, notices, out_folder
from mpdl_jax.runs.journal import Journal, metrics_row
from mpdl_jax.runs.lock import check_folder, claimed, require_space
from mpdl_jax.runtime.process import use_compilation_cache
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import err, printable
from mpdl_jax.training.memory import advice_when_out_of_memory
from mpdl_jax.training.programs import Outcome
from mpdl_jax.training.start import Start, build_algorithm, checkpoint_items, resolve, resume, start_new, write_start
from mpdl_jax.training.validation import sample_replies, validation_losses

MAX_SKIPPED_IN_A_ROW = 16  # Enough for float16's loss scale to fall from its start to below 1.
PROFILED_STEPS = 3


class Request(IntEnum):
    NONE = 0
    SAVE = 1
    STOP = 2


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after it was saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def train(
    config: Config, profile: bool = False, check: Callable[[Config], None] | None = None, backup: Path | None = None
) -> Path:
    """Trains, or goes on from the newest checkpoint. `check` may object, once the inputs are known to be good."""
    use_compilation_cache()
    config, folder = resolve(config), out_folder(config)
    writes, checkpoints = jax.process_index() == 0, Checkpoints(folder / "checkpoints")
    if writes:
        check_folder(folder)
    if backup:
        restore(backup, folder)
    with ExitStack() as stack, advice_when_out_of_memory():
        existed = (folder / MANIFEST).exists()  # Otherwise no folder is made until the inputs are known to be good.
        if writes and existed:
            stack.enter_context(claimed(folder))
        start = resume(config, RunFolder.open(folder)) if checkpoints.steps() else start_new(config, folder)
        if check:
            check(start.run.config)
        if writes:
            if not existed:
                stack.enter_context(claimed(folder))
            _prepare_folder(start, checkpoints)
        if start.step < config.training.steps:
            journal = stack.enter_context(Journal(start.run, start.tokenizer, start.step)) if writes else None
            loop = Loop(start, checkpoints, journal, backup)
            del start  # Its copy of the embeddings is not needed again.
            loop.run(profile)
    return folder


def _prepare_folder(start: Start, checkpoints: Checkpoints) -> None:
    config, folder = start.run.config, start.run.path
    checkpoints.set_aside_after(start.step)
    if start.step < config.training.steps:
        size = sum(array.nbytes for array in jax.tree.leaves(start.state))
        copies = max(config.machine.keep_checkpoints + 1 - len(checkpoints.steps()), 1)
        require_space(folder, min(copies, config.training.steps - start.step) * size + start.embeddings.nbytes)
        for outdated in (SCORES, PREDICTIONS, REPLIES, REPORT):
            (folder / outdated).unlink(missing_ok=True)
    write_start(start)

    for notice in notices(config):
        err.print(notice, style="yellow")
    devices, platform = start.devices, start.devices.platform
    err.print(
        printable(
            f"{folder}: {config.model.base} on {devices.count} × {platform.kind.upper()}, {platform.compute_type}"
        )
    )
    for corpus in start.data.statistics:
        err.print(printable(str(corpus)))
    if start.step:
        err.print(
            f"Resuming after step {start.step}."
            if start.step < config.training.steps
            else "Training is already complete."
        )


class Loop:
    def __init__(self, start: Start, checkpoints: Checkpoints, journal: Journal | None, backup: Path | None) -> None:
        self.config, self.folder, self.first_step = start.run.config, start.run.path, start.step + 1
        self.checkpoints, self.journal, self.held_out = checkpoints, journal, start.data.validation
        self.backup = backup
        self.algorithm = build_algorithm(start)
        self.last_save, self.last_finish = time.monotonic(), 0.0
        self.signal_number = 0

    def run(self, profile: bool) -> None:
        """Another thread waits for each step and logs it, so the next one is queued without a pause."""
        machine, last_step = self.config.machine, self.config.training.steps
        pending: Future[Outcome] | None = None
        with ThreadPoolExecutor(1) as logger, self._catching_signals(), ExitStack() as trace:
            for number in range(self.first_step, last_step + 1):
                if profile and number == min(self.first_step + 1, last_step):
                    trace.enter_context(jax.profiler.trace(self.folder / "profile", create_perfetto_trace=True))
                began = time.perf_counter()
                step = self.algorithm.step(number, self._request())
                validates = machine.validate_every > 0 and (number % machine.validate_every == 0 or number == last_step)
                request = Request(int(pending.result().request)) if pending else Request.NONE
                pending = logger.submit(self._log, step, began, validates)
                if jax.process_count() == 1:  # There is nobody to agree with.
                    request = max(request, self._request())

                saves = number % machine.save_every == 0 or number == last_step
                ends_trace = profile and number == self.first_step + PROFILED_STEPS
                if not (request or validates or saves or ends_trace):
                    continue
                outcome, pending = pending.result(), None
                if ends_trace:
                    trace.close()
                request = max(request, Request(int(outcome.request)))
                stops = request == Request.STOP and number < last_step
                if stops or number == last_step or ((saves or request) and outcome.streak > 0):
                    self._save(number)
                if stops:
                    err.print(f"Stopped and saved at step {number}. Run the same command to go on.")
                    raise Stopped(self.signal_number or signal.SIGTERM)

    def _log(self, step: Step, began: float, validates: bool) -> Outcome:
        """While this validates, the loop waits."""
        step = step._replace(outcome=jax.device_get(step.outcome))
        began, self.last_finish = max(began, self.last_finish), time.perf_counter()
        row, lines = metrics_row(step, self.last_finish - began), []
        if validates:
            losses = validation_losses(self.algorithm.engine, self.held_out)
            row |= losses
            lines = [
                f"Step {step.number}" + "".join(f", {key.replace('_', ' ')} {loss:.3f}" for key, loss in losses.items())
            ]
            lines += sample_replies(self.algorithm.engine, self.algorithm.tokenizer, self.held_out, step.number)
        if self.journal:
            self.journal.write(step, row)
            if lines:
                err.print("\n".join(lines))
        if step.outcome.streak <= -MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"{MAX_SKIPPED_IN_A_ROW} updates in a row were not finite, so training stops at step {step.number}. "
                "The checkpoints are as they were.\n"
                "Try a lower training.learning_rate, or --set machine.compute_type=float32."
            )
        return step.outcome

    def _save(self, number: int) -> None:
        if self.journal:
            self.journal.sync()
        self.checkpoints.save(
            number, checkpoint_items(self.algorithm.engine.state), self.config.machine.keep_checkpoints
        )
        if self.backup:
            back_up(self.folder, self.backup)
        self.last_save = time.monotonic()

    def _request(self) -> Request:
        if self.signal_number:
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
