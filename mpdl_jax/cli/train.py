"""`mpdl train`."""

import gc
import json
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from data_pipeline.errors import UserError
from data_pipeline.storage import local_path
from mpdl_jax.cli.cluster_options import Automatic, Coordinator, Processes, ProcessId, require_all_or_none
from mpdl_jax.cli.extension import load_extension
from mpdl_jax.cli.prepare import fetch_judges
from mpdl_jax.cli.scoring import score_run
from mpdl_jax.cli.train_options import Source, TrainOptions, choose_config, with_train_options
from mpdl_jax.runs.begun import as_begun
from mpdl_jax.runs.folder import RunFolder, out_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import Flat, flatten, given_keys
from mpdl_jax.terminal import err, printable, silenced, warn


@with_train_options
def train(
    options: TrainOptions,
    source: Source = None,
    variant: Annotated[
        list[str] | None, Option(metavar="NAME", help="A variant of the paper, such as no-dx or srjt.")
    ] = None,
    extend: Annotated[
        Path | None, Option(metavar="FILE.py", help="Run this file for its algorithm(config) and callback(metrics).")
    ] = None,
    backup: Annotated[
        Path | None, Option(metavar="DIR", help="Copy checkpoints and results here, and resume from here if need be.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Write a trace of three steps into the run folder.")] = False,
    cluster: Automatic = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
) -> None:
    """Train, evaluate and write the report. The same command resumes a run."""
    require_all_or_none(coordinator, processes, process_id)
    if backup and (cluster or coordinator):
        raise UserError("--backup is for one process. On a cluster, point --out at the shared file system.")
    backup = backup and local_path(backup, "--backup")
    # Before the slow imports, so that mistakes show at once.
    config = choose_config(source, options, variant or (), backup) if source else None

    import jax

    from mpdl_jax.runs.backup import backed_up_after, claimed_backup
    from mpdl_jax.runtime import process
    from mpdl_jax.runtime.cluster import Cluster, leave_and_score
    from mpdl_jax.training import loop
    from mpdl_jax.training.initialization import resolve

    process.start(Cluster(coordinator, processes, process_id) if cluster or coordinator else None)
    config = config or choose_config(None, options, variant or (), backup)
    algorithm, callbacks = (
        load_extension(extend, as_begun(config, out_folder(config), backup)) if extend else (None, [])
    )
    spare_steps = config.training.steps - config.method.freeze_steps
    # Stopping unscored exactly at the freeze is how that stage is trained by itself.
    if (
        config.method.dual != "none"
        and config.training.steps
        and (spare_steps < 0 or (spare_steps == 0 and not options.no_eval))
    ):
        warn(
            f"The dual stage starts after step {config.method.freeze_steps}, so this run has none. "
            "Lower --freeze-steps."
        )
    with silenced():  # Training says it.
        resolved = resolve(config)
    with claimed_backup(backup, out_folder(config), resolved):
        try:
            check = None if options.no_eval else fetch_judges
            folder = loop.train(config, algorithm, callbacks, profile=profile, check=check, backup=backup)
        except loop.Stopped as stopped:
            raise Exit(128 + stopped.signal_number) from None
        if jax.process_index() > 0:
            return
        changes = {} if options.no_eval else _scoring_changes(folder, resolved)
        if jax.process_count() > 1 and not options.no_eval:
            leave_and_score(folder, [f"--set={key}={json.dumps(value)}" for key, value in changes.items()])
        with backed_up_after(folder, backup):
            if not options.no_eval:
                _score(folder, changes)


def _scoring_changes(folder: Path, config: Config) -> Flat:
    """Where the command differs from a run that was already finished."""
    stored, given = flatten(RunFolder.open(folder).config.model_dump()), flatten(as_begun(config, folder).model_dump())
    keys = [key for key in given if key.startswith(("generation.", "evaluation.", "data.test", "data.reading.test."))]
    keys += {"machine.compute_type"}.intersection(given_keys(config))
    if changes := {key: given[key] for key in keys if given[key] != stored[key]}:
        err.print(
            printable(
                f"The run is finished, so its config.yaml keeps its own {', '.join(changes)}. Yours hold only for "
                "the scores of this command. To change the run's defaults, edit that file."
            )
        )
    return changes


def _score(folder: Path, changes: Flat) -> None:
    from mpdl_jax.runtime.process import release_freed_memory

    gc.collect()
    release_freed_memory()
    try:
        score_run(folder, changes)
    except Exception:
        err.print(printable(f"The training is saved. To score it again: mpdl evaluate {folder}"))
        raise
