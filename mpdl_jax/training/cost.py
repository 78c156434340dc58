"""What a run with a teacher will download, and about how long it will take, said before it does either."""

import math
from timeit import repeat

import jax
import jax.numpy as jnp

from mpdl_jax.models.pretrained import load_architecture
from mpdl_jax.models.pretrained.locate import has_weights, locate_model
from mpdl_jax.models.tensors import tensor_shapes
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.settings.config import Config, is_address
from mpdl_jax.settings.schedule import work_left
from mpdl_jax.terminal import err, printable

# Tokens that are read or written, and the shares of a large product's rate that they reach on a CPU.
FOR_A_MESSAGE, FOR_A_CANDIDATE, FOR_A_LINE, FOR_A_PAIR = 105, 24, 45, 48
TEACHING, TRAINING = 0.45, 0.5
HOST_SECONDS = 0.002  # The host samples each of the teacher's tokens.
START_MINUTES = 3


def announce_cost(config: Config, devices: Devices) -> None:
    if not config.has_teacher:
        return
    base, teacher, training, is_local = (
        config.model.base,
        config.teacher,
        config.training,
        not is_address(config.teacher_name),
    )
    if is_local:
        locate_model(config.teacher_name, weights=False, option="--teacher")
    sizes = {name: _parameters(name) for name in (base, *([config.teacher_name] * is_local))}
    for name in (name for name in sizes if not has_weights(name)):
        err.print(printable(f"It will download {name}, about {2 * sizes[name] / 1e9:.1f} GB."))
    rate = _product_rate(devices)
    written = teacher.messages * (FOR_A_MESSAGE + teacher.candidates * FOR_A_CANDIDATE)
    written += FOR_A_LINE * teacher.lines * (not config.data.transfer)
    teaching = written * (2 * sizes[config.teacher_name] / (TEACHING * rate) + HOST_SECONDS) if is_local else 0
    batches = work_left(config.method, 0, training.steps) + training.steps * training.styled_batch_factor
    operations = (4 if config.model.adapter_rank else 6) * sizes[base] * batches * training.batch_size * FOR_A_PAIR
    minutes = START_MINUTES + (teaching + operations / (TRAINING * rate * devices.count)) / 60
    rest = "scoring" if is_local else "scoring and the teacher's own time"
    err.print(f"By a rough estimate, it will take {5 * math.ceil(minutes / 5)} minutes here, without {rest}.")


def _parameters(name: str) -> int:
    return sum(map(math.prod, tensor_shapes(load_architecture(name)).values()))


def _product_rate(devices: Devices) -> float:
    """Operations a second, on one device."""
    size = 1024 if devices.platform.kind == "cpu" else 4096
    matrix = jnp.ones((size, size), devices.platform.compute_type, device=jax.local_devices()[0])
    product = jax.jit(lambda matrix: jnp.matmul(matrix, matrix, preferred_element_type=jnp.float32))
    return 2 * size**3 / min(repeat(lambda: product(matrix).block_until_ready(), number=1, repeat=6))
