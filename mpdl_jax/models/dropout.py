"""Dropout whose mask is a hash of (example, position, site, feature).

So a step's result does not depend on how its examples are packed or spread over devices.
It is also several times cheaper on a CPU than drawing from `jax.random`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32


class Rates(NamedTuple):
    states: float = 0.0
    attention: float = 0.0


def _mix(seed: UInt32[ArrayLike, "..."], number: Int[ArrayLike, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser, over a Weyl sequence."""
    bits = jnp.asarray(seed) + (jnp.asarray(number, jnp.uint32) + 1) * jnp.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _drop(values: Float[Array, "..."], bits: UInt32[Array, "..."], rate: float) -> Float[Array, "..."]:
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), values * (1 / (1 - rate)), 0)


@struct.dataclass
class Dropout:
    seeds: UInt32[Array, "*tokens"]
    rates: Rates = struct.field(pytree_node=False, default=Rates())
    spared: Bool[Array, "*tokens"] | None = None

    def at(self, site: Int[ArrayLike, "..."]) -> "Dropout":
        """An independent mask."""
        return Dropout(_mix(self.seeds, site), self.rates, self.spared) if any(self.rates) else self

    def states(self, states: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        if not self.rates.states:
            return states
        dropped = _drop(states, _mix(self.seeds[..., None], jnp.arange(states.shape[-1])), self.rates.states)
        return dropped if self.spared is None else jnp.where(self.spared[..., None], states, dropped)

    def attention(
        self, weights: Float[Array, "rows heads length keys"], key_positions: Int[ArrayLike, "rows keys"] | None
    ) -> Float[Array, "rows heads length keys"]:
        if not self.rates.attention:
            return weights
        heads = weights.shape[1]
        numbers = jnp.asarray(key_positions)[:, None, None] * heads + jnp.arange(heads)[:, None, None]
        dropped = _drop(weights, _mix(self.seeds[:, None, :, None], numbers), self.rates.attention)
        return dropped if self.spared is None else jnp.where(self.spared[:, None, :, None], weights, dropped)


NO_DROPOUT = Dropout(np.zeros((), np.uint32))  # type: ignore[arg-type]
