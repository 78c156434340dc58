"""Micro-batch sizes that suit the batch and fit the device."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Traced

from data_pipeline.errors import UserError
from data_pipeline.packing import Packer, row_length
from data_pipeline.template import Template
from mpdl_jax.decoding.decoder import Decoder
from mpdl_jax.runs.placement import DoesNotFit
from mpdl_jax.runs.state import Frozen
from mpdl_jax.runtime.devices import Tree, device_bytes, layout
from mpdl_jax.runtime.flat import flatten_modules
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.styles import tag_count
from mpdl_jax.training.programs import Programs, Schedule
from mpdl_jax.training.state import TrainState

FEW_TOKENS = 1024  # With room for fewer in a micro-batch, an accelerator gains by recomputing.
AMPLE_BYTES = 6e9  # More than a CPU's largest micro-batches need, besides copies of the towers.
STACKING_MARGIN = 1.15  # Over the weights and caches, for logits and the like.
CACHE_MARGIN = 2.2  # Where there are only caches: they are copied once as they are put together.
ADVICE = (
    "Lower --set machine.micro_batch_tokens=N, or add --set machine.rematerialize=true. With several devices, "
    "add --set machine.shard_state=true. If it was decoding, lower --batch-size."
)


class Fitted(NamedTuple):
    packer: Packer
    decoder: Decoder
    accumulate: dict[int, Compiled]  # By rows.
    measure: Callable[[], Compiled]  # The first step need not wait for it.


class Fit(NamedTuple):
    rows: int  # In one device's largest micro-batch.
    bound_by: Literal["the batch", "machine.micro_batch_tokens", "the platform", "memory"]
    program: Compiled | None  # For that many rows, if it had to be compiled.
    rematerialize: bool


@dataclass(frozen=True)
class Planner:
    """It needs only the shapes of `state` and `frozen`. `usable` is one device's bytes."""

    config: Config
    programs: Programs
    template: Template
    state: TrainState
    frozen: Frozen
    usable: float
    sentence_ends: tuple[int, ...] = ()

    @property
    def packer(self) -> Packer:
        length = row_length(self.config.data.max_tokens, self.template)
        return Packer(length, (), self.programs.devices.count, self.template, tag_count(self.config.data))

    def fit_rows(self, pair_tokens: float) -> Fit:
        """`pair_tokens` is an average example's length, without the template's prefix."""
        asked, usual = self.config.machine.micro_batch_tokens, self._usual_rows(pair_tokens)
        most = max(1, (asked or self._platform_tokens()) // self.packer.row_length)
        fit = Fit(math.ceil(usual + usual**0.5 / 2), "the batch", None, self.config.machine.rematerialize)
        if most < fit.rows:
            fit = fit._replace(rows=most, bound_by="machine.micro_batch_tokens" if asked else "the platform")
        free, devices = self.usable - self.resident_bytes(), self.programs.devices
        # Asking the compiler first keeps it from compiling all sizes at once.
        if asked or (devices.platform.parallel_compiles and free > AMPLE_BYTES + 4 * device_bytes(self.state.towers)):
            return fit
        free /= 2 if devices.platform.tower_threads and devices.count == 1 else 1
        kept = self._shrunk(fit, free)
        is_tight = not kept or (kept.bound_by == "memory" and kept.rows * self.packer.row_length < FEW_TOKENS)
        if is_tight and not fit.rematerialize:
            recomputed = self._shrunk(fit._replace(rematerialize=True), free)
            kept = recomputed if recomputed and recomputed.rows >= 2 * (kept.rows if kept else 0) else kept
        if not kept:
            raise DoesNotFit(
                "The model and its optimizer do not fit this device. Choose a smaller --base-model, train adapters "
                "with --set model.adapter_rank=8, keep their base in 8 bits with --set model.weight_bits=8, or use "
                "several devices with --set machine.shard_state=true."
            )
        return kept

    def _shrunk(self, fit: Fit, free: float) -> Fit | None:
        while free > 0:
            try:
                program = self.trace_accumulate(fit.rows, fit.rematerialize).lower().compile()
                if (needed := float(scratch_bytes(program))) <= free:
                    return fit._replace(program=program)
            except jax.errors.JaxRuntimeError as error:  # A TPU refuses to compile what would not fit.
                if not _is_out_of_memory(error):
                    raise
                needed = 2 * free
            if fit.rows == 1:
                break
            fit = fit._replace(rows=max(1, int(0.9 * fit.rows * free / needed)), bound_by="memory")
        return None

    def compile(self, pair_tokens: float) -> Fitted:
        """Compiles every size now, so that no later step waits for the compiler."""
        platform = self.programs.devices.platform
        rows, _, program, rematerialize = self.fit_rows(pair_tokens)
        compiled = {rows: program} if program else {}
        # The most useful first. A small size takes what is left over, and two neighbours add up to any number of rows.
        middle = min(int(self._usual_rows(pair_tokens)), int(0.8 * rows))
        count = 2 if self._backbone.sizes.is_deep else platform.micro_batch_sizes
        sizes = tuple(sorted(set((rows, math.ceil(0.4 * rows), middle, middle + 1)[:count]) - {0}))
        with ThreadPoolExecutor(None if platform.parallel_compiles else 1) as pool:
            pending = {
                n: pool.submit(self.trace_accumulate(n, rematerialize).lower().compile)
                for n in sizes
                if n not in compiled
            }
            compiled |= {size: future.result() for size, future in pending.items()}
        shapes = replace(self, state=_shapes(self.state), frozen=_shapes(self.frozen))  # The arrays get donated.
        packer, measure = replace(self.packer, sizes=sizes), cache(lambda: shapes.trace_measure(rows).lower().compile())
        return Fitted(packer, self.decoder(), {size: compiled[size] for size in sizes}, measure)

    def decoder(self) -> Decoder:
        """Two passes in one loop need twice the scratch memory of one, so where that is short they take turns."""
        devices, backbone, most = self.programs.devices, self._backbone, self.config.data.max_tokens
        together = self.frozen.base is not None or devices.platform.stack_towers
        if together:
            sizes, rows = backbone.sizes, devices.round_up(self.config.training.batch_size) // devices.count
            slots = rows * (2 * most + 4 + len(self.template.prefix + self.template.suffix))
            numbers = 2 * sizes.layers * sizes.key_value_heads * sizes.head_size * slots
            tables = 0
            if self.frozen.base is None:  # Whole towers are copied into one stack.
                numbers += sum(array.size for array in jax.tree.leaves(backbone))
                tables = sum(table.size for table in jax.tree.leaves((backbone.embedding, backbone.own_head)))
            one = np.dtype(devices.platform.compute_type).itemsize * numbers + 4 * tables
            together = (
                STACKING_MARGIN if self.frozen.base is None else CACHE_MARGIN
            ) * 2 * one <= self.usable - self.resident_bytes()
        return Decoder(devices, self.template, most, together, self.sentence_ends)

    def resident_bytes(self) -> int:
        """What stays on one device between programs: the state, the gradient sums and what is frozen."""
        totals = [self.programs.totals_layout(tower) for tower in self.state.towers]
        return device_bytes((self.state, totals, self.frozen))

    def trace_accumulate(self, rows: int, rematerialize: bool) -> Traced:
        programs = replace(self.programs, options=self.programs.options._replace(rematerialize=rematerialize))
        tower, scale = self.state.towers.forward, self.state.optimizer.loss_scale
        arguments = (
            tower,
            self.frozen.base,
            self.programs.totals_layout(tower),
            self._batch(rows),
            self.schedule(),
            scale,
        )
        return Programs.accumulate.trace(programs, *flatten_modules(arguments))

    def trace_measure(self, rows: int) -> Traced:
        arguments = (self.state.towers.forward, self.frozen.base, self._batch(rows))
        return Programs.measure.trace(self.programs, *flatten_modules(arguments))

    def schedule(self) -> Schedule:
        return layout(
            Schedule(np.int32(0), np.zeros(self.programs.terms, np.float32)), self.programs.devices.replicated
        )

    @property
    def _backbone(self) -> Any:
        return self.state.towers.forward.on(self.frozen.base).backbone

    def _batch(self, rows: int) -> Any:
        return layout(self.packer.blank(rows), self.programs.devices.by_rows)

    def _platform_tokens(self) -> int:
        platform, sizes = self.programs.devices.platform, self._backbone.sizes
        return int(min(platform.micro_batch_tokens, platform.micro_batch_states / (sizes.layers * sizes.width)))

    def _usual_rows(self, pair_tokens: float) -> float:
        """A tower sees 2b supervised examples a step, and as many dual ones. Each half should fit one micro-batch."""
        training = self.config.training
        return (
            (1 + training.styled_batch_factor)
            * training.batch_size
            * pair_tokens
            / self.packer.devices
            / self.packer.row_length
        )


def _shapes(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding), tree)


def scratch_bytes(program: Compiled) -> int:
    """What it needs on one device beyond its arguments."""
    sizes: Any = program.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory"))


@contextmanager
def advice_when_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise UserError(f"The device ran out of memory. {ADVICE}") from None
