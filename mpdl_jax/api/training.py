"""Training, and checking that a machine can."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from data_pipeline.buckets import folder_for
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.api.configs import config_of
from mpdl_jax.api.data import fetch_judges
from mpdl_jax.method import Algorithm
from mpdl_jax.runs.folder import out_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.recipes import CHARACTER
from mpdl_jax.terminal import out


def train(
    config: Config | str | Path = CHARACTER,
    overrides: Mapping[str, Any] | None = None,
    *,
    variants: Sequence[str] = (),
    algorithm: Algorithm | None = None,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
    backup: str | Path | None = None,
    profile: bool | tuple[int, int] = False,
    check_judges: bool = False,
    **options: Any,
) -> Path:
    """Trains a run, or goes on with it, and returns its folder. `evaluate` then scores it.

    Args:
        config: A config, a preset's name, a YAML file, or the folder of a run that has begun.
        overrides: Settings by dotted key, as for `--set`.
        variants: Names such as "no-dx", for a preset or a file.
        algorithm: Takes the place of `method.paper_algorithm(config)`.
        callbacks: Each gets every step's row of metrics.jsonl.
        backup: A folder that gets a copy of the run, from which a lost run comes back.
        profile: Trace three steady steps, or those from the first to the last of a pair, and print where the time went.
        check_judges: Fetch the models that `evaluate` will need before training begins.
        options: Those of `mpdl train`. The corpora are dialogue, transfer, style_text, styled_dialogue and test,
            and each may be files or an iterable of records. style_of maps the names of target styles to such
            text or pairs. The others are teacher, teacher_model, persona, styles,
            speaker, private, columns, header, layout, prose, markup,
            out, data_dir, base_model, init_from, steps, freeze_steps, batch_size, save_every and seed.
    """
    copy = folder_for(backup, "--backup") if backup else None
    config = config_of(config, overrides, variants, options, copy)

    from mpdl_jax.models.pretrained import load_architecture
    from mpdl_jax.runs.backup import backed_up_after, claimed_backup
    from mpdl_jax.runs.tracker import require_tracker
    from mpdl_jax.runs.uploading import on_the_first_process
    from mpdl_jax.teacher.stage import teach
    from mpdl_jax.training import loop
    from mpdl_jax.training.initialization import resolve

    config, check = resolve(config), fetch_judges if check_judges else None
    require_tracker(config)
    folder = out_folder(config)

    def checked_teach(view: Config, tokenizer: Tokenizer, own_folder: Path) -> None:
        if check:  # Or a missing judge would show only after the teacher's work.
            check(view, load_architecture(view.model.base))
        on_the_first_process(folder, partial(teach, view, tokenizer, own_folder))

    on_the_first_process(folder)
    with claimed_backup(copy, folder, config):
        loop.train(config, algorithm, callbacks, profile=profile, check=check, backup=copy, teach=checked_teach)
        with backed_up_after(folder, copy):
            return folder


def check() -> dict[str, Any]:
    """Trains a small random model, and prints and returns what `mpdl check` finds. Its key "ok" has the verdict."""
    from mpdl_jax.checking.report import as_lines, check_machine

    out.print("\n".join(as_lines(report := check_machine())))
    return report
