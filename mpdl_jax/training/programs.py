"""The compiled programs of a training step. They are pure, and know nothing of corpora or files."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from data_pipeline.packing import MicroBatch
from mpdl_jax.decoding.loop import Text
from mpdl_jax.method.mappings import Towers
from mpdl_jax.method.terms import LOSSES
from mpdl_jax.models.discriminators import Discriminator, Discriminators
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.models.likelihood import weighted_nll
from mpdl_jax.models.tower import Options, Tower
from mpdl_jax.runtime.devices import BY_ROWS, REPLICATED, Devices, Tree
from mpdl_jax.runtime.flat import flat_jit
from mpdl_jax.settings.config import Training
from mpdl_jax.training.discrimination import Lesson, learn
from mpdl_jax.training.optimizer import absorb, descend
from mpdl_jax.training.state import TrainState

Embeddings = Float[Array, "vocabulary width"]


class Totals(NamedTuple):
    """One tower's running sums. Each device keeps its own, unless the state is sharded."""

    gradients: Tower  # With a leading device axis, or sharded like the tower.
    losses: Float[Array, "devices losses"]


class Schedule(NamedTuple):
    rate: Float[ArrayLike, ""]
    loss_weights: Float[ArrayLike, " losses"]


class Outcome(NamedTuple):
    loss: Float[Array, ""]
    losses: Float[Array, " losses"]
    discriminator_loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    streak: Int[Array, ""]
    request: Int[Array, ""]  # The most urgent of the hosts' requests, so that all act on it at the same step.


@dataclass(frozen=True)
class Programs:
    devices: Devices
    training: Training
    options: Options
    shard_state: bool

    @property
    def scales_loss(self) -> bool:
        return self.devices.platform.compute_type == "float16"

    def totals_layout(self, tower: Tower) -> Totals:
        def for_each_device(shape: tuple[int, ...]) -> Any:
            return jax.ShapeDtypeStruct((self.devices.count, *shape), jnp.float32, sharding=self.devices.by_rows)

        gradients = tower if self.shard_state else jax.tree.map(lambda array: for_each_device(array.shape), tower)
        return Totals(gradients, for_each_device((len(LOSSES),)))

    @flat_jit(donate_argnums=2)
    def accumulate(
        self,
        tower: Tower,
        totals: Totals,
        batch: MicroBatch,
        schedule: Schedule,
        loss_scale: Float[Array, ""],
    ) -> Totals:
        def loss(tower: Tower, batch: MicroBatch, weights: Array) -> tuple[Array, Array]:
            losses = self._losses(tower, batch, self.options, self.training.label_smoothing)
            return (weights * losses).sum(), losses

        def local(tower: Tower, batch: MicroBatch, weights: Array) -> Totals:
            found = Totals(*jax.grad(loss, has_aux=True)(tower, batch, weights))
            return jax.tree.map(lambda array: array.astype(jnp.float32)[None], found)

        weights = schedule.loss_weights * (loss_scale if self.scales_loss else 1)
        found = self.devices.shard_map(local, REPLICATED, BY_ROWS, REPLICATED)(self._cast(tower), batch, weights)
        if self.shard_state:
            found = found._replace(gradients=_sum_devices(found.gradients))
        return self._laid_out(jax.tree.map(jnp.add, totals, found))

    @flat_jit(donate_argnums=1)
    def reduce(
        self,
        state: TrainState,
        totals: Towers[Totals],
        embeddings: Embeddings,
        lessons: Discriminators[Lesson],
        schedule: Schedule,
        requests: Int[Array, " devices"],
    ) -> tuple[TrainState, Outcome]:
        """The first half of an update: gradients are summed over the devices, and go into the moments."""
        gradients = Towers(totals.forward.gradients, totals.backward.gradients)
        losses = (totals.forward.losses + totals.backward.losses).sum(0)
        loss = (schedule.loss_weights * losses).sum()
        summed = gradients if self.shard_state else _sum_devices(gradients)
        optimizer, norm = absorb(state.optimizer, summed, loss, self.training, self.scales_loss)
        state, taught = self._teach(state._replace(optimizer=optimizer), embeddings, lessons)
        return state, Outcome(loss, losses, taught, norm, jnp.asarray(optimizer.streak), requests.max())

    @flat_jit(donate_argnums=(1, 2), keep_unused=True)
    def update(
        self, state: TrainState, totals: Towers[Totals], schedule: Schedule, outcome: Outcome
    ) -> tuple[TrainState, Towers[Totals], Outcome]:
        """The second half: the weights move, and the totals are zeroed. `outcome` is ready when they are.

        In one program with `reduce`, XLA would keep copies of the moments and the gradients.
        """
        state = state._replace(towers=descend(state.towers, state.optimizer, schedule.rate, self.training))
        zeroed = Towers(*(self._laid_out(jax.tree.map(jnp.zeros_like, total)) for total in totals))
        return self._stored(state), zeroed, self._replicated(outcome)

    @flat_jit(donate_argnums=1)
    def teach(self, state: TrainState, embeddings: Embeddings, lessons: Discriminators[Lesson]) -> TrainState:
        """Only the discriminators' part of `reduce`."""
        return self._teach(state, embeddings, lessons)[0]

    @flat_jit()
    def weigh(
        self,
        discriminators: Discriminators[Discriminator],
        embeddings: Embeddings,
        texts: Discriminators[Text],
    ) -> Discriminators[Float[Array, " rows"]]:
        pairs = zip(discriminators, texts, strict=True)
        return self._replicated(Discriminators(*(jax.nn.sigmoid(d(embeddings, t.tokens, t.lengths)) for d, t in pairs)))

    @flat_jit()
    def gather(self, tree: Tree) -> Tree:
        """Gives every host all rows."""
        return self._replicated(tree)

    @flat_jit()
    def measure(self, tower: Tower, batch: MicroBatch) -> Float[Array, " losses"]:
        """Without dropout or label smoothing."""
        options = Options(platform=self.devices.platform)
        local = self.devices.shard_map(
            lambda tower, batch: self._losses(tower, batch, options, 0.0)[None], REPLICATED, BY_ROWS
        )
        return self._replicated(local(self._cast(tower), batch).sum(0))

    def _losses(self, tower: Tower, batch: MicroBatch, options: Options, smoothing: float) -> Float[Array, " losses"]:
        belongs = jnp.arange(len(LOSSES))[:, None] == batch.targets.terms
        return jnp.where(belongs, weighted_nll(tower, batch, options, smoothing), 0).sum(1)

    def _teach(
        self, state: TrainState, embeddings: Embeddings, lessons: Discriminators[Lesson]
    ) -> tuple[TrainState, Float[Array, ""]]:
        each = zip(state.discriminators, state.optimizer.discriminators, lessons, strict=True)
        results = (learn(*one, embeddings, self.training.discriminator_rate) for one in each)
        taught, moments, losses = (Discriminators(*pair) for pair in zip(*results, strict=True))
        state = state._replace(discriminators=taught, optimizer=state.optimizer._replace(discriminators=moments))
        return self._stored(state), losses.context + losses.style

    def _cast(self, tower: Tower) -> Tower:
        return cast_linears(tower, self.devices.platform.compute_type)

    def _stored(self, state: TrainState) -> TrainState:
        return self._sliced(state) if self.shard_state else self._replicated(state)

    def _laid_out(self, totals: Totals) -> Totals:
        by_rows = partial(jax.lax.with_sharding_constraint, shardings=self.devices.by_rows)
        return Totals((self._sliced if self.shard_state else by_rows)(totals.gradients), by_rows(totals.losses))

    def _sliced(self, tree: Tree) -> Tree:
        return jax.lax.with_sharding_constraint(tree, jax.tree.map(self.devices.sliced, tree))

    def _replicated(self, tree: Tree) -> Tree:
        return jax.lax.with_sharding_constraint(tree, self.devices.replicated)


def _sum_devices(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: array.sum(0), tree)
