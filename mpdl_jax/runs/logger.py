"""What a run tells as it goes: the progress bar, metrics.jsonl, pseudo.jsonl and TensorBoard."""

import json
import math
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from data_pipeline.storage import replacing
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.method.algorithm import Step
from mpdl_jax.method.batch import Pseudo
from mpdl_jax.method.pieces import Algorithm
from mpdl_jax.runs.folder import METRICS, PSEUDO, RunFolder
from mpdl_jax.runs.health import Health
from mpdl_jax.runs.tensorboard import open_tensorboard
from mpdl_jax.runs.tracker import SampleReply, tracking
from mpdl_jax.settings.schedule import work_left
from mpdl_jax.terminal import err, printable, warn

PSEUDO_ROWS = 4  # Kept from each chain at each step.
SECONDS_BETWEEN_LINES = 20  # Where there is no terminal for a bar.
ESTIMATE_AFTER = 4  # Steps. The first ones compile.
SHOWN = {"loss_dual_1": "dual₁", "loss_dual_2": "dual₂", "weight_x": "D_x", "weight_y": "D_ỹ"}


class MetricsLogger(ExitStack):
    def __init__(self, run: RunFolder, algorithm: Algorithm, tokenizer: Tokenizer, done_steps: int) -> None:
        super().__init__()
        self._tokenizer, self._steps = tokenizer, run.config.training.steps
        self._method, self._estimate_at = run.config.method, done_steps + ESTIMATE_AFTER
        self._health = Health({name for name, chain in algorithm.chains.items() if isinstance(chain.weight, str)})
        self._shown = {f"loss_{name}": name for name in algorithm.terms} | SHOWN
        self._metrics, self._pseudo = (self._reopen(run, name, done_steps) for name in (METRICS, PSEUDO))
        self._board = self.enter_context(open_tensorboard(run.path / "tensorboard", done_steps + 1))
        self._tracker = self.enter_context(tracking(run))
        columns = (MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=err)
        if err.is_terminal:
            self.enter_context(self._bar)
        self._task = self._bar.add_task("compiling", total=self._steps, completed=done_steps)
        self._last_line, self._pace = -math.inf, 0.0

    def write(self, step: Step, row: dict[str, Any], replies: Sequence[SampleReply] | None = None) -> None:
        """`replies` are those of a step that validated."""
        finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
        _append(self._metrics, [finite])
        for chain, made in step.made.items():
            _append(self._pseudo, self._pseudo_rows(step.number, chain, made))
        for key, value in finite.items():
            if key != "step" and value is not None:
                self._board.add_scalar(key, value, step.number)
        if row.get("skipped"):
            warn(f"Step {step.number}: the loss or a gradient is not finite, so the update was skipped.")
        for message in self._health.warnings(step.number, step.made):
            warn(message)
        self._show(row)
        if self._tracker:
            self._tracker.log(finite, replies or ())
        if replies is not None:
            losses = (
                f", {key.replace('_', ' ')} {loss:.3f}" for key, loss in row.items() if key.startswith("validation_")
            )
            err.print(f"Step {step.number}{''.join(losses)}")
            for message in dict.fromkeys(message for message, _, _ in replies):
                said = {style: reply for asked, style, reply in replies if asked == message}
                err.print(
                    "\n    ".join([f"  {printable(message)}", *(printable(f"{k}: {v}") for k, v in said.items())])
                )

    def sync(self) -> None:
        """Before a save, so that no checkpoint is ahead of its logs."""
        for file in (self._metrics, self._pseudo):
            os.fsync(file.fileno())
        self._board.flush()

    def _reopen(self, run: RunFolder, name: str, done_steps: int) -> TextIO:
        """Steps after the checkpoint will be run, and logged, again."""
        with replacing(run.path / name) as scratch, scratch.open("w", encoding="utf-8") as kept:
            _append(kept, (row for row in run.log(name) if int(row["step"]) <= done_steps))
        return self.enter_context((run.path / name).open("a", encoding="utf-8"))

    def _pseudo_rows(self, step: int, chain: str, made: Pseudo) -> Iterable[dict[str, Any]]:
        for row in made.usable.nonzero()[0][:PSEUDO_ROWS]:
            source, middle, text = self._tokenizer.decode([made.sources[row], made.middles[row], made.texts[row]])
            yield {
                "step": step,
                "chain": chain,
                "source": source,
                "middle": middle,
                "text": text,
                "weight": float(made.weights[row]),
            }

    def _show(self, row: dict[str, Any]) -> None:
        step = row["step"]
        pace = row["seconds"] / work_left(self._method, step - 1, step)  # A dual step costs several of the others.
        self._pace = 0.7 * self._pace + 0.3 * pace if step > self._estimate_at else pace
        left = timedelta(seconds=round(self._pace * work_left(self._method, step, self._steps)))
        if step == self._estimate_at and (minutes := round(left.total_seconds() / 60)) > 1:
            err.print(f"Judging by its first steps, training will take about {minutes:,} more minutes.")
        text = "  ".join(
            [
                *(f"{label} {row[key]:.2f}" for key, label in self._shown.items() if key in row),
                f"about {left} left",
            ]
        )
        self._bar.update(self._task, completed=row["step"], description=text)
        due = time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES or row["step"] == self._steps
        if due and not err.is_terminal:
            err.print(f"step {row['step']}/{self._steps}  {text}")
            self._last_line = time.monotonic()


def _append(file: TextIO, rows: Iterable[dict[str, Any]]) -> None:
    file.writelines(json.dumps(row) + "\n" for row in rows)
    file.flush()
