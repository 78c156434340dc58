"""Making a run's folder ready for training, and telling the user what is about to happen and what is replaced."""

from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save

from data_pipeline.errors import UserError
from data_pipeline.files import checksum
from data_pipeline.in_memory import RECORDS
from data_pipeline.storage import replacing, write_text
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import EMBEDDINGS, FIXED_FILES, FORMAT, MANIFEST, RunFolder, notices, read_config
from mpdl_jax.runs.lock import require_space, results_lock
from mpdl_jax.runs.results import has_results, keep_results
from mpdl_jax.runs.sameness import differences, experiment_settings
from mpdl_jax.runtime.process import release_freed_memory
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG, corpus_names, flatten, to_yaml
from mpdl_jax.settings.schedule import describe_schedule, is_too_short_to_keep_base
from mpdl_jax.terminal import err, printable, warn
from mpdl_jax.training.initialization import Start


def require_nothing_to_lose(folder: Path, config: Config) -> None:
    """For a run without checkpoints. It was killed before its first save, or they were deleted to free space."""
    stored = RunFolder.open(folder) if (folder / CONFIG).is_file() else None
    logged = stored.last_logged_step() if stored else 0
    is_another = stored and experiment_settings(stored.config) != experiment_settings(config)
    if has_results(folder) or (stored and is_another and 0 < stored.config.training.steps <= logged):
        raise UserError(
            f"{folder} holds the logs or results of a run whose checkpoints are gone, and training would replace them. "
            "Choose another --out, or move that folder away."
        )
    if logged:
        err.print(printable(f"{folder} has no checkpoint, so this begins anew and replaces its {logged} logged steps."))


def open_folder(start: Start, checkpoints: Checkpoints) -> None:
    config, folder = start.run.config, start.run.path
    if start.state and start.frozen:
        size, machine = sum(array.nbytes for array in jax.tree.leaves(start.state)), config.machine
        best = machine.keep_best and 0 < machine.validate_every < config.training.steps
        kept = sum(step <= start.step for step in checkpoints.steps())
        copies = min(machine.keep_checkpoints + 1 + best - kept, config.training.steps - start.step)
        require_space(folder, max(copies, 1) * size + (0 if start.frozen.base else start.frozen.embeddings.nbytes))
        with results_lock(folder):
            keep_results(folder)
    if checkpoints.steps():
        was, now = (flatten(c.model_dump(exclude={"machine"})) for c in (read_config(folder / CONFIG), config))
        for difference in differences(was, now):
            err.print(printable(f"In {folder / CONFIG}, {difference}."))
    checkpoints.set_aside_after(start.step)
    _write_files(start)
    _announce(start)


def _write_files(start: Start) -> None:
    run = start.run
    manifest = run.manifest.model_copy(update={"format": FORMAT})
    if start.state is not None:  # The manifest comes first: it marks the folder as a run, in the format to be written.
        write_text(run.path / MANIFEST, manifest.model_dump_json(indent=1))
    if start.step == 0 and start.frozen:
        start.tokenizer.save(run.path)
        if start.frozen.base is None:
            with replacing(run.path / EMBEDDINGS) as scratch:
                scratch.write_bytes(save({"embeddings": np.asarray(start.frozen.embeddings.addressable_data(0))}))
    if start.state is not None and (start.step == 0 or not manifest.files):
        files = {name: checksum([run.path / name]) for name in FIXED_FILES if (run.path / name).is_file()}
        write_text(run.path / MANIFEST, manifest.model_copy(update={"files": files}).model_dump_json(indent=1))
    for path in map(Path, corpus_names(run.config)):
        if path.name.endswith(RECORDS) and not (run.path / path.name).exists():
            write_text(run.path / path.name, path.read_text(encoding="utf-8"))
    if not (run.path / CONFIG).is_file() or to_yaml(read_config(run.path / CONFIG)) != to_yaml(run.config):
        write_text(run.path / CONFIG, to_yaml(run.config))
    for warning in (warning for data in (start.data, *start.more_data) for warning in data.warnings):
        warn(warning)
    release_freed_memory()  # The host's copies of the base model are no longer needed.


def _announce(start: Start) -> None:
    config, devices, platform = start.run.config, start.devices, start.devices.platform
    for notice in notices(config):
        err.print(notice, style="yellow")
    hardware = f"{devices.count} × {platform.kind.upper()}, {platform.compute_type}"
    hardware += ", the base in 8 bits" * (config.model.weight_bits == 8) + ", the base sharded" * devices.shard_base
    err.print(printable(f"{start.run.path}: {config.model.base} on {hardware}"))
    further = [
        corpus._replace(role=f"{style.name}'s {corpus.role}")
        for style, data in zip(config.data.more_styles, start.more_data, strict=False)
        for corpus in data.statistics
        if corpus.role != "dialogue"
    ]
    for corpus in (*start.data.statistics, *further):
        for line in [str(corpus)] if start.step else corpus.lines():
            err.print(printable(line))
    if lacking := [view.data.styles[1] for view in config.each_style if view.method.transfer != config.method.transfer]:
        err.print(
            printable(f"There are no transfer pairs for {' and '.join(lacking)}, so that part trains as `unpaired`.")
        )
    if config.model.adapter_rank and not start.step and is_too_short_to_keep_base(config):
        err.print(
            "With model.keep_base, so short a run will often echo its message. Train longer, or leave that setting out."
            if config.model.keep_base
            else "The adapters learn the everyday replies too, since model.keep_base needs a longer run."
        )
    if start.step < config.training.steps:
        err.print(describe_schedule(config) + (f" Resuming after step {start.step}." if start.step else ""))
    elif start.step:
        err.print("Training is already complete.")
