"""Micro-batch sizes that suit the batch and fit the device."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Traced

from data_pipeline.errors import UserError
from data_pipeline.packing import Packer, row_length
from data_pipeline.template import Template
from mpdl_jax.decoding.decoder import Decoder
from mpdl_jax.runs.state import Frozen
from mpdl_jax.runtime.devices import layout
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
    decoder: Decoder
    accumulate: dict[int, Compiled]  # By rows.
    measure: Compiled


class Fit(NamedTuple):
    rows: int  # In one device's largest micro-batch.
    bound_by: Literal["the batch", "machine.micro_batch_tokens", "the platform", "memory"]
    program: Compiled | None  # For that many rows, if it had to be compiled.


@dataclass(frozen=True)
class Planner:
    """It needs only the shapes of `state` and `frozen`. `limit` is one device's bytes, if it has a limit."""

    config: Config
    programs: Programs
    template: Template
    state: TrainState
    frozen: Frozen
    limit: int | None
    sentence_ends: tuple[int, ...] = ()

    @property
    def packer(self) -> Packer:
        length = row_length(self.config.data.max_tokens, self.template)
        return Packer(length, (), self.programs.devices.count, self.template)

    def fit_rows(self, pair_tokens: float) -> Fit:
        """`pair_tokens` is an average example's length, without the template's prefix."""
        asked, usual = self.config.machine.micro_batch_tokens, self._usual_rows(pair_tokens)
        most = max(1, (asked or self._platform_tokens()) // self.packer.row_length)
        fit = Fit(math.ceil(usual + usual**0.5 / 2), "the batch", None)
        if most < fit.rows:
            fit = Fit(most, "machine.micro_batch_tokens" if asked else "the platform", None)
        if asked or not self.limit:
            return fit
        free = USABLE_SHARE * self.limit - self.resident_bytes()
        while free > 0:
            program = self.trace_accumulate(fit.rows).lower().compile()
            if (needed := scratch_bytes(program)) <= free:
                return fit._replace(program=program)
            if fit.rows == 1:
                break
            fit = Fit(max(1, int(0.9 * fit.rows * free / needed)), "memory", None)
        raise DoesNotFit(
            "The model and its optimizer do not fit this device. Choose a smaller --base-model, train adapters with "
            "--set model.adapter_rank=8, or use several devices with --set machine.shard_state=true."
        )

    def compile(self, pair_tokens: float) -> Fitted:
        """Compiles every size now, so that no later step waits for the compiler."""
        platform = self.programs.devices.platform
        rows, _, program = self.fit_rows(pair_tokens)
        compiled = {rows: program} if program else {}
        # The most useful first. A small size takes what is left over, and two neighbours add up to any number of rows.
        middle = min(int(self._usual_rows(pair_tokens)), int(0.8 * rows))
        count = 2 if self._backbone.sizes.is_deep else platform.micro_batch_sizes
        sizes = tuple(sorted(set((rows, math.ceil(0.4 * rows), middle, middle + 1)[:count]) - {0}))
        with ThreadPoolExecutor(None if platform.parallel_compiles else 1) as pool:
            pending = {n: pool.submit(self.trace_accumulate(n).lower().compile) for n in sizes if n not in compiled}
            measure = pool.submit(self.trace_measure(rows).lower().compile)
            compiled |= {size: future.result() for size, future in pending.items()}
        packer = replace(self.packer, sizes=sizes)
        return Fitted(packer, self.decoder(), {size: compiled[size] for size in sizes}, measure.result())

    def decoder(self) -> Decoder:
        """Two passes in one loop need twice the scratch memory of one, so where that is short they take turns."""
        devices, backbone, most = self.programs.devices, self._backbone, self.config.data.max_tokens
        together = self.frozen.base is not None or devices.platform.stack_towers
        if together and self.limit:
            sizes, rows = backbone.sizes, devices.round_up(self.config.training.batch_size) // devices.count
            slots = rows * (2 * most + 4 + len(self.template.prefix + self.template.suffix))
            numbers = 2 * sizes.layers * sizes.key_value_heads * sizes.head_size * slots
            tables = 0
            if self.frozen.base is None:  # Whole towers are copied into one stack.
                numbers += sum(array.size for array in jax.tree.leaves(backbone))
                tables = sum(table.size for table in jax.tree.leaves((backbone.embedding, backbone.own_head)))
            one = np.dtype(devices.platform.compute_type).itemsize * numbers + 4 * tables
            together = STACKING_MARGIN * 2 * one <= USABLE_SHARE * self.limit - self.resident_bytes()
        return Decoder(devices, self.template, most, together, self.sentence_ends)

    def resident_bytes(self) -> int:
        """What stays on one device between programs: the state, the gradient sums and what is frozen."""
        totals = [self.programs.totals_layout(tower) for tower in self.state.towers]
        arrays = jax.tree.leaves((self.state, totals, self.frozen))
        return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)

    def trace_accumulate(self, rows: int) -> Traced:
        tower, scale = self.state.towers.forward, self.state.optimizer.loss_scale
        arguments = (
            tower,
            self.frozen.base,
            self.programs.totals_layout(tower),
            self._batch(rows),
            self.schedule(),
            scale,
        )
        return Programs.accumulate.trace(self.programs, *flatten_modules(arguments))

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
        return 2 * self.config.training.batch_size * pair_tokens / self.packer.devices / self.packer.row_length


def scratch_bytes(program: Compiled) -> int:
    """What it needs on one device beyond its arguments."""
    sizes: Any = program.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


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
