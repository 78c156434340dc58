"""Our two towers as transformers' models, with PEFT for adapters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float
from torch import Tensor

from data_pipeline.spec import TAGS
from mpdl_jax.models.pretrained import BaseModel
from mpdl_jax.models.pretrained.weights import widened
from mpdl_jax.models.tensors import parts_of
from mpdl_jax.settings.config import Config

Arrays = Mapping[str, np.ndarray]


@dataclass
class Chosen:
    tags: Float[Tensor, "rows tags"]


class Tagged(torch.nn.Module):
    """Adds a vector for each row's tag, or multiplies by it. As a hook, it would be compiled anew for every block."""

    def __init__(self, inner: Any, vectors: torch.nn.Parameter, chosen: Chosen, multiplies: bool) -> None:
        super().__init__()
        self.inner, self.vectors, self.chosen, self.multiplies = inner, vectors, chosen, multiplies

    @property
    def weight(self) -> Tensor:
        return self.inner.weight

    def forward(self, inputs: Float[Tensor, "rows length inputs"]) -> Float[Tensor, "rows length outputs"]:
        outputs = self.inner(inputs)
        vector = (self.chosen.tags[..., None] * self.vectors).sum(1, keepdim=True).to(outputs.dtype)
        return outputs * vector if self.multiplies else outputs + vector


class Tower(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.chosen = model, Chosen(torch.zeros(1, TAGS))

    def activate(self, training: bool) -> "Tower":
        return self if self.model.training == training else self.train(training)

    def merge_into(self, plain: Any, tag: Float[Tensor, " tags"]) -> None:
        """Makes `plain` run this tower's mapping."""
        raise NotImplementedError


class WholeTower(Tower):
    """The tag is added after attention in every block."""

    def __init__(self, base: BaseModel, config: Config, arrays: Arrays, device: torch.device) -> None:
        super().__init__(torch_model(base, config, arrays, torch.float32, device))
        self.tags, self.own = _parameter(arrays["tags"], device), list(self.model.parameters())
        self.tagged = [name for n in range(base.architecture.layers) for name in _modules(base, "attention_out", n)]
        body = self.model.base_model
        for name in self.tagged:
            body.set_submodule(name, Tagged(body.get_submodule(name), self.tags, self.chosen, False))

    def merge_into(self, plain: Any, tag: Float[Tensor, " tags"]) -> None:
        torch._foreach_copy_(list(plain.parameters()), self.own)
        biases = [plain.base_model.get_submodule(name).bias for name in self.tagged]
        torch._foreach_add_(biases, [(tag @ self.tags).to(plain.dtype)] * len(biases))


class AdapterTower(Tower):
    """PEFT's LoRA, with the tag's gate between its two products. Where we join projections, PEFT has one for each."""

    def __init__(self, model: Any, base: BaseModel, config: Config, arrays: Arrays, name: str) -> None:
        import peft

        super().__init__(model)
        linears = [key.split(".")[1] for key in arrays if key.endswith(".down")]
        targets = [
            module
            for linear in linears
            for n in range(base.architecture.layers)
            for module in _modules(base, linear, n)
        ]
        rank, self.transposed = config.model.adapter_rank, base.architecture.transposed
        settings = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, fan_in_fan_out=self.transposed)
        peft.inject_adapter_in_model(settings, model, name)
        self.name, self.layers = name, {module: model.base_model.get_submodule(module) for module in targets}
        for linear in linears:
            down, up, tags = (arrays[f"adapters.{linear}.{part}"] for part in ("down", "up", "tags"))
            for block in range(base.architecture.layers):
                modules, gates = _modules(base, linear, block), _parameter(tags[block], model.device)
                for module, rows in zip(
                    modules, np.split(up[block], np.cumsum(list(modules.values()))[:-1]), strict=True
                ):
                    layer = self.layers[module]
                    layer.lora_A[name].weight = _parameter(down[block], model.device)
                    layer.lora_B[name].weight = _parameter(rows, model.device)
                    layer.lora_A[name] = Tagged(layer.lora_A[name], gates, self.chosen, True)
                    layer.cast_input_dtype_enabled = False  # Autocast would only cast it back.

    def activate(self, training: bool) -> Tower:
        if next(iter(self.layers.values())).active_adapters != [self.name]:
            for layer in self.layers.values():  # `set_adapter` would also walk through every weight.
                vars(layer)["_active_adapter"] = [self.name]
        return super().activate(training)

    def merge_into(self, plain: Any, tag: Float[Tensor, " tags"]) -> None:
        for module, layer in self.layers.items():
            down, merged = layer.lora_A[self.name], plain.base_model.get_submodule(module).weight
            parts = [layer.lora_B[self.name].weight * (tag @ down.vectors), down.weight]
            parts = [part.T for part in reversed(parts)] if self.transposed else parts
            torch.addmm(layer.base_layer.weight, *(part.to(merged.dtype) for part in parts), out=merged)


def torch_towers(
    base: BaseModel, config: Config, trained: list[Arrays], frozen_type: torch.dtype, device: torch.device
) -> list[Tower]:
    if not config.model.adapter_rank:
        return [WholeTower(base, config, arrays, device) for arrays in trained]
    shared = torch_model(base, config, base.stored, frozen_type, device)
    towers = [AdapterTower(shared, base, config, arrays, f"tower{side}") for side, arrays in enumerate(trained)]
    for name, weight in shared.named_parameters():
        weight.requires_grad_("lora_" in name)
    return [*towers]


def torch_model(
    base: BaseModel, config: Config, tensors: Mapping[str, Any], kind: torch.dtype, device: torch.device
) -> Any:
    sizes, end_id, rate = base.architecture, base.tokenizer.end_id, config.model.dropout
    rates = {"attention_dropout": config.model.attention_dropout}
    if sizes.model_type == "gpt2":
        rates = {"resid_pdrop": rate, "embd_pdrop": rate, "attn_pdrop": config.model.attention_dropout}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), end_id) | {"pad_token_id": None}
    settings = transformers.AutoConfig.for_model(**sizes.describe(), **rates, **ends)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=kind)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.tensor(widened(tensors[name.removeprefix(sizes.tensor_prefix)])))
    return model


def blocks_of(model: Any) -> torch.nn.ModuleList:
    return next(part for part in model.base_model.children() if isinstance(part, torch.nn.ModuleList))


def _parameter(values: np.ndarray, device: torch.device) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.tensor(values, device=device))


def _modules(base: BaseModel, linear: str, block: int) -> dict[str, int]:
    """transformers' modules for one of our block's `Linear`s, with their numbers of outputs."""
    return {
        name.removesuffix(".weight"): size
        for name, size in parts_of(base.architecture, f"blocks.{block}.{linear}.weight").items()
    }
