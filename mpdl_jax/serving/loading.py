"""From run folders to characters. Runs on one frozen base share its weights, and one batch."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from mpdl_jax.inference.engine.forward import FEW_SLOTS, MOST_SEQUENCES, USUAL_SLOTS, Forward, serving_shapes
from mpdl_jax.inference.engine.scheduler import Scheduler
from mpdl_jax.inference.prompted import generator_for
from mpdl_jax.inference.weights import Weights, placement_of
from mpdl_jax.method.mappings import FORWARD
from mpdl_jax.models.lora import concatenate_adapters
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runs.placement import usable_bytes
from mpdl_jax.runtime.devices import device_bytes
from mpdl_jax.serving.character import Character
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.styles import tag_count
from mpdl_jax.terminal import silenced, warn

CACHE_SHARE = 0.25  # Of the memory that the weights leave.


def load_characters(runs: Sequence[RunFolder], step: int | str | None, context: int | None) -> list[Character]:
    """Each is named after its folder."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for number, run in enumerate(runs):
        shares = run.config.model.adapter_rank and _can_batch(run.config)
        with silenced():  # Loading says the same.
            base = run.manifest.checksums["base_model"], run.architecture, placement_of(run)
        groups[base if shares else number].append(number)
    names, characters = _names(runs), {}
    for numbers in groups.values():
        first = Weights(runs[numbers[0]], step=step)
        weights = [first, *(Weights(runs[number], step=step, beside=first) for number in numbers[1:])]
        scheduler = _scheduler(weights, context) if _can_batch(first.run.config) else None
        if not scheduler:
            warn(f"{first.run.path} gives whole replies, one at a time, with its own decoding.")
        tags = [tag_count(own.run.config.data) for own in weights]
        for place, (number, own) in enumerate(zip(numbers, weights, strict=True)):
            characters[number] = Character(
                names[number], generator_for(own), scheduler, (sum(tags[:place]), sum(tags[place + 1 :]))
            )
            with silenced():
                characters[number].warm_up()
    return [characters[number] for number in range(len(runs))]


def _can_batch(config: Config) -> bool:
    """The scheduler samples from one causal pass."""
    plain = config.generation.reply.beams == 1 and not config.generation.prompted
    return plain and config.model.form == "joint" and config.method.dual != "none"


def _scheduler(weights: Sequence[Weights], context: int | None) -> Scheduler:
    first, tower = weights[0], weights[0].tower(FORWARD)
    if first.base:
        tower = Tower(first.base, None, concatenate_adapters([own.tower(FORWARD).adapters for own in weights]))
    shapes = serving_shapes(context or _room(first, tower))
    tags = sum(tag_count(own.run.config.data) for own in weights)
    return Scheduler(Forward(tower, tags, first.devices, shapes)).start()


def _room(weights: Weights, tower: Tower) -> int:
    """In tokens: as many as the platform takes, the model can use, and the memory allows."""
    sizes, platform = weights.run.architecture, weights.devices.platform
    free = usable_bytes(weights.run.config, weights.devices) - device_bytes(tower)
    each = 2 * sizes.layers * sizes.key_value_heads * sizes.head_size * np.dtype(platform.compute_type).itemsize
    affordable = max(int(CACHE_SHARE * free / each) // FEW_SLOTS * FEW_SLOTS, USUAL_SLOTS)
    return max(min(platform.serving_slots, MOST_SEQUENCES * sizes.positions, affordable), FEW_SLOTS)


def _names(runs: Sequence[RunFolder]) -> list[str]:
    names, seen = [], Counter[str]()
    for run in runs:
        seen[name := run.path.resolve().name] += 1
        names.append(name if seen[name] == 1 else f"{name}.{seen[name]}")
    return names
