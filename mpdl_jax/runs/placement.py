"""In which type and on which devices a run's weights are kept, chosen from their sizes before any are read."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import jax

from data_pipeline.errors import UserError
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.tensors import blank_backbone
from mpdl_jax.runs.state import base_layout
from mpdl_jax.runtime.devices import Devices, device_bytes
from mpdl_jax.runtime.platform import cpu_features
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG, given_keys
from mpdl_jax.terminal import warn

USABLE_SHARE = 0.85  # The rest is left to fragmentation.
PROCESS_BYTES = 1.2e9  # Python, the libraries and the compiler, where the host is the device.
LEAST_SCRATCH_BYTES = 0.4e9
WIDE = 2048  # One tower of such a model keeps all cores busy, and its scratch memory is gigabytes.
TRAINED_COPIES = 4  # A weight, its gradient and Adam's two moments.


class DoesNotFit(UserError):
    pass


class Placement(NamedTuple):
    devices: Devices
    weight_bits: int


def usable_bytes(config: Config, devices: Devices, limit: int | None = None) -> float:
    """Of one device. `limit` is for a device that is not at hand."""
    asked, found = config.machine.memory_gb, limit or devices.memory_limit()
    if devices.platform.kind == "cpu":  # With swap, a host can be asked for more than it has.
        return USABLE_SHARE * (asked * 1e9 if asked else found) - PROCESS_BYTES / len(devices.local)
    return USABLE_SHARE * (min(asked * 1e9, found) if asked else found)


def place(
    config: Config,
    sizes: Architecture,
    devices: Devices,
    trained_in: str | None,
    training: bool,
    limit: int | None = None,
) -> Placement:
    """The most exact way that fits. `trained_in` is a stored run's compute type."""
    machine, adapters = config.machine, bool(config.model.adapter_rank)
    usable, kinds = usable_bytes(config, devices, limit), _compute_types(config, devices, trained_in)
    if devices.platform.kind == "cpu" and sizes.width >= WIDE:
        devices = replace(devices, platform=replace(devices.platform, tower_threads=False, frugal=True))
    asked = config.model.weight_bits
    for bits, kind in product([asked, 8] if adapters else [asked], kinds):
        typed = replace(devices, platform=replace(devices.platform, compute_type=kind))
        if adapters and devices.count > 1:  # A base that leaves less than a third of a device is split among them.
            is_large = _needed(config, sizes, Placement(typed, bits), training) > 2 / 3 * usable
            typed = replace(typed, shard_base=machine.shard_state or is_large)
        placement = Placement(typed if training or typed.shard_base else typed.first(), bits)
        if (needed := _needed(config, sizes, placement, training)) > usable:
            continue
        if bits != asked and training and "model.weight_bits" in given_keys(config):
            way = f"Set model.weight_bits to 8 in the run's {CONFIG}" if trained_in else "Add --set model.weight_bits=8"
            raise DoesNotFit(f"{config.model.base} does not fit in 16 bits. {way}.")
        if (bits, kind) != (asked, kinds[0]):
            way = "8 bits" if bits != asked else kind
            warn(f"{config.model.base} does not fit this machine in {kinds[0]}, so it is kept in {way}.")
        return placement
    advice = "Train adapters with --set model.adapter_rank=8, or use" if training and not adapters else "Use"
    raise DoesNotFit(
        f"{config.model.base} needs at least {needed / 1e9:.1f} GB on each device, and {max(usable, 0) / 1e9:.1f} GB "
        f"can be used. {advice} a smaller base, more memory, or more devices with machine.shard_state."
    )


def _compute_types(config: Config, devices: Devices, trained_in: str | None) -> list[str]:
    """In order of preference. Any CPU can multiply in bfloat16, if slowly, which halves a frozen base."""
    machine, adapters, kind = config.machine, bool(config.model.adapter_rank), devices.platform.compute_type
    if devices.platform.kind != "cpu" or machine.compute_type != "auto":
        return [kind]
    if trained_in == "float32" and not (adapters and machine.use_amx and "amx_bf16" in cpu_features()):
        kind = "float32"
    return [kind, "bfloat16"] if adapters else [kind]


def _needed(config: Config, sizes: Architecture, placement: Placement, training: bool) -> float:
    devices, rank, blank = placement.devices, config.model.adapter_rank, blank_backbone(sizes)
    frozen, tower = 0, sum(array.size for array in jax.tree.leaves(blank))
    if rank:
        frozen = device_bytes(base_layout(sizes, placement.weight_bits, devices))
        tower = rank * sum(sum(array.shape) for array in jax.tree.leaves(blank.blocks) if array.ndim > 1)
    copies = 2 * TRAINED_COPIES / (devices.count if config.machine.shard_state else 1) if training else 1
    return frozen + 4 * copies * tower + LEAST_SCRATCH_BYTES
