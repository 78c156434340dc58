"""Algorithm 1's learner: it holds the state on the devices, and feeds the compiled programs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.errors import UserError
from data_pipeline.packing import Examples, MicroBatch, Packer
from mpdl_jax.decoding.decoder import Pass, row_keys
from mpdl_jax.decoding.text import Text
from mpdl_jax.method.batch import Batch
from mpdl_jax.method.mappings import BACKWARD, FORWARD, Towers
from mpdl_jax.method.pieces import Algorithm, Chain, Losses, Made, Sides
from mpdl_jax.models.incremental import Decodable
from mpdl_jax.runs.state import Frozen, style_discriminator
from mpdl_jax.runtime.flat import flatten_modules, restore_modules
from mpdl_jax.runtime.process import ScratchMemory, release_freed_memory
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.styles import Mix
from mpdl_jax.training.chains import Asked, Queued, pass_settings, queue_passes
from mpdl_jax.training.discrimination import as_labelled
from mpdl_jax.training.examples import as_examples, require_short
from mpdl_jax.training.memory import Fitted
from mpdl_jax.training.programs import Outcome, Programs, Schedule, Totals
from mpdl_jax.training.state import TrainState

TRIM_EVERY = 8  # Steps. Scratch memory of many sizes leaves holes in the heap, which would grow by gigabytes.


class Packed(NamedTuple):
    """A micro-batch on the devices."""

    rows: int  # For each device.
    batch: MicroBatch


class DeviceLearner:
    """Its methods return as soon as their work is queued, unless they return something that is on the host."""

    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        programs: Programs,
        fitted: Fitted,
        state: TrainState,
        frozen: Frozen,
    ) -> None:
        self.config, self.algorithm, self.programs, self.devices = config, algorithm, programs, programs.devices
        self.compiled, self.packer, self.decoder = fitted, fitted.packer, fitted.decoder
        self.state, self.frozen, self._base = state, frozen, flatten_modules(frozen.base)
        self.mix = Mix.only(0, config.data)  # The target style whose turn it is.
        self._pending: Losses = {}
        self._scratch = ScratchMemory(self.devices.platform)
        layout = flatten_modules(Towers(*(programs.totals_layout(tower) for tower in state.towers)))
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

    def turn_to(self, style: int, config: Config, algorithm: Algorithm) -> None:
        """From now on, the tag S1 and D_ỹ are that target style's."""
        self.mix, self.config, self.algorithm = Mix.only(style, config.data), config, algorithm

    def make_room(self) -> None:
        """Before other work than gradients."""
        self._scratch.make_room(0, ())

    def add_losses(self, losses: Losses) -> None:
        """They wait for the rest of the step's, since one packing has less padding than two."""
        self._pending |= losses

    @partial(jax.profiler.annotate_function, name="mpdl: pseudo pairs")
    def decode_chains(self, chains: dict[str, Chain], batch: Batch) -> Made:
        if not chains:
            return {}
        # On an accelerator the waiting losses are packed now, since a token loop holds the host until it ends.
        # Their gradients then give the devices work while the host packs the pseudo pairs.
        ahead = self.devices.platform.queue_ahead
        packed: Towers = Towers(*map(list, self.pack_pending(batch.step))) if ahead else Towers([], [])
        sources = {name: getattr(batch, chain.start) for name, chain in chains.items()}
        texts = {name: self.decoder.put(sentences, len(sentences)) for name, sentences in sources.items()}
        passes = queue_passes(chains, texts, partial(self.decode, step=batch.step, stream=batch.stream))
        scores = {
            name: self.programs.weigh(
                self._state.discriminators[self._network(by)], self.frozen.embeddings, passes[name][-1]
            )
            for name, chain in chains.items()
            if isinstance(by := chain.weight, str)
        }
        queued = Queued(sources, self.programs.gather(passes), scores)
        if ahead:
            self.accumulate(packed, batch.step)
        return queued.read()

    @partial(jax.profiler.annotate_function, name="mpdl: gradients and update")
    def apply_gradients(self, step: int) -> Outcome:
        self.accumulate(self.pack_pending(step), step)
        self.make_room()
        if step % TRIM_EVERY == 0 and self.devices.platform.keep_freed_memory:
            release_freed_memory()
        (towers, networks, optimizer), schedule = self._state, self._schedule(step)
        of_towers, outcome = self.programs.reduce(optimizer._replace(discriminators={}), self._totals, schedule)
        towers, self._totals, outcome = self.programs.update(towers, of_towers, self._totals, schedule, outcome)
        self._state = TrainState(towers, networks, of_towers._replace(discriminators=optimizer.discriminators))
        return outcome

    @partial(jax.profiler.annotate_function, name="mpdl: discriminators")
    def train_discriminators(self, examples: dict[str, Sides]) -> list[Float[Array, ""]]:
        """Returns the losses of those that had examples of both kinds."""
        networks, moments, losses = self._state.discriminators, self._state.optimizer.discriminators, []
        for name, sides in examples.items():
            if not all(map(len, sides)):
                continue
            rows = self.devices.round_up(self.config.training.batch_size) * self.algorithm.discriminators[name].batches
            if sum(map(len, sides)) > rows:
                raise UserError(f"The discriminator {name} gave over {rows} examples. Raise its `batches`.")
            require_short([*sides[0], *sides[1]], self.config, f"The discriminator {name}")
            batch = as_labelled(sides, rows, self.decoder.max_tokens, self.decoder.template.end_id)
            own = self._network(name)
            networks[own], moments[own], loss = self.programs.train_discriminator(
                networks[own], moments[own], self.frozen.embeddings, self.devices.put(batch, self.devices.by_rows)
            )
            losses.append(loss)
        return losses

    def decode(self, passes: Sequence[Asked], step: int, stream: str = "") -> list[Text]:
        """A pass's sampling keys depend on the seed, the step, its name and the row."""

        def complete(asked: Asked) -> Pass:
            mapping, sources, name = asked
            keys = row_keys(self.config.seed, stream + name, step, len(sources.lengths))
            settings = pass_settings(self.config.method, mapping)
            return Pass(self._state.towers[mapping.tower], self.mix.tag(mapping.tag), sources, keys, settings)

        self.make_room()
        return self.decoder(partial(Decodable, base=self._base), *map(complete, passes))

    def measure(self, losses: Losses) -> dict[str, float]:
        """Each term's negative log-likelihood. There may be as many terms as the programs have room for."""
        packer, terms = replace(self.packer, sizes=(max(self.packer.sizes),)), list(losses)
        self.make_room()
        parts = [
            self.compiled.measure()(tower, self._base, batch)
            for tower, examples in zip(
                self._state.towers, as_examples(losses, terms, self.config, 0, self.mix), strict=True
            )
            for _, batch in self._pack(examples, packer)
        ]
        return dict(zip(terms, sum(jax.device_get(parts), np.zeros(self.programs.terms)).tolist(), strict=False))

    def pack_pending(self, step: int) -> Towers[Iterable[Packed]]:
        """Each micro-batch is packed only when it is asked for, so the devices can start on the first."""
        examples, self._pending = (
            as_examples(self._pending, list(self.algorithm.terms), self.config, step, self.mix),
            {},
        )
        return Towers(*(self._pack(own, self.packer) for own in examples))

    def accumulate(self, micro_batches: Towers[Iterable[Packed]], step: int) -> None:
        schedule, (towers, _, optimizer) = self._schedule(step), self._state

        def add_up(side: int) -> Totals:
            totals = self._totals[side]
            for rows, batch in micro_batches[side]:
                self._scratch.make_room(rows, totals.losses)
                program = self.compiled.accumulate[rows]
                totals = program(towers[side], self._base, totals, batch, schedule, optimizer.loss_scale)
            return totals

        self._totals = Towers(*self.devices.map_in_threads(add_up, (FORWARD, BACKWARD)))

    def _network(self, discriminator: str) -> str:
        return style_discriminator(self.mix.main) if discriminator == "style" else discriminator

    def _pack(self, examples: Sequence[Examples], packer: Packer) -> Iterator[Packed]:
        local = self.devices.local
        for batch in packer.pack(examples, local):
            yield Packed(np.shape(batch.rows.tokens)[0] // len(local), self.devices.put_local(batch))

    def _schedule(self, step: int) -> Schedule:
        weights = np.zeros(self.programs.terms, np.float32)
        weights[: len(self.algorithm.terms)] = [term.weight_at(step) for term in self.algorithm.terms.values()]
        return self.devices.put(Schedule(np.int32(step), weights), self.devices.replicated)
