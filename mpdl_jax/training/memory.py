"""Micro-batch sizes that suit the batch and fit the device."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from data_pipeline.errors import UserError
from data_pipeline.packing import MicroBatch, Packer, Share
from mpdl_jax.config import Config
from mpdl_jax.devices import Devices
from mpdl_jax.training.programs import Programs, Schedule
from mpdl_jax.training.state import TrainState
from mpdl_jax.training.terms import LOSSES

CPU_TOKENS, ACCELERATOR_TOKENS = 1152, 16384  # Larger micro-batches gain little.
USABLE_SHARE = 0.85  # The rest is left to fragmentation.
ADVICE = (
    "Lower --set machine.micro_batch_tokens=N, or add --set machine.rematerialize=true. With several devices, "
    "add --set machine.shard_state=true. If it was decoding, lower --batch-size."
)


class Fitted(NamedTuple):
    packer: Packer
    accumulate: dict[int, Compiled]  # By rows.
    measure: Compiled


def compile_to_fit(programs: Programs, state: TrainState, packer: Packer, config: Config, pair_tokens: float) -> Fitted:
    """Compiles every size now, so that no later step waits for the compiler."""
    devices, asked = programs.devices, config.machine.micro_batch_tokens
    # Before the freeze ends, a tower sees 2b examples a step. Most such steps should fit one micro-batch.
    usual = 2 * config.training.batch_size * pair_tokens / devices.count / packer.row_length
    most = asked or (CPU_TOKENS if devices.platform == "cpu" else ACCELERATOR_TOKENS)
    rows = max(1, min(math.ceil(usual + usual**0.5 / 2), most // packer.row_length))

    compiled: dict[int, Compiled] = {}
    if not asked and (limit := memory_limit(devices)):

        def scratch_bytes(rows: int) -> int:
            compiled[rows] = lower_accumulate(programs, state, packer, rows).compile()
            return compiled[rows].memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]

        rows = largest_fit(rows, scratch_bytes, USABLE_SHARE * limit - resident_bytes(programs, state))

    # Two neighbouring sizes add up to any number of rows, and a small one takes what is left over.
    middle = min(int(usual), int(0.8 * rows))
    sizes = tuple(sorted({rows, middle + 1, middle, math.ceil(0.4 * rows)} - {0}))
    with ThreadPoolExecutor() as pool:
        pending = {
            size: pool.submit(lower_accumulate(programs, state, packer, size).compile)
            for size in sizes
            if size not in compiled
        }
        measure = Programs.measure.lower(programs, state.towers.forward, _batch_layout(packer, rows, devices)).compile()
        compiled |= {size: future.result() for size, future in pending.items()}
    return Fitted(replace(packer, sizes=sizes), {size: compiled[size] for size in sizes}, measure)


def largest_fit(rows: int, scratch_bytes: Callable[[int], int], free_bytes: float) -> int:
    while free_bytes <= 0 or (needed := scratch_bytes(rows)) > free_bytes:
        if rows == 1 or free_bytes <= 0:
            raise UserError(
                "The model and its optimizer do not fit this device. Choose a smaller --base-model, "
                "or use several devices with --set machine.shard_state=true."
            )
        rows = max(1, int(0.9 * rows * free_bytes / needed))
    return rows


def memory_limit(devices: Devices) -> int | None:
    """None on a CPU."""
    return (devices.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")


def resident_bytes(programs: Programs, state: TrainState) -> int:
    """What stays on one device between programs: the state, the gradient sums and the frozen embeddings."""
    arrays = jax.tree.leaves((state, [programs.totals_layout(tower) for tower in state.towers]))
    elements = sum(math.prod(array.sharding.shard_shape(array.shape)) for array in arrays)
    return 4 * (elements + math.prod(jax.tree.leaves(state.towers.forward.embedding)[0].shape))


def lower_accumulate(programs: Programs, state: TrainState, packer: Packer, rows: int) -> Lowered:
    tower, devices = state.towers.forward, programs.devices
    schedule = Schedule(*(jax.ShapeDtypeStruct(s, np.float32, sharding=devices.whole) for s in ((), (len(LOSSES),))))  # type: ignore[arg-type]
    batch = _batch_layout(packer, rows, devices)
    return Programs.accumulate.lower(
        programs, tower, programs.totals_layout(tower), batch, schedule, state.optimizer.loss_scale
    )


def _batch_layout(packer: Packer, rows: int, devices: Devices) -> MicroBatch:
    def describe(share: Any) -> jax.ShapeDtypeStruct:
        shape = (len(share) * devices.count, *share.shape[1:])
        return jax.ShapeDtypeStruct(shape, share.dtype, sharding=devices.by_rows)

    return jax.tree.map(describe, packer.fill([], Share(rows, [])))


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
