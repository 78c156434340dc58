"""Whether cuDNN's attention can be compiled here, without the card."""

from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np

from mpdl_jax.models.attention import attend_fused
from mpdl_jax.runtime.devices import Devices, layout

SIZE = 64  # Of a head, and of a row.
ADVICE = (
    "To compile it without a card, use JAX 0.10, which Python 3.11 gets, and MPDL_ACCELERATOR=cuda12 ./run.sh setup"
)


def cudnn_obstacle(devices: Devices) -> str | None:
    """What keeps it from being compiled, and what to do about that."""
    if not (find_spec("nvidia") and find_spec("nvidia.cudnn")):
        return f"cuDNN is not installed. {ADVICE}"
    heads = np.zeros((2, 2, SIZE, SIZE), jnp.dtype(devices.platform.compute_type))
    one = Devices.of([devices.mesh.devices[0]]).replicated
    try:
        jax.jit(attend_fused).lower(*layout((heads, heads, heads, np.zeros((2, SIZE, SIZE), bool)), one)).compile()
    except jax.errors.JaxRuntimeError as error:
        if "deviceless cudnn" not in str(error).lower():
            raise
        return f"JAX {jax.__version__} compiles it only on the card. {ADVICE}"
    return None
