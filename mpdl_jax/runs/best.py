"""Which of a run's checkpoints is the best by validation, and which one a command uses."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from data_pipeline.errors import UserError
from mpdl_jax.runs.checkpoints import WEIGHTS, Checkpoints
from mpdl_jax.runs.folder import METRICS, RunFolder
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import err, warn

STYLE = "validation_style"


def validation_loss(row: Mapping[str, Any]) -> float | None:
    """The loss of the held-out style text, or else the sum of all. None if a logged step has none that is finite."""
    losses = [loss for key, loss in row.items() if key.startswith(STYLE if STYLE in row else "validation_")]
    return sum(losses) if losses and all(isinstance(loss, float) and math.isfinite(loss) for loss in losses) else None


def held_out_losses(log: Sequence[Mapping[str, Any]]) -> dict[int, float]:
    """By step, and all by one measure."""
    rows = [row for row in log if STYLE in row] or log
    return {row["step"]: loss for row in rows if (loss := validation_loss(row)) is not None}


def rank(config: Config, step: int, loss: float) -> tuple[bool, float]:
    """Lower is better. Any step of the dual stage beats those before it, which never trained on pseudo pairs,
    however well they do on the supervised pairs that validation has."""
    return config.method.dual == "none" or step <= config.method.freeze_steps, loss


class Best:
    """The validated step of the lowest rank."""

    def __init__(self, run: RunFolder, steps: Collection[int] | None) -> None:
        """Among `steps` in the run's log, or among all."""
        self._config, self._rank = run.config, (True, math.inf)
        self.step: int | None = None
        self._by_style = False
        for row in run.log(METRICS):
            if steps is None or row["step"] in steps:
                self.consider(row)

    @classmethod
    def of(cls, run: RunFolder, last_step: int) -> Self:
        return cls(run, [step for step in Checkpoints.of(run.path).steps() if step <= last_step])

    def consider(self, row: Mapping[str, Any]) -> None:
        if STYLE in row and not self._by_style:  # A run from before format 3 has earlier steps with another measure.
            self._by_style, self._rank = True, (True, math.inf)
        if (loss := validation_loss(row)) is not None and (own := rank(self._config, row["step"], loss)) < self._rank:
            self._rank, self.step = own, row["step"]


def keep_newest_and_best(run: RunFolder) -> None:
    checkpoints = Checkpoints.of(run.path)
    newest, steps = checkpoints.newest_whole(WEIGHTS) or 0, checkpoints.steps()
    best = Best(run, steps).step if run.config.machine.keep_best else None
    for step in (step for step in steps if step < newest and step != best):
        checkpoints.remove(step)


def choose_step(run: RunFolder, wanted: int | str | None = None) -> int:
    """A checkpoint with whole weights: the newest, the one of that number, or the `best`."""
    checkpoints = Checkpoints.of(run.path)
    if not (kept := checkpoints.steps()):
        raise UserError(f"{run.path} has no checkpoint yet. Let `mpdl train` run until it has saved one.")
    if wanted is None:
        return checkpoints.newest_whole(WEIGHTS) or 0
    listed = ", ".join(map(str, kept))
    if wanted == "best":
        if (wanted := Best(run, kept).step) is None:
            raise UserError(f"No checkpoint of {run.path} was validated, so none is the best. It keeps steps {listed}.")
        err.print(f"Step {wanted} is the best checkpoint by validation.")
        if (overall := Best(run, None).step) != wanted:
            warn(f"Step {overall} was better, but it is no longer kept.")
    if str(wanted) not in map(str, kept):
        raise UserError(f"{run.path} has no checkpoint of step {wanted!r}. Choose best, or one of: {listed}.")
    for item in WEIGHTS:
        checkpoints.verify(int(wanted), item)
    return int(wanted)
