"""The compiled programs of a training step. They are pure, and know nothing of corpora or files."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from data_pipeline.packing import MicroBatch
from mpdl_jax.decoding.text import Text
from mpdl_jax.method.mappings import X_TO_Y, Towers
from mpdl_jax.method.pieces import Algorithm
from mpdl_jax.models.backbone import Backbone, Options
from mpdl_jax.models.discriminators import classify
from mpdl_jax.models.dropout import Rates
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.models.likelihood import TokenLoss, weighted_loss
from mpdl_jax.models.matrices import partition_specs
from mpdl_jax.models.tower import Tower
from mpdl_jax.runtime.devices import BY_ROWS, REPLICATED, Devices, Tree
from mpdl_jax.runtime.flat import flat_jit
from mpdl_jax.settings.config import Config, Training
from mpdl_jax.training.discrimination import Embeddings, Labelled, update_discriminator
from mpdl_jax.training.optimizer import apply_moments, learning_rate, update_moments
from mpdl_jax.training.state import Optimizer

LEAST_TERMS = 4  # The paper's. Its variants have fewer, and so share its programs.


class Totals(NamedTuple):
    """One tower's running sums. Each device keeps its own, unless the state is sharded."""

    gradients: Tower  # With a leading device axis, or sharded like the tower.
    losses: Float[Array, "devices terms"]


class Schedule(NamedTuple):
    step: Int[ArrayLike, ""]
    term_weights: Float[ArrayLike, " terms"]


class Outcome(NamedTuple):
    loss: Float[Array, ""]
    losses: Float[Array, " terms"]
    gradient_norm: Float[Array, ""]
    skipped_in_a_row: Int[Array, ""]


@dataclass(frozen=True)
class Programs:
    devices: Devices
    training: Training
    options: Options
    shard_state: bool
    terms: int
    other_losses: tuple[tuple[int, TokenLoss], ...]  # By the number of their term.
    keep_base: bool = False

    @classmethod
    def of(cls, config: Config, algorithm: Algorithm, devices: Devices) -> "Programs":
        rates = Rates(config.model.dropout, config.model.attention_dropout)
        assert not (rates.attention and devices.platform.fused_attention), "cuDNN's kernel would leave out the dropout."
        options = Options(rates, config.machine.rematerialize, devices.platform)
        training = config.training.model_copy(update={"steps": 1})  # A longer run needs no new programs.
        others = tuple((n, term.token_loss) for n, term in enumerate(algorithm.terms.values()) if term.token_loss)
        terms = max(len(algorithm.terms), LEAST_TERMS)
        return cls(devices, training, options, config.machine.shard_state, terms, others, config.model.keep_base)

    @property
    def scales_loss(self) -> bool:
        return self.devices.platform.compute_type == "float16"

    def totals_layout(self, tower: Tower) -> Totals:
        def for_each_device(shape: tuple[int, ...]) -> Any:
            return jax.ShapeDtypeStruct((self.devices.count, *shape), jnp.float32, sharding=self.devices.by_rows)

        gradients = tower if self.shard_state else jax.tree.map(lambda array: for_each_device(array.shape), tower)
        return Totals(gradients, for_each_device((self.terms,)))

    @flat_jit(donate_argnums=3)
    def accumulate(
        self,
        tower: Tower,
        base: Backbone | None,
        totals: Totals,
        batch: MicroBatch,
        schedule: Schedule,
        loss_scale: Float[Array, ""],
    ) -> Totals:
        def loss(tower: Tower, base: Backbone | None, batch: MicroBatch, weights: Array) -> tuple[Array, Array]:
            others, factors = dict(self.other_losses), weights[batch.targets.groups]
            total, losses = weighted_loss(tower.on(base), batch, self.options, smoothing, others, factors)
            return total, self._by_term(losses, batch)

        def local(*inputs: Any) -> Totals:
            found = Totals(*jax.grad(loss, has_aux=True)(*inputs))
            return jax.tree.map(lambda array: array.astype(jnp.float32)[None], found)

        smoothing = self.training.label_smoothing
        weights = schedule.term_weights * (loss_scale if self.scales_loss else 1)
        on_each = self.devices.shard_map(local, REPLICATED, partition_specs(base), BY_ROWS, REPLICATED)
        found = on_each(self._cast(tower), base, batch, weights)
        if self.shard_state:
            found = found._replace(gradients=_sum_devices(found.gradients))
        return self._laid_out(jax.tree.map(jnp.add, totals, found))

    @flat_jit(donate_argnums=1)
    def reduce(self, optimizer: Optimizer, totals: Towers[Totals], schedule: Schedule) -> tuple[Optimizer, Outcome]:
        """The first half of an update: gradients are summed over the devices, and go into the moments."""
        gradients = Towers(totals.forward.gradients, totals.backward.gradients)
        losses = (totals.forward.losses + totals.backward.losses).sum(0)
        loss = (schedule.term_weights * losses).sum()
        summed = gradients if self.shard_state else _sum_devices(gradients)
        if self.keep_base:  # Those gates start at zero, and without a gradient they stay there.
            summed = summed._replace(forward=summed.forward.off_for(X_TO_Y.tag))
        optimizer, norm = update_moments(optimizer, summed, loss, self.training, self.scales_loss)
        return self._stored(optimizer), Outcome(loss, losses, norm, jnp.asarray(optimizer.skipped_in_a_row))

    @flat_jit(donate_argnums=(1, 3), keep_unused=True)
    def update(
        self, towers: Towers[Tower], optimizer: Optimizer, totals: Towers[Totals], schedule: Schedule, outcome: Outcome
    ) -> tuple[Towers[Tower], Towers[Totals], Outcome]:
        """The second half: the weights move, and the totals are zeroed. `outcome` is ready when they are."""
        towers = apply_moments(towers, optimizer, learning_rate(self.training)(schedule.step), self.training)
        zeroed = Towers(*(self._laid_out(jax.tree.map(jnp.zeros_like, total)) for total in totals))
        return self._stored(towers), zeroed, self._replicated(outcome)

    @flat_jit(donate_argnums=(1, 2))
    def train_discriminator(
        self, network: Any, moments: optax.ScaleByAdamState, embeddings: Embeddings, batch: Labelled
    ) -> tuple[Any, optax.ScaleByAdamState, Float[Array, ""]]:
        return self._stored(update_discriminator(network, moments, batch, embeddings, self.training.discriminator_rate))

    @flat_jit()
    def weigh(self, network: Any, embeddings: Embeddings, text: Text) -> Float[Array, " rows"]:
        return self._replicated(jax.nn.sigmoid(classify(network, embeddings, text.tokens, text.lengths)))

    @flat_jit()
    def gather(self, tree: Tree) -> Tree:
        """Gives every host all rows."""
        return self._replicated(tree)

    @flat_jit()
    def measure(self, tower: Tower, base: Backbone | None, batch: MicroBatch) -> Float[Array, " terms"]:
        """The negative log-likelihood, without dropout or label smoothing."""

        def local(tower: Tower, base: Backbone | None, batch: MicroBatch) -> Array:
            _, found = weighted_loss(tower.on(base), batch, Options(platform=self.devices.platform), 0.0)
            return self._by_term(found, batch)[None]

        on_each = self.devices.shard_map(local, REPLICATED, partition_specs(base), BY_ROWS)
        return self._replicated(on_each(self._cast(tower), base, batch).sum(0))

    def _by_term(self, losses: Float[Array, " targets"], batch: MicroBatch) -> Float[Array, " terms"]:
        return jnp.where(jnp.arange(self.terms)[:, None] == batch.targets.groups, losses, 0).sum(1)

    def _cast(self, tower: Tower) -> Tower:
        """A sharded tower is then gathered in 16 bits. A CPU would only round its gradients to them."""
        return cast_linears(tower, self.devices.platform.activation_type)

    def _stored(self, tree: Tree) -> Tree:
        return self._sliced(tree) if self.shard_state else self._replicated(tree)

    def _laid_out(self, totals: Totals) -> Totals:
        by_rows = partial(jax.lax.with_sharding_constraint, shardings=self.devices.by_rows)
        return Totals((self._sliced if self.shard_state else by_rows)(totals.gradients), by_rows(totals.losses))

    def _sliced(self, tree: Tree) -> Tree:
        return jax.lax.with_sharding_constraint(tree, jax.tree.map(self.devices.sliced, tree))

    def _replicated(self, tree: Tree) -> Tree:
        return jax.lax.with_sharding_constraint(tree, self.devices.replicated)


def _sum_devices(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: array.sum(0), tree)
