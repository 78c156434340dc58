"""From a config to a state on the devices: a new run from the base model, or an old one from its checkpoint."""

import hashlib
import os
import zlib
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from safetensors.numpy import save

from data_pipeline.corpora import is_path
from data_pipeline.errors import UserError
from data_pipeline.prepare import find_sources, prepare
from data_pipeline.prepared import PreparedData
from data_pipeline.storage import replacing, write_text
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.method.algorithm import Algorithm
from mpdl_jax.method.mappings import Towers
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.pretrained import BaseModel, load_base_model
from mpdl_jax.models.pretrained.gpt2_config import describe_architecture
from mpdl_jax.runs.checkpoints import OPTIMIZER, WEIGHTS, Checkpoints
from mpdl_jax.runs.folder import CONFIG, EMBEDDINGS, FORMAT, MANIFEST, Manifest, RunFolder, data_folder
from mpdl_jax.runs.migration import restore_optimizer
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import flatten, to_yaml, with_overrides
from mpdl_jax.terminal import err, warn
from mpdl_jax.training.engine import Engine
from mpdl_jax.training.kernels import training_devices
from mpdl_jax.training.state import TrainState, initial_state, state_layout

SOURCES = ("data.dialogue", "data.transfer", "data.style_text", "data.test")
# A resumed run may change these. The corpora and the base model are compared by checksum instead.
FREE = ("name", "machine.", "generation.", "evaluation.", "training.steps", "model.base", *SOURCES)
LIBRARIES = ("mpdl-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")


class Start(NamedTuple):
    run: RunFolder
    tokenizer: Tokenizer
    data: PreparedData
    embeddings: Float[np.ndarray, "vocabulary width"]
    devices: Devices
    state: TrainState | None  # None if no step is left.
    step: int  # The last one that is done.


def resolve(config: Config) -> Config:
    """Makes paths absolute, so that the stored config works from any folder."""
    flat = flatten(config.model_dump())
    changes: dict[str, Any] = {
        key: [str(Path(name).expanduser().absolute()) if is_path(name) else name for name in flat[key]]
        for key in SOURCES
    }
    if os.path.isdir(base := os.path.expanduser(config.model.base)):  # noqa: PTH111, PTH112 (these never raise)
        changes["model.base"] = str(Path(base).absolute())
    if config.machine.data_dir:
        changes["machine.data_dir"] = str(data_folder(config).absolute())
    if config.method.transfer == "paired" and config.data.style_text and not config.data.transfer:
        err.print("There are no transfer pairs, so this trains as `unpaired`: by denoising and back-translation.")
        changes["method.transfer"] = "unpaired"
    return with_overrides(config, changes)


def start_new(config: Config, folder: Path) -> Start:
    find_sources(config.data, data_folder(config))
    base = load_base_model(config.model.base)
    require_positions(config, base.architecture)
    data = prepare(config.data, base.tokenizer, data_folder(config), config.seed)
    manifest = Manifest(
        architecture=describe_architecture(base.architecture),
        checksums=data.checksums | {"base_model": _checksum(base)},
        versions=library_versions(),
    )
    devices = training_devices(config, base.architecture)
    shardings = jax.tree.map(lambda array: array.sharding, state_layout(config, base.architecture, devices))
    state = devices.put(initial_state(config, base.architecture, base.tensors), shardings)
    return Start(
        RunFolder(folder, manifest, config),
        base.tokenizer,
        data,
        base.tensors["wte.weight"],
        devices,
        state,
        0,
    )


def library_versions() -> dict[str, str]:
    return {name: next((d.version for d in metadata.distributions(name=name)), "unknown") for name in LIBRARIES}


def require_positions(config: Config, architecture: Architecture) -> None:
    if 2 * config.data.max_tokens + 2 > architecture.positions:
        raise UserError(f"{config.model.base} has only {architecture.positions} positions. Lower data.max_tokens.")


def resume(config: Config, stored: RunFolder) -> Start:
    kept = {
        f"machine.{key}": value
        for key, value in stored.config.machine
        if key not in (*config.machine.model_fields_set, "out")
        and (key != "data_dir" or data_folder(stored.config).is_dir())
    }
    config = with_overrides(config, kept)
    _require_same(stored, setting_differences(stored.config, config))
    data = prepare(config.data, stored.tokenizer, data_folder(config), config.seed)
    was, now = stored.manifest.checksums, dict(data.checksums)
    same_base = config.model.base == stored.config.model.base
    now["base_model"] = was.get("base_model", "") if same_base else _checksum(load_base_model(config.model.base))
    _require_same(
        stored,
        [
            f"the {role.replace('_', ' ')} has another checksum"
            for role in sorted(was | now)
            if was.get(role) != now.get(role)
        ],
    )

    checkpoints = Checkpoints(stored.path / "checkpoints")
    devices, run = training_devices(config, stored.architecture), RunFolder(stored.path, stored.manifest, config)
    step = checkpoints.newest_whole((*WEIGHTS, OPTIMIZER) if checkpoints.has_optimizer() else WEIGHTS) or 0
    if step >= config.training.steps:
        return Start(run, stored.tokenizer, data, stored.embeddings(), devices, None, step)
    if not checkpoints.has_optimizer():
        raise UserError(
            f"{stored.path} is finished and keeps no optimizer state, so it cannot go on. Choose another --out."
        )
    layout = checkpoint_items(state_layout(config, stored.architecture, devices))
    forward, backward, discriminators = (checkpoints.restore(step, item, layout[item]) for item in WEIGHTS)
    optimizer = restore_optimizer(checkpoints, step, layout[OPTIMIZER], config.method)
    state = TrainState(Towers(forward, backward), discriminators, optimizer)
    return Start(run, stored.tokenizer, data, stored.embeddings(), devices, state, step)


def write_start(start: Start) -> None:
    run = start.run
    if start.state is not None:  # The manifest comes first: it marks the folder as a run, in the format to be written.
        write_text(run.path / MANIFEST, run.manifest.model_copy(update={"format": FORMAT}).model_dump_json(indent=1))
    if start.step == 0:
        start.tokenizer.save(run.path)
        with replacing(run.path / EMBEDDINGS) as scratch:
            scratch.write_bytes(save({"embeddings": np.ascontiguousarray(start.embeddings)}))
    write_text(run.path / CONFIG, to_yaml(run.config))
    for warning in start.data.warnings:
        warn(warning)


def build_algorithm(start: Start) -> Algorithm:
    assert start.state is not None
    corpora, tokenizer = start.data.train, start.tokenizer
    pair_tokens = 1 + float(corpora.replies.lengths.mean() + corpora.style_text.lengths.mean())
    engine = Engine(start.run.config, start.devices, start.state, start.embeddings, tokenizer.end_id, pair_tokens)
    return Algorithm(engine, corpora, tokenizer)


def checkpoint_items(state: TrainState) -> dict[str, Any]:
    return dict(zip((*WEIGHTS, OPTIMIZER), (*state.towers, state.discriminators, state.optimizer), strict=True))


def setting_differences(stored: Config, given: Config) -> list[str]:
    was, now = flatten(stored.model_dump()), flatten(given.model_dump())
    changed = [key for key in was if was[key] != now[key] and not key.startswith(FREE)]
    if given.training.steps < stored.training.steps:
        changed.append("training.steps")
    return [f"{key} was {was[key]}, and is now {now[key]}" for key in changed]


def _require_same(stored: RunFolder, differences: list[str]) -> None:
    if differences:
        listed = "".join(f"  {difference}\n" for difference in differences[:6])
        raise UserError(
            f"{stored.path} holds another experiment:\n{listed}Use its settings to resume it, or choose another --out."
        )


def _checksum(base: BaseModel) -> str:
    sums = [(name, zlib.crc32(np.ascontiguousarray(tensor))) for name, tensor in sorted(base.tensors.items())]  # type: ignore[arg-type]
    return hashlib.sha256(repr((sums, base.tokenizer.vocabulary_size)).encode()).hexdigest()
