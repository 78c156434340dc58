"""`mpdl train` and `mpdl prepare`."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from data_pipeline.errors import UserError
from mpdl_jax.cli.cluster_options import Automatic, Coordinator, Processes, ProcessId, require_all_or_none
from mpdl_jax.cli.extension import load_extension
from mpdl_jax.cli.scoring import score_run
from mpdl_jax.cli.train_options import TrainOptions, choose_config, with_train_options
from mpdl_jax.runs.folder import data_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import preset_names
from mpdl_jax.terminal import err, out, printable, warn

if TYPE_CHECKING:
    from mpdl_jax.models.architecture import Architecture

Source = Annotated[
    str | None,
    Argument(metavar="[PRESET | CONFIG.yaml]", help=f"Presets: {', '.join(preset_names())}."),
]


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
        Path | None, Option(metavar="DIR", help="Copy each checkpoint here, and resume from here if the run is gone.")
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
    # Before the slow imports, so that mistakes show at once.
    config = choose_config(source, options, variant or ()) if source else None

    import jax

    from mpdl_jax.runtime import process
    from mpdl_jax.runtime.cluster import Cluster, leave_and_score
    from mpdl_jax.training import loop

    process.start(Cluster(coordinator, processes, process_id) if cluster or coordinator else None)
    config = config or choose_config(None, options, variant or ())
    algorithm, callbacks = load_extension(extend, config) if extend else (None, [])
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
    try:
        folder = loop.train(
            config,
            algorithm,
            callbacks,
            profile=profile,
            check=None if options.no_eval else fetch_judges,
            backup=backup,
        )
    except loop.Stopped as stopped:
        raise Exit(128 + stopped.signal_number) from None
    if options.no_eval or jax.process_index() > 0:
        return
    if jax.process_count() > 1:
        leave_and_score(folder)
    gc.collect()
    process.release_freed_memory()
    try:
        score_run(folder)
    except Exception:
        err.print(printable(f"The training is saved. To score it again: mpdl evaluate {folder}"))
        raise


@with_train_options
def prepare(options: TrainOptions, source: Source = None) -> None:
    """Download and tokenise all that a run needs, so that it can train on a node with no network."""
    from data_pipeline.prepare import find_sources
    from data_pipeline.prepare import prepare as prepare_data
    from mpdl_jax.models.pretrained import load_architecture, load_tokenizer, locate_model

    config = choose_config(source, options)
    find_sources(config.data, data_folder(config))
    architecture = load_architecture(config.model.base)
    tokenizer = load_tokenizer(config.model.base, config.model.system_prompt)
    locate_model(config.model.base)
    if not options.no_eval:
        fetch_judges(config, architecture)
    data = prepare_data(config.data, tokenizer, data_folder(config), config.seed)
    for corpus in data.statistics:
        out.print(printable(str(corpus)))
    for warning in data.warnings:
        warn(warning)


def fetch_judges(config: Config, architecture: "Architecture") -> None:
    """Now, not after hours of training."""
    from mpdl_jax.evaluation.scorers import scores_with_own_tokens
    from mpdl_jax.models.pretrained import locate_model

    if not scores_with_own_tokens(architecture):
        locate_model(config.evaluation.gpt2, option="--set evaluation.gpt2")
    if config.evaluation.bert:
        try:
            locate_model(config.evaluation.bert_model, option="--set evaluation.bert_model")
        except UserError as error:
            raise UserError(f"{error}\nOr leave the BERT judge out with --set evaluation.bert=false.") from error
