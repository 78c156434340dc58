"""A run's entry at Weights & Biases. It keeps one entry, however often it is resumed or scored."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.storage import cache_folder, read_json, write_text
from mpdl_jax.runs.folder import METRICS, RunFolder
from mpdl_jax.runs.sharing import shareable
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import err, printable, warn

ENTRY = "wandb.json"
# Left to itself, it would send the terminal's output, the command line, paths and the code.
PRIVATE = {
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
}
SampleReply = tuple[str, str, str]  # The message, the style and the reply.


class Tracker:
    def __init__(self, entry: Any) -> None:
        self.entry = entry

    def log(self, row: Mapping[str, Any], replies: Sequence[SampleReply] = ()) -> None:
        """A resumed run repeats the steps since its checkpoint, which the entry has already."""
        import wandb

        if row["step"] >= self.entry.step:
            table = {"replies": wandb.Table(["message", "style", "reply"], list(map(list, replies)))} if replies else {}
            self.entry.log({**row, **table}, step=row["step"], commit=True)


def require_tracker(config: Config) -> None:
    if config.machine.wandb and not find_spec("wandb"):
        raise UserError(
            "machine.wandb needs that package. Run `MPDL_EXTRAS=wandb ./run.sh setup`, or `pip install wandb`."
        )


@contextmanager
def tracking(run: RunFolder) -> Iterator[Tracker | None]:
    """The entry first gets the logged steps that it lacks."""
    if not (project := run.config.machine.wandb):
        yield None
        return
    require_tracker(run.config)
    import wandb

    if not (run.path / ENTRY).is_file():
        write_text(run.path / ENTRY, f'{{"id": "{uuid.uuid4().hex[:16]}"}}\n')
    err.print(
        printable(f"Settings, metrics, sample replies and scores go to the project {project} at Weights & Biases.")
    )
    shown = shareable(run).config
    try:
        entry = wandb.init(
            project=project,
            id=str(read_json(run.path / ENTRY).get("id")),
            resume="allow",
            reinit="create_new",
            name=shown.name,
            config=shown.model_dump(mode="json", exclude={"machine": {"out"}}),
            dir=os.environ.get("WANDB_DIR")
            or cache_folder("wandb"),  # It makes links, which a run's folder may not hold.
            settings=wandb.Settings(**PRIVATE),  # type: ignore[arg-type]
        )
    except wandb.Error as error:
        advice = "Run `wandb login`, or set WANDB_MODE=offline, or add --set machine.wandb=null"
        raise UserError(f"Cannot reach Weights & Biases ({str(error)[:200]}). {advice}.") from error
    with entry:
        tracker = Tracker(entry)
        for row in run.log(METRICS):
            tracker.log(row)
        yield tracker


def send_scores(run: RunFolder, every: Sequence[Mapping[str, Any]]) -> None:
    """Of each target style, if they are the run's own and no baseline's. A failure is only a warning."""
    if not (every := [one for one in every if all(d.startswith("evaluation.") for d in one["differences"])]):
        return
    try:
        with tracking(run) as tracker:
            for scores in every if tracker else ():
                names = {"s0": "s0", "s1": f"s{scores.get('target_style', 0) + 1}"}
                own = {
                    f"{scores['split']}/{names[style]}/{name}": value
                    for style in ("s1", "s0")[: 1 if "target_style" in scores else 2]
                    for name, value in scores.get(style, {}).items()
                }
                tracker.entry.summary.update(own)  # type: ignore[union-attr]
    except UserError as error:
        warn(str(error))
