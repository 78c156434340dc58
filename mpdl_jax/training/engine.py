"""Holds the state on the devices, and feeds the compiled programs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.packing import Examples, MicroBatch, Packer, row_length
from mpdl_jax.decoding.decoder import Decoder, Pass, row_keys
from mpdl_jax.decoding.loop import Text
from mpdl_jax.method.mappings import BACKWARD, FORWARD, REPLY, Mapping, Towers
from mpdl_jax.method.terms import LOSSES, Losses, as_examples
from mpdl_jax.models.discriminators import Discriminators
from mpdl_jax.models.dropout import Rates
from mpdl_jax.models.tower import Options
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.flat import flatten_modules, restore_modules
from mpdl_jax.runtime.process import release_freed_memory
from mpdl_jax.settings.config import Config, Decoding
from mpdl_jax.training.discrimination import BATCHES_IN_LESSON, Lesson, Sides, as_lesson
from mpdl_jax.training.memory import compile_to_fit, decoding_devices
from mpdl_jax.training.optimizer import learning_rate, loss_weights
from mpdl_jax.training.programs import Outcome, Programs, Schedule, Totals
from mpdl_jax.training.state import TrainState


class Packed(NamedTuple):
    """A micro-batch on the devices."""

    rows: int  # For each device.
    batch: MicroBatch


def programs_for(config: Config, devices: Devices) -> Programs:
    rates = Rates(config.model.dropout, config.model.attention_dropout)
    assert not (rates.attention and devices.platform.fused_attention), "cuDNN's kernel would leave out the dropout."
    options = Options(rates, config.machine.rematerialize, devices.platform)
    training = config.training.model_copy(update={"steps": 1})  # A longer run needs no new programs.
    return Programs(devices, training, options, config.machine.shard_state)


def pass_settings(config: Config, mapping: Mapping) -> Decoding:
    return config.method.reply_pass if mapping.operation == REPLY else config.method.rewrite_pass


class Engine:
    def __init__(
        self,
        config: Config,
        devices: Devices,
        state: TrainState,
        embeddings: Float[np.ndarray, "vocabulary width"],
        end_id: int,
        pair_tokens: float,
    ) -> None:
        """`pair_tokens` is the length of an average example, which the micro-batch sizes are fitted to."""
        self.config, self.devices, self.state = config, devices, state
        self.programs = programs_for(config, devices)
        decoding = decoding_devices(self.programs, state, config, devices.memory_limit())
        self.decoder = Decoder(decoding, end_id, config.data.max_tokens)
        packer = Packer(row_length(config.data.max_tokens), (), devices.count, end_id)
        self.compiled = compile_to_fit(self.programs, state, packer, config, pair_tokens)
        self.packer, self._most_rows = self.compiled.packer, 0
        self.embeddings = devices.put(embeddings, devices.replicated)
        layout = flatten_modules(Towers(*(self.programs.totals_layout(tower) for tower in state.towers)))
        zeros = partial(jax.tree.map, lambda array: jnp.zeros(array.shape, array.dtype), layout)
        self._totals = jax.jit(zeros, out_shardings=jax.tree.map(lambda array: array.sharding, layout))()

    @property
    def state(self) -> TrainState:
        return restore_modules(self._state)

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state = flatten_modules(state)

    @property
    def totals(self) -> Towers[Totals]:
        return restore_modules(self._totals)

    def decode(self, passes: Sequence[tuple[Mapping, Text, str]], step: int) -> list[Text]:
        """Each is (mapping, sources, name). Its sampling keys depend on seed, step, name and row."""

        def complete(mapping: Mapping, sources: Text, name: str) -> Pass:
            keys = row_keys(self.config.seed, name, step, len(sources.lengths))
            return Pass(self._state.towers[mapping.tower], mapping, sources, keys, pass_settings(self.config, mapping))

        return self.decoder(*(complete(*one) for one in passes))

    def weigh(self, texts: Discriminators[Text]) -> Discriminators[Float[Array, " rows"]]:
        return self.programs.weigh(self._state.discriminators, self.embeddings, texts)

    def pack(self, losses: Losses, step: int) -> Towers[Iterable[Packed]]:
        """Each micro-batch is packed only when it is asked for, so the devices can start on the first."""
        return Towers(*(self._pack(own, self.packer) for own in as_examples(losses, self.config.seed, step)))

    def accumulate(self, micro_batches: Towers[Iterable[Packed]], step: int) -> None:
        platform, schedule, state = self.devices.platform, self._schedule(step), self._state

        def add_up(side: int) -> Totals:
            totals = self._totals[side]
            for rows, batch in micro_batches[side]:
                if not platform.queue_ahead:
                    jax.block_until_ready(totals.losses)
                if platform.keep_freed_memory and rows > self._most_rows:  # Smaller sizes' scratch cannot be reused.
                    self._most_rows = rows
                    release_freed_memory()
                program = self.compiled.accumulate[rows]
                totals = program(state.towers[side], totals, batch, schedule, state.optimizer.loss_scale)
            return totals

        self._totals = Towers(*self.devices.side_by_side(add_up, (FORWARD, BACKWARD)))

    def update(self, losses: Losses, lessons: Discriminators[Sides], step: int, request: int = 0) -> Outcome:
        """From `losses` and whatever was accumulated before. Returns as soon as the work is queued."""
        self.accumulate(self.pack(losses, step), step)
        requests = self.devices.put_local(np.full(len(self.devices.local), request, np.int32))
        schedule, padded = self._schedule(step), self._lessons(lessons)
        state, outcome = self.programs.reduce(self._state, self._totals, self.embeddings, padded, schedule, requests)
        self._state, self._totals, outcome = self.programs.update(state, self._totals, schedule, outcome)
        return outcome

    def teach(self, lessons: Discriminators[Sides]) -> None:
        self._state = self.programs.teach(self._state, self.embeddings, self._lessons(lessons))

    def measure(self, losses: Losses) -> Float[np.ndarray, " losses"]:
        packer = replace(self.packer, sizes=(max(self.packer.sizes),))
        parts = [
            self.compiled.measure(tower, batch)
            for tower, examples in zip(self._state.towers, as_examples(losses, 0, 0), strict=True)
            for _, batch in self._pack(examples, packer)
        ]
        return sum(jax.device_get(parts), np.zeros(len(LOSSES)))

    def _pack(self, examples: Sequence[Examples], packer: Packer) -> Iterator[Packed]:
        local = self.devices.local
        for batch in packer.pack(examples, local):
            yield Packed(np.shape(batch.rows.tokens)[0] // len(local), self.devices.put_local(batch))

    def _schedule(self, step: int) -> Schedule:
        weights = np.array(loss_weights(self.config.method, step), np.float32)
        return self.devices.put(
            Schedule(np.float32(learning_rate(self.config.training, step)), weights), self.devices.replicated
        )

    def _lessons(self, lessons: Discriminators[Sides]) -> Discriminators[Lesson]:
        rows = self.devices.round_up(self.config.training.batch_size)
        padded = (
            as_lesson(sides, rows * batches, self.decoder.max_tokens, self.decoder.end_id)
            for sides, batches in zip(lessons, BATCHES_IN_LESSON, strict=True)
        )
        return self.devices.put(Discriminators(*padded), self.devices.by_rows)
