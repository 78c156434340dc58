"""Whether training can use cuDNN's attention. That depends on the card, the driver and the shapes, so it is tried."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from data_pipeline.packing import PREFIX_SLOTS, row_length
from data_pipeline.template import Template
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.attention import attend, attend_fused
from mpdl_jax.models.tower import KEYS_MULTIPLE
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.platform import Platform
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import warn

TOLERANCE = 0.05  # Of the largest value. It leaves room for 16-bit rounding.


def training_devices(devices: Devices, config: Config, architecture: Architecture, template: Template) -> Devices:
    """With their kernels settled before anything is traced."""
    devices = without_unusable_kernels(devices, config)
    if cause := fused_attention_failure(devices.platform, config, architecture, template):
        warn(f"cuDNN's attention fails on this device ({cause}). The run goes on with plain attention.")
        return devices.with_plain_attention()
    return devices


def fused_attention_failure(
    platform: Platform, config: Config, architecture: Architecture, template: Template
) -> str | None:
    """None if it works, or if the platform does not want it."""
    try:
        if platform.fused_attention:
            shared = -(-PREFIX_SLOTS * len(template.prefix) // KEYS_MULTIPLE) * KEYS_MULTIPLE
            _try_fused_attention(
                architecture, row_length(config.data.max_tokens, template), shared, platform.compute_type
            )
    except Exception as error:  # JAX, XLA and cuDNN each raise their own kinds.
        return str(error).strip().partition("\n")[0][:200] or type(error).__name__
    return None


def without_unusable_kernels(devices: Devices, config: Config) -> Devices:
    """JAX's interface to cuDNN's attention has no dropout."""
    return devices.with_plain_attention() if config.model.attention_dropout else devices


def _try_fused_attention(sizes: Architecture, length: int, shared_keys: int, compute_type: str) -> None:
    def random(heads: int, positions: int) -> np.ndarray:
        return rng.standard_normal((2, heads, positions, sizes.head_size), np.float32).astype(jnp.dtype(compute_type))

    rng, keys = np.random.default_rng(0), shared_keys + length
    cotangent, *inputs = (random(*shape) for shape in [(sizes.heads, length)] * 2 + [(sizes.key_value_heads, keys)] * 2)
    # The first position attends to nothing, like a source in the routed form, and nothing reads its result.
    mask = np.broadcast_to(np.tri(length, keys, -1, bool), (2, length, keys))
    cotangent[:, :, 0] = 0

    def results(kernel: Callable[..., Array], *inputs: Array) -> tuple[Array, ...]:
        output, pull_back = jax.vjp(lambda *heads: kernel(*heads, jnp.asarray(mask)).astype(compute_type), *inputs)
        return output[:, :, 1:], *pull_back(jnp.asarray(cotangent))

    fused, plain = (jax.jit(results, static_argnums=0)(kernel, *inputs) for kernel in (attend_fused, attend))
    for pair in zip(fused, plain, strict=True):
        found, expected = (np.asarray(array, np.float32) for array in pair)
        if not np.abs(found - expected).max() <= TOLERANCE * np.abs(expected).max():
            raise ValueError("its results are wrong")
