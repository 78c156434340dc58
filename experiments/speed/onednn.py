"""PyTorch's dense layers through oneDNN. Its default, MKL, runs at a third of that rate on some AMD CPUs."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    """inputs @ weight.T + bias, with the weight's gradient in the weight's own memory order."""

    @staticmethod
    def forward(saved: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        saved.save_for_backward(inputs, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(saved: Any, errors: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = saved.saved_tensors
        to_inputs, to_weight, to_bias = saved.needs_input_grad
        if to_weight:
            found = _linear(errors.T, inputs.T) if weight.is_contiguous() else _linear(inputs.T, errors.T).T
        return (
            _linear(errors, weight.T) if to_inputs else None,
            found if to_weight else None,
            errors.sum(0) if to_bias else None,
        )


def use_where_faster(model: torch.nn.Module) -> None:
    inputs, weight = torch.ones(512, 768), torch.ones(3072, 768)
    if not torch.backends.mkldnn.is_available() or _seconds(lambda: _linear(inputs, weight)) > 0.8 * _seconds(
        lambda: inputs @ weight.T
    ):
        return
    for layer in model.modules():
        if isinstance(layer, Conv1D | torch.nn.Linear) and min(layer.weight.shape) > 64:  # Not an adapter's.
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return _Product.apply(inputs.flatten(0, -2), weight, layer.bias).unflatten(0, inputs.shape[:-1])


def _seconds(product: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        product()
        times.append(time.perf_counter() - began)
    return min(times)
