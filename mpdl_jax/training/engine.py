"""Holds the state on the devices, and feeds the compiled programs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from data_pipeline.packing import Example, MicroBatch, Packer, Share, row_length
from mpdl_jax.config import Config
from mpdl_jax.decoding.decoder import Decoder, row_keys
from mpdl_jax.decoding.loop import Text
from mpdl_jax.devices import Devices
from mpdl_jax.machine import release_freed_memory
from mpdl_jax.model.discriminators import Discriminators
from mpdl_jax.model.dropout import Rates
from mpdl_jax.model.mappings import REPLY, Mapping, Towers
from mpdl_jax.model.tower import Options
from mpdl_jax.training.discrimination import BATCHES_IN_LESSON, Lesson, Sides, as_lesson
from mpdl_jax.training.memory import compile_to_fit
from mpdl_jax.training.optimizer import learning_rate, loss_weights
from mpdl_jax.training.programs import Outcome, Programs, Schedule
from mpdl_jax.training.state import TrainState
from mpdl_jax.training.terms import LOSSES, Losses, as_examples


def programs_for(config: Config, devices: Devices) -> Programs:
    rates = Rates(config.model.dropout, config.model.attention_dropout)
    options = Options(rates, config.machine.rematerialize, not rates.attention and devices.has_fused_attention)
    training = config.training.model_copy(update={"steps": 1})  # A longer run needs no new programs.
    return Programs(devices, training, options, config.machine.shard_state)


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
        self.decoder = Decoder(devices, end_id, config.data.max_tokens)
        self.embeddings = devices.put(embeddings, devices.whole)
        packer = Packer(row_length(config.data.max_tokens), (), devices.count, end_id)
        self.compiled = compile_to_fit(self.programs, state, packer, config, pair_tokens)
        self.packer, self._most_rows = self.compiled.packer, 0
        layout = Towers(*(self.programs.totals_layout(tower) for tower in state.towers))
        zeros = partial(jax.tree.map, lambda array: jnp.zeros(array.shape, array.dtype), layout)
        self.totals = jax.jit(zeros, out_shardings=jax.tree.map(lambda array: array.sharding, layout))()

    def decode(self, mapping: Mapping, sources: Text, step: int, name: str) -> Text:
        """One pass with the current weights. Its sampling keys depend on seed, step, `name` and row."""
        method = self.config.method
        settings = method.reply_pass if mapping.operation == REPLY else method.rewrite_pass
        keys = row_keys(self.config.seed, name, step, len(sources.lengths))
        return self.decoder(self.state.towers[mapping.tower], mapping, sources, keys, settings)

    def accumulate(self, losses: Losses, step: int) -> None:
        schedule, totals = self._schedule(step), list(self.totals)
        for side, examples in enumerate(as_examples(losses, self.config.seed, step)):
            for rows, batch in self._micro_batches(examples, self.packer):
                if self.devices.platform == "cpu":  # Its runtime takes scratch memory for all queued work at once.
                    jax.block_until_ready([total.losses for total in totals])
                if rows > self._most_rows:  # The scratch memory of smaller sizes is too small to reuse.
                    self._most_rows = rows
                    release_freed_memory()
                totals[side] = self.compiled.accumulate[rows](
                    self.state.towers[side], totals[side], batch, schedule, self.state.optimizer.loss_scale
                )
        self.totals = Towers(*totals)

    def update(self, losses: Losses, lessons: Discriminators[Sides], step: int, request: int = 0) -> Outcome:
        """Returns as soon as the work is queued."""
        self.accumulate(losses, step)
        requests = self.devices.assemble(lambda _: np.array([request], np.int32))
        schedule, padded = self._schedule(step), self._lessons(lessons)
        state, outcome = self.programs.reduce(self.state, self.totals, self.embeddings, padded, schedule, requests)
        self.state, self.totals, outcome = self.programs.update(state, self.totals, schedule, outcome)
        return outcome

    def teach(self, lessons: Discriminators[Sides]) -> None:
        self.state = self.programs.teach(self.state, self.embeddings, self._lessons(lessons))

    def measure(self, losses: Losses) -> Float[np.ndarray, " losses"]:
        packer = replace(self.packer, sizes=(max(self.packer.sizes),))
        parts = [
            self.compiled.measure(tower, batch)
            for tower, examples in zip(self.state.towers, as_examples(losses, 0, 0), strict=True)
            for _, batch in self._micro_batches(examples, packer)
        ]
        return sum(jax.device_get(parts), np.zeros(len(LOSSES)))

    def _micro_batches(self, examples: Sequence[Example], packer: Packer) -> Iterator[tuple[int, MicroBatch]]:
        def fill(shares: list[Share], device: int) -> MicroBatch:
            return packer.fill(examples, shares[device])

        for shares in packer.plan(examples):
            yield shares[0].rows, self.devices.assemble(partial(fill, shares))

    def _schedule(self, step: int) -> Schedule:
        weights = np.array(loss_weights(self.config.method, step), np.float32)
        return self.devices.put(
            Schedule(np.float32(learning_rate(self.config.training, step)), weights), self.devices.whole
        )

    def _lessons(self, lessons: Discriminators[Sides]) -> Discriminators[Lesson]:
        rows = self.devices.round_up(self.config.training.batch_size)
        padded = (
            as_lesson(sides, rows * batches, self.decoder.max_tokens, self.decoder.end_id)
            for sides, batches in zip(lessons, BATCHES_IN_LESSON, strict=True)
        )
        return self.devices.put(Discriminators(*padded), self.devices.by_rows)
