"""Micro-batch sizes that suit the batch and fit the device."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Traced

from data_pipeline.errors import UserError
from data_pipeline.packing import Packer
from mpdl_jax.method.terms import LOSSES
from mpdl_jax.runtime.devices import Devices, layout
from mpdl_jax.runtime.flat import flatten_modules
from mpdl_jax.settings.config import Config
from mpdl_jax.training.programs import Programs, Schedule
from mpdl_jax.training.state import TrainState

USABLE_SHARE = 0.85  # The rest is left to fragmentation.
STACKING_MARGIN = 1.15  # Over the weights and caches, for logits and the like.
ADVICE = (
    "Lower --set machine.micro_batch_tokens=N, or add --set machine.rematerialize=true. With several devices, "
    "add --set machine.shard_state=true. If it was decoding, lower --batch-size."
)


class DoesNotFit(UserError):
    pass


class Fitted(NamedTuple):
    packer: Packer
    accumulate: dict[int, Compiled]  # By rows.
    measure: Compiled


class Fit(NamedTuple):
    rows: int  # In one device's largest micro-batch.
    bound_by: Literal["the batch", "machine.micro_batch_tokens", "the platform", "memory"]
    program: Compiled | None  # For that many rows, if it had to be compiled.


def fit_rows(
    programs: Programs, state: TrainState, packer: Packer, config: Config, pair_tokens: float, limit: int | None
) -> Fit:
    """`pair_tokens` is an average example's length, and `limit` one device's bytes."""
    asked, usual = config.machine.micro_batch_tokens, _usual_rows(config, packer, pair_tokens)
    most = max(1, (asked or programs.devices.platform.micro_batch_tokens) // packer.row_length)
    fit = Fit(math.ceil(usual + usual**0.5 / 2), "the batch", None)
    if most < fit.rows:
        fit = Fit(most, "machine.micro_batch_tokens" if asked else "the platform", None)
    if asked or not limit:
        return fit
    free = USABLE_SHARE * limit - resident_bytes(programs, state)
    while free > 0:
        program = trace_accumulate(programs, state, packer, fit.rows).lower().compile()
        if (needed := scratch_bytes(program)) <= free:
            return fit._replace(program=program)
        if fit.rows == 1:
            break
        fit = Fit(max(1, int(0.9 * fit.rows * free / needed)), "memory", None)
    raise DoesNotFit(
        "The model and its optimizer do not fit this device. Choose a smaller --base-model, "
        "or use several devices with --set machine.shard_state=true."
    )


def compile_to_fit(programs: Programs, state: TrainState, packer: Packer, config: Config, pair_tokens: float) -> Fitted:
    """Compiles every size now, so that no later step waits for the compiler."""
    devices, platform = programs.devices, programs.devices.platform
    rows, _, program = fit_rows(programs, state, packer, config, pair_tokens, devices.memory_limit())
    compiled = {rows: program} if program else {}
    # The most useful first. A small size takes what is left over, and two neighbours add up to any number of rows.
    middle = min(int(_usual_rows(config, packer, pair_tokens)), int(0.8 * rows))
    sizes = tuple(sorted(set((rows, math.ceil(0.4 * rows), middle, middle + 1)[: platform.micro_batch_sizes]) - {0}))
    with ThreadPoolExecutor(None if platform.parallel_compiles else 1) as pool:
        pending = {
            size: pool.submit(trace_accumulate(programs, state, packer, size).lower().compile)
            for size in sizes
            if size not in compiled
        }
        measure = pool.submit(trace_measure(programs, state, packer, rows).lower().compile)
        compiled |= {size: future.result() for size, future in pending.items()}
    return Fitted(replace(packer, sizes=sizes), {size: compiled[size] for size in sizes}, measure.result())


def decoding_devices(programs: Programs, state: TrainState, config: Config, limit: int | None) -> Devices:
    """Stacked towers need twice the scratch memory of one, so where that is short they take turns."""
    devices, tower = programs.devices, state.towers.forward
    if not limit:
        return devices
    tables, (_, width) = jax.tree.leaves((tower.embedding, tower.own_head)), jax.tree.leaves(tower.embedding)[0].shape
    slots = devices.round_up(config.training.batch_size) // devices.count * (2 * config.data.max_tokens + 5)
    numbers = sum(array.size for array in jax.tree.leaves(tower)) + 2 * len(tower.blocks) * width * slots
    one = np.dtype(devices.platform.compute_type).itemsize * numbers + 4 * sum(table.size for table in tables)
    if STACKING_MARGIN * 2 * one <= USABLE_SHARE * limit - resident_bytes(programs, state):
        return devices
    return replace(devices, platform=replace(devices.platform, stack_towers=False))


def scratch_bytes(program: Compiled) -> int:
    """What it needs on one device beyond its arguments."""
    sizes: Any = program.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def resident_bytes(programs: Programs, state: TrainState) -> int:
    """What stays on one device between programs: the state, the gradient sums and the frozen embeddings."""
    arrays = jax.tree.leaves((state, [programs.totals_layout(tower) for tower in state.towers]))
    elements = sum(math.prod(array.sharding.shard_shape(array.shape)) for array in arrays)
    return 4 * (elements + math.prod(jax.tree.leaves(state.towers.forward.embedding)[0].shape))


def trace_accumulate(programs: Programs, state: TrainState, packer: Packer, rows: int) -> Traced:
    tower, devices = state.towers.forward, programs.devices
    batch = layout(packer.blank(rows), devices.by_rows)
    arguments = (tower, programs.totals_layout(tower), batch, schedule_layout(devices), state.optimizer.loss_scale)
    return Programs.accumulate.trace(programs, *flatten_modules(arguments))


def trace_measure(programs: Programs, state: TrainState, packer: Packer, rows: int) -> Traced:
    batch = layout(packer.blank(rows), programs.devices.by_rows)
    return Programs.measure.trace(programs, flatten_modules(state.towers.forward), batch)


def schedule_layout(devices: Devices) -> Schedule:
    return layout(Schedule(np.float32(0), np.zeros(len(LOSSES), np.float32)), devices.replicated)


def _usual_rows(config: Config, packer: Packer, pair_tokens: float) -> float:
    """A tower sees 2b supervised examples a step, and as many dual ones. Each half should fit one micro-batch."""
    return 2 * config.training.batch_size * pair_tokens / packer.devices / packer.row_length


@contextmanager
def advice_when_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if not isinstance(error, MemoryError) and not any(
            s in str(error) for s in ("RESOURCE_EXHAUSTED", "Out of memory")
        ):
            raise
        raise UserError(f"The device ran out of memory. {ADVICE}") from None
