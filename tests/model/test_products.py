"""Every form of a product, against NumPy in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpdl_jax.models.matrices import BlockMatrix, FrozenMatrix, quantized
from mpdl_jax.models.products import project
from mpdl_jax.runtime.platform import CPU, Platform
from tests.model.towers import assert_close

BFLOAT16 = replace(CPU, compute_type="bfloat16")
PLATFORMS = {"float32": CPU, "bfloat16": BFLOAT16, "t4": Platform("gpu", "float16")}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 80, 96), (5, 3, 2), (40, 80, 96), (200, 4, 96)])
def test_a_product_and_its_gradients(platform, rows, inputs, outputs, monkeypatch):
    monkeypatch.setattr("mpdl_jax.models.products.CONVERTED_AT_ONCE", 1000)
    x, weight, errors, platform = (
        normal(rows, inputs),
        normal(outputs, inputs),
        normal(rows, outputs),
        PLATFORMS[platform],
    )
    whole, small = FrozenMatrix(weight.astype(platform.compute_type)), FrozenMatrix(*quantized(weight))
    other = jax.tree.map(np.zeros_like, small)

    @jax.jit
    def results(x, weight, frozen):
        found, pull_back = jax.vjp(lambda *operands: project(*operands, platform), x, weight)
        of_frozen = [jax.vjp(lambda x, matrix=matrix: project(x, matrix, platform), x) for matrix in frozen]
        return (found, *pull_back(errors)), [(found, *pull_back(errors)) for found, pull_back in of_frozen]

    trained, frozen = results(x, weight, [whole, BlockMatrix(1, (other, small, other))])
    x, weight = np.float64(x), np.float64(weight)
    assert_close(trained, (x @ weight.T, errors @ weight, errors.T @ x), 1e-5 if platform is CPU else 0.01)
    assert_close(frozen, [(x @ weight.T, errors @ weight)] * 2, 0.015)


def test_a_few_huge_channels_do_not_drown_the_others_in_8_bits():
    x, weight = normal(2, 96), normal(80, 96)
    x[:, 0], weight[:, 0] = 2000, 0
    assert_close(project(x, FrozenMatrix(*quantized(weight)), CPU), x @ weight.T, 0.03)


def test_a_cpu_multiplies_in_16_bits_in_both_passes():
    gradient = jax.jit(jax.grad(lambda *operands: jnp.square(project(*operands, BFLOAT16)).sum(), (0, 1)))
    products = [
        line for line in gradient.lower(normal(64, 96), normal(80, 96)).as_text().splitlines() if "dot_" in line
    ]
    assert len(products) == 3 and all(line.count("xbf16>") == 2 and line.endswith("xf32>") for line in products)
