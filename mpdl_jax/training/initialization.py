"""From a config to a state on the devices: a new run from a base model or another run, or an old one resumed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from data_pipeline.buckets import absolute
from data_pipeline.corpora import is_path
from data_pipeline.errors import UserError
from data_pipeline.prepare import find_sources
from data_pipeline.prepared import PreparedData
from data_pipeline.sizing import needed_tokens
from data_pipeline.spec import MOST_TOKENS
from data_pipeline.template import Template
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.method.paper import paper_algorithm
from mpdl_jax.method.pieces import Algorithm
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.models.pretrained import BaseModel, load_architecture, load_base_model, load_tokenizer
from mpdl_jax.models.tensors import blank_backbone
from mpdl_jax.runs.best import choose_step
from mpdl_jax.runs.checkpoints import OPTIMIZER, OWN_DISCRIMINATORS, WEIGHTS, Checkpoints
from mpdl_jax.runs.folder import (
    FORMAT,
    Manifest,
    RunFolder,
    data_folder,
    prepare_in,
    style_checksums,
    style_folder,
)
from mpdl_jax.runs.migration import upgraded_optimizer
from mpdl_jax.runs.placement import place
from mpdl_jax.runs.sameness import LOCATIONS, as_resumed, require_same, require_same_model
from mpdl_jax.runs.sharing import is_chat
from mpdl_jax.runs.state import Frozen, put_base
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import flatten, given_keys, marking_given, with_corpora, with_overrides
from mpdl_jax.settings.recipes import with_persona
from mpdl_jax.terminal import err, printable, warn
from mpdl_jax.training.cost import announce_cost
from mpdl_jax.training.kernels import training_devices
from mpdl_jax.training.state import TrainState, checkpoint_items, from_items, initial_state, state_layout

TRAINED_ON = ("dialogue", "transfer", "style_text", "styled_replies")
LIBRARIES = ("mpdl-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")
Teach = Callable[[Config, Tokenizer, Path], None]  # It leaves teacher.jsonl in a new run's folder.


class Start(NamedTuple):
    run: RunFolder
    algorithm: Algorithm
    tokenizer: Tokenizer
    data: PreparedData
    devices: Devices
    state: TrainState | None  # None, like the next, if nothing is left to do.
    frozen: Frozen | None
    step: int  # The last one that is done.
    more_data: Sequence[PreparedData] = ()  # Of the further target styles.


def resolve(config: Config) -> Config:
    """Makes paths absolute, so that the stored config works from any folder."""
    flat = flatten(config.model_dump())
    changes = with_corpora(flat, lambda name: absolute(name, "a corpus") if is_path(name) else name)
    keywords = {"teacher.name": ("base", "none")}
    for key in ("model.base", "teacher.name", "evaluation.gpt2"):
        if flat[key] not in keywords.get(key, ()) and os.path.isdir(folder := os.path.expanduser(flat[key])):  # noqa: PTH111, PTH112 (these never raise)
            changes[key] = str(Path(folder).absolute())
    if config.model.init_from:
        changes["model.init_from"] = absolute(config.model.init_from, "--init-from")
    if config.machine.data_dir:
        changes["machine.data_dir"] = str(data_folder(config).absolute())
    if all(view.method.transfer != config.method.transfer for view in config.each_style):
        err.print("There are no transfer pairs, so this trains as `unpaired`: by denoising and back-translation.")
        changes["method.transfer"] = "unpaired"
    return with_persona(with_overrides(config, changes))


def start_new(config: Config, folder: Path, algorithm: Algorithm | None = None, teach: Teach | None = None) -> Start:
    """`algorithm` is a researcher's own."""
    for view in config.each_style:
        find_sources(view.data, data_folder(config))
    if algorithm and len({view.method.transfer for view in config.each_style}) > 1:
        raise UserError(
            "Your algorithm serves every style, and only some have pairs. Add --set method.transfer=unpaired."
        )
    if config.model.init_from:
        return _start_from(RunFolder.open(config.model.init_from), config, folder, algorithm, teach)
    tokenizer = load_tokenizer(config.model.base, config.model.system_prompt)
    architecture = load_architecture(config.model.base)
    config = fitted(config, architecture, tokenizer)
    config, devices = placed(config, architecture, tokenizer.template)
    announce_cost(config, devices)
    base = load_base_model(config.model.base, tokenizer=tokenizer)
    data, *more = every = _prepared(folder, config, tokenizer, teach)
    manifest = Manifest(
        first_format=FORMAT,
        architecture=base.architecture.describe(),
        template=tokenizer.template,
        base=(config.model.base, base.revision),
        algorithm=algorithm.describe() if algorithm else None,
        compute_type=devices.platform.compute_type,
        chat=any(map(_has_a_chats_style, every)),
        checksums=_checksums(every, config) | {"base_model": base.checksum},
        versions=library_versions(),
    )
    algorithm = algorithm or paper_algorithm(config.of_style(0))
    backbone = blank_backbone(base.architecture) if config.model.adapter_rank else base.backbone()
    frozen = _put_frozen(base if config.model.adapter_rank else base.embeddings, config, devices)
    state = _put_initial_state(config, backbone, tokenizer.template, devices, algorithm)
    return Start(RunFolder(folder, manifest, config), algorithm, tokenizer, data, devices, state, frozen, 0, more)


def _start_from(
    other: RunFolder, config: Config, folder: Path, algorithm: Algorithm | None, teach: Teach | None
) -> Start:
    """With that run's weights. The optimizer, the schedule and the step count begin anew."""
    require_same_model(other, config)
    checkpoints, tokenizer = Checkpoints.of(other.path), other.tokenizer
    step = choose_step(other)
    if config.model.system_prompt != other.config.model.system_prompt:
        tokenizer = load_tokenizer(config.model.base, config.model.system_prompt)
    config, devices = placed(fitted(config, other.architecture, tokenizer), other.architecture, tokenizer.template)
    data, *more = every = _prepared(folder, config, tokenizer, teach)
    was, now = other.manifest.checksums, _checksums(every, config)
    same_text = all(was.get(role) == now.get(role) for role in was | now if role.endswith(TRAINED_ON))
    changes: dict[str, Any] = {
        "first_format": FORMAT,
        "template": tokenizer.template,
        "init_step": step,
        "changes": [],
        "compute_type": devices.platform.compute_type,
        "chat": any(map(_has_a_chats_style, every)),
        "inherits_a_chat": other.manifest.inherits_a_chat or (is_chat(other) and not same_text),
        "files": {},
        "algorithm": algorithm.describe() if algorithm else None,
        "checksums": _checksums(every, config) | {"base_model": other.manifest.checksums.get("base_model", "")},
        "versions": library_versions(),
    }
    run = RunFolder(folder, other.manifest.model_copy(update=changes), config)
    algorithm = algorithm or paper_algorithm(config.of_style(0))
    frozen = _stored_frozen(RunFolder(other.path, other.manifest, config), devices)
    blank = blank_backbone(run.architecture)
    items = checkpoint_items(_put_initial_state(config, blank, tokenizer.template, devices, algorithm))
    same_kind = config.method.discriminator == other.config.method.discriminator
    for item in WEIGHTS if same_kind else WEIGHTS[:2]:
        items[item] = checkpoints.restore(step, item, items[item])
    note = "" if same_kind else " The discriminators are of another kind, so they start untrained."
    note += " Your own discriminators start untrained." if OWN_DISCRIMINATORS in items else ""
    err.print(printable(f"Starting from the weights of {other.path} at step {step}.{note}"))
    return Start(run, algorithm, tokenizer, data, devices, from_items(items), frozen, 0, more)


def resume(config: Config, stored: RunFolder, algorithm: Algorithm | None = None) -> Start:
    run, tokenizer = as_resumed(stored, config), stored.tokenizer
    config = run.config
    data, *more = every = [stored.prepare(view, number) for number, view in enumerate(config.each_style)]
    require_same(stored, config, _checksums(every, config), algorithm.describe() if algorithm else None)

    algorithm, checkpoints = algorithm or paper_algorithm(config.of_style(0)), Checkpoints.of(stored.path)
    devices = Devices.of(jax.devices(), config.machine.compute_type)
    layout = checkpoint_items(
        state_layout(config, stored.architecture, tokenizer.template, devices, algorithm.discriminators)
    )
    step = checkpoints.newest_whole(layout if checkpoints.has_optimizer() else WEIGHTS) or 0
    if step >= config.training.steps:
        return Start(_as_finished(stored, config, data), algorithm, tokenizer, data, devices, None, None, step)
    if not checkpoints.has_optimizer():
        raise UserError(
            f"{stored.path} is finished and keeps no optimizer state, so it cannot go on. "
            f"Start from its weights with --init-from {stored.path} and another --out."
        )
    config, devices = placed(config, stored.architecture, tokenizer.template, stored.manifest.compute_type)
    run = replace(run, config=config)
    items = {item: checkpoints.restore(step, item, tree) for item, tree in layout.items() if item != OPTIMIZER}
    restore, freeze = partial(checkpoints.restore, step, OPTIMIZER), config.method.freeze_steps
    items[OPTIMIZER] = upgraded_optimizer(restore, checkpoints.format(step), layout[OPTIMIZER], freeze)
    return Start(run, algorithm, tokenizer, data, devices, from_items(items), _stored_frozen(run, devices), step, more)


def _as_finished(stored: RunFolder, config: Config, data: PreparedData) -> RunFolder:
    """A finished run's settings are a record. Only its length, and where its files have moved to, can change."""
    same_test = data.checksums.get("test") == stored.manifest.checksums.get("test")
    flat, keys = flatten(config.model_dump()), [key for key in LOCATIONS if key != "data.test" or same_test]
    changes = {key: flat[key] for key in ("training.steps", *keys)}
    return RunFolder(stored.path, stored.manifest, with_overrides(stored.config, changes))


def library_versions() -> dict[str, str]:
    return {name: next((d.version for d in metadata.distributions(name=name)), "unknown") for name in LIBRARIES}


def fitted(config: Config, architecture: Architecture, tokenizer: Tokenizer) -> Config:
    """With a data.max_tokens that holds the user's own text, unless one is given."""
    config = within_positions(config, architecture, tokenizer.template)
    most = min((require_fitting(config, architecture, tokenizer.template) - 1) // 2, MOST_TOKENS)
    if "data.max_tokens" in given_keys(config):
        return config
    if (
        needed := max(needed_tokens(one.data, tokenizer, data_folder(config), most) for one in config.each_style)
    ) > config.data.max_tokens:
        err.print(f"To hold your text, data.max_tokens is {needed} and not {config.data.max_tokens}.")
    return with_overrides(config, {"data.max_tokens": needed})


def within_positions(config: Config, architecture: Architecture, template: Template) -> Config:
    """A taught run's recipe leaves room for conversations, which a model with few positions does without."""
    if "data.max_tokens" in given_keys(config) or not (config.has_teacher or config.data.styled_dialogue):
        return config
    half = (template.room_in(architecture.positions, "Shorten model.system_prompt") - 1) // 2
    data = config.data.model_copy(update={"max_tokens": min(config.data.max_tokens, half)})
    return marking_given(config.model_copy(update={"data": data}), given_keys(config))


def placed(
    config: Config, architecture: Architecture, template: Template, trained_in: str | None = None
) -> tuple[Config, Devices]:
    """All devices, and the config with the bits that fit them. It refuses a model that cannot fit."""
    found = Devices.of(jax.devices(), config.machine.compute_type)
    devices, bits = place(config, architecture, found, trained_in, training=True)
    if bits != config.model.weight_bits:
        config = with_overrides(config, {"model.weight_bits": bits})
    return config, training_devices(devices, config, architecture, template)


def _prepared(folder: Path, config: Config, tokenizer: Tokenizer, teach: Teach | None) -> list[PreparedData]:
    """For each target style."""
    every = []
    for number, view in enumerate(config.each_style):
        if teach and config.has_teacher:
            teach(view, tokenizer, style_folder(folder, config, number))
        every.append(data := prepare_in(style_folder(folder, config, number), view, tokenizer))
        if view.method.transfer == "paired" and not len(data.train.transfer_s0):
            raise UserError(
                "There are no transfer pairs. Give some as --transfer, or add --set method.transfer=unpaired."
            )
    return every


def _checksums(every: Sequence[PreparedData], config: Config) -> dict[str, str]:
    return {role: value for n, data in enumerate(every) for role, value in style_checksums(data, config, n).items()}


def _has_a_chats_style(data: PreparedData) -> bool:
    return any(corpus.contacts is not None for corpus in data.statistics if corpus.role in TRAINED_ON[1:])


def require_fitting(config: Config, architecture: Architecture, template: Template) -> int:
    """Returns the positions that the template leaves."""
    advice = "Lower data.max_tokens" + (", or shorten model.system_prompt" if config.model.system_prompt else "")
    room = template.room_in(architecture.positions, advice, 2 * config.data.max_tokens + 1)
    default = 0 if config.model.adapter_rank else Config().model.dropout
    if not architecture.drops_states and config.model.dropout not in (0, default):
        warn(f"model.dropout has no effect on a {architecture.model_type} model. It has only model.attention_dropout.")
    if config.model.form == "routed" and template.prefix:
        raise UserError(
            f"{config.model.base} needs its template's tokens before a source, and the routed form has no place for "
            "them. Add --set model.form=joint."
        )
    return room


def _put_initial_state(
    config: Config, backbone: Backbone, template: Template, devices: Devices, algorithm: Algorithm
) -> TrainState:
    state = initial_state(config, backbone, template, algorithm.discriminators)
    return devices.put(state, jax.tree.map(devices.sliced, state) if config.machine.shard_state else devices.replicated)


def _stored_frozen(run: RunFolder, devices: Devices) -> Frozen:
    return _put_frozen(run.base() if run.config.model.adapter_rank else run.embeddings(), run.config, devices)


def _put_frozen(kept: BaseModel | np.ndarray, config: Config, devices: Devices) -> Frozen:
    """`kept` is the whole base under adapters, or else only its embeddings."""
    if isinstance(kept, BaseModel):
        return Frozen(put_base(kept, config.model.weight_bits, devices), None)
    return devices.put(Frozen(None, kept), devices.replicated)  # type: ignore[arg-type]
