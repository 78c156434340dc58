"""Products with a weight matrix, and their gradients, each in the form that XLA has a fast kernel for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import bitcast_convert_type, optimization_barrier
from jaxtyping import Array, Float, Shaped

from mpdl_jax.models.matrices import INT8_MAX, BlockMatrix, FrozenMatrix, Matrix, is_frozen
from mpdl_jax.runtime.devices import AXIS
from mpdl_jax.runtime.platform import Platform

Inputs = Float[Array, "rows inputs"]
Outputs = Float[Array, "rows outputs"]
# On a CPU, up to these many rows:
WEIGHTS_FIRST_ROWS = {"float32": 128, "int8": 4}  # Its kernel repacks the right operand, so the small one goes there.
LARGE, LARGE_WEIGHTS_FIRST_ROWS = 2**22, range(33, 65)  # In bfloat16, only there does that pay.
INTEGER_ROWS = 32  # Rounding the inputs to integers costs less than converting int8 weights.
CONVERTED_AT_ONCE = 2**27
NARROW = 64  # An adapter's matrix is too small to gain by going first.


def project(
    inputs: Float[Array, "*rows inputs"], weight: Matrix, platform: Platform, precise: bool = False
) -> Float[Array, "*rows outputs"]:
    """In the compute type. Unless `precise`, an accelerator rounds the outputs to it too."""
    flat = inputs.reshape(-1, inputs.shape[-1]).astype(jnp.float32)
    return _project(platform, precise or platform.cpu_kernels, flat, weight).reshape(*inputs.shape[:-1], -1)


def einsum(subscripts: str, first: Array, second: Array, result_type: Any = None) -> Array:
    """Left to themselves, recent GPUs and TPUs round float32 operands to fewer bits."""
    precision = "highest" if first.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, first, second, precision=precision, preferred_element_type=result_type)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _project(platform: Platform, precise: bool, inputs: Inputs, weight: Matrix) -> Outputs:
    def multiply(inputs: Inputs, matrix: FrozenMatrix) -> Outputs:
        if matrix.sharded and len(inputs) * jax.lax.axis_size(AXIS) < len(matrix):  # The rows are less to send.
            own = multiply(jax.lax.all_gather(inputs, AXIS, tiled=True), FrozenMatrix(matrix.values, matrix.scales))
            return jax.lax.all_to_all(own, AXIS, 0, 1, tiled=True)
        values, scales = _whole(matrix)
        if scales is None:
            return _times_transposed(inputs, values.astype(kind), platform, precise)
        if platform.cpu_kernels and len(inputs) <= INTEGER_ROWS:
            return _in_integers(inputs, values, platform) * scales
        if (count := _parts_to_convert(values)) > 1:
            parts = jax.lax.map(partial(multiply, inputs), _split(FrozenMatrix(values, scales), count))
            return parts.swapaxes(0, 1).reshape(len(inputs), -1)
        return _times_transposed(inputs, values.astype(kind), platform, True) * scales

    kind = platform.compute_type
    return _with_matrix(multiply, _padded(inputs.astype(kind), platform), weight)[: len(inputs)]


def _pull_back(platform: Platform, precise: bool, saved: tuple[Inputs, Matrix], errors: Outputs) -> tuple[Inputs, Any]:
    """JAX's own rule leaves the errors in float32, and XLA then converts the weight to match."""
    inputs, weight = saved
    kind = platform.compute_type

    def multiply(errors: Outputs, matrix: FrozenMatrix) -> Inputs:
        values, scales = _whole(matrix)
        if scales is not None and (count := _parts_to_convert(values)) > 1:
            parts = (
                errors.reshape(len(errors), count, -1).swapaxes(0, 1),
                _split(FrozenMatrix(values, scales), count),
            )
            return jax.lax.map(lambda part: multiply(*part), parts).sum(0)
        # Scales as small as these would push float16 errors below its range.
        whole = (values if scales is None else values * scales[:, None]).astype(kind)
        return einsum("ro,oi->ri", errors, whole, jnp.float32 if precise else kind).astype(jnp.float32)

    errors = errors.astype(kind)
    to_inputs = _with_matrix(multiply, errors, weight)
    if isinstance(weight, FrozenMatrix | BlockMatrix):
        return to_inputs, None
    return to_inputs, weight_gradient(errors, inputs, platform).astype(weight.dtype)


_project.defvjp(lambda *arguments: (_project(*arguments), arguments[2:]), _pull_back)


def _with_matrix(multiply: Callable[[Array, FrozenMatrix], Array], operand: Array, weight: Any) -> Array:
    if isinstance(weight, BlockMatrix):
        return jax.lax.switch(weight.number, [partial(multiply, operand, one) for one in weight.matrices])
    return multiply(operand, weight if is_frozen(weight) else FrozenMatrix(weight))


def _whole(matrix: FrozenMatrix) -> tuple[Shaped[Array, "outputs inputs"], Float[Array, " outputs"] | None]:
    parts = matrix.values, matrix.scales
    return jax.lax.all_gather(parts, AXIS, tiled=True) if matrix.sharded else parts


def _parts_to_convert(values: Shaped[Array, "outputs inputs"]) -> int:
    """A large model's int8 head would take a gigabyte once converted."""
    return math.gcd(len(values), 8) if values.size > CONVERTED_AT_ONCE else 1


def _split(matrix: FrozenMatrix, count: int) -> FrozenMatrix:
    return jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), matrix)


def _padded(inputs: Inputs, platform: Platform) -> Inputs:
    """A CPU multiplies a single row only in float32."""
    is_slow = platform.cpu_kernels and len(inputs) == 1 and inputs.dtype != jnp.float32
    return jnp.pad(inputs, ((0, 1), (0, 0))) if is_slow else inputs


def _times_transposed(inputs: Array, weight: Array, platform: Platform, precise: bool) -> Outputs:
    kind = jnp.int32 if weight.dtype == jnp.int8 else jnp.float32 if precise else weight.dtype
    most = WEIGHTS_FIRST_ROWS.get(weight.dtype.name, 0) if min(weight.shape) > NARROW else 0
    gains = len(inputs) in LARGE_WEIGHTS_FIRST_ROWS and weight.size >= LARGE and weight.dtype == jnp.bfloat16
    if platform.cpu_kernels and (len(inputs) <= most or gains):
        if weight.dtype == jnp.float32:  # The barriers keep XLA from swapping the operands back.
            return optimization_barrier(einsum("oi,ir->or", weight, optimization_barrier(inputs.T))).T
        return optimization_barrier(einsum("oi,ri->or", weight, inputs, kind)).T.astype(jnp.float32)
    return einsum("ri,oi->ro", inputs, weight, kind).astype(jnp.float32)


def _in_integers(inputs: Inputs, values: Array, platform: Platform) -> Outputs:
    """Each row is sent as two int8 digits. One would round away all but a few channels, which reach 20,000."""
    wide = inputs.astype(jnp.float32)
    unit = jnp.maximum(jnp.abs(wide).max(1, keepdims=True), 1e-30) / INT8_MAX
    high = jnp.round(wide / unit)
    low = jnp.round((wide / unit - high) * 2 * INT8_MAX)
    digits = jnp.concatenate([high, low]).astype(jnp.int8)
    high, low = jnp.split(_times_transposed(digits, values, platform, True), 2)
    return (high + low / (2 * INT8_MAX)) * unit


def weight_gradient(errors: Outputs, inputs: Inputs, platform: Platform) -> Float[Array, "outputs inputs"]:
    """A CPU's fast kernels need the rows last in their left operand, so whichever costs less is transposed."""
    errors, inputs = errors.astype(platform.compute_type), inputs.astype(platform.compute_type)
    if not platform.cpu_kernels:
        return einsum("ro,ri->oi", errors, inputs)
    if inputs.size + inputs.shape[1] * errors.shape[1] < errors.size:
        return optimization_barrier(einsum("ir,ro->io", _transposed(inputs), errors, jnp.float32)).T
    return einsum("or,ri->oi", _transposed(errors), inputs, jnp.float32)


def _transposed(matrix: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """As a copy between two layouts, which is ten times as fast as a fused transposition.

    XLA would widen bfloat16 to float32 on the way, so it is moved as bits.
    """
    bits = bitcast_convert_type(matrix, f"uint{8 * matrix.dtype.itemsize}")
    by_rows = optimization_barrier(with_layout_constraint(bits, Layout((0, 1))))
    return bitcast_convert_type(optimization_barrier(with_layout_constraint(by_rows, Layout((1, 0))).T), matrix.dtype)
