"""Our two towers as transformers' models, with PEFT for adapters."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from data_pipeline.packing import TAGS
from mpdl_jax.models.pretrained import BaseModel
from mpdl_jax.models.pretrained.weights import widened
from mpdl_jax.models.tensors import parts_of
from mpdl_jax.settings.config import Config

Arrays = Mapping[str, np.ndarray]


class Tower(torch.nn.Module):
    """`chosen` is each row's tag."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.tags, self.chosen = model, torch.nn.ParameterList(), torch.zeros(1, TAGS)

    def activate(self, training: bool) -> "Tower":
        return self.train(training)

    def new_tags(self, values: np.ndarray) -> torch.nn.Parameter:
        self.tags.append(torch.nn.Parameter(torch.tensor(values)))
        return self.tags[-1]


class WholeTower(Tower):
    """The tag is added after attention in every block."""

    def __init__(self, base: BaseModel, config: Config, arrays: Arrays) -> None:
        super().__init__(_model(base, config, arrays))
        self.new_tags(arrays["tags"])
        for block in range(base.architecture.layers):
            (name,) = _modules(base, "attention_out", block)
            self.model.base_model.get_submodule(name).register_forward_hook(self._add_tag)

    def _add_tag(self, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return output + (self.chosen @ self.tags[0])[:, None]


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
        rank, transposed = config.model.adapter_rank, base.architecture.transposed
        settings = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, fan_in_fan_out=transposed)
        peft.inject_adapter_in_model(settings, model, name)
        self.name, self.layers = name, [model.base_model.get_submodule(module) for module in targets]
        for linear in linears:
            down, up, tags = (arrays[f"adapters.{linear}.{part}"] for part in ("down", "up", "tags"))
            for block in range(base.architecture.layers):
                modules, gate = _modules(base, linear, block), partial(self._gate, self.new_tags(tags[block]))
                for module, rows in zip(
                    modules, np.split(up[block], np.cumsum(list(modules.values()))[:-1]), strict=True
                ):
                    layer = model.base_model.get_submodule(module)
                    layer.lora_A[name].weight.data, layer.lora_B[name].weight.data = map(
                        torch.tensor, (down[block], rows)
                    )
                    layer.cast_input_dtype_enabled = False  # Autocast would only cast it back.
                    layer.lora_A[name].register_forward_hook(gate)

    def activate(self, training: bool) -> Tower:
        if self.layers[0].active_adapters != [self.name]:
            for layer in self.layers:
                layer.set_adapter(self.name)
        return self.train(training)

    def _gate(self, tags: torch.Tensor, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return output * (self.chosen @ tags)[:, None]


def torch_towers(base: BaseModel, config: Config, trained: list[Arrays], frozen_type: torch.dtype) -> list[Tower]:
    if not config.model.adapter_rank:
        return [WholeTower(base, config, arrays) for arrays in trained]
    shared = _model(base, config, base.stored, frozen_type)
    return [AdapterTower(shared, base, config, arrays, f"tower{side}") for side, arrays in enumerate(trained)]


def _model(base: BaseModel, config: Config, tensors: Mapping[str, Any], kind: torch.dtype = torch.float32) -> Any:
    sizes, end_id, rate = base.architecture, base.tokenizer.end_id, config.model.dropout
    rates = {"attention_dropout": config.model.attention_dropout}
    if sizes.model_type == "gpt2":
        rates = {"resid_pdrop": rate, "embd_pdrop": rate, "attn_pdrop": config.model.attention_dropout}
    settings = transformers.AutoConfig.for_model(**sizes.describe(), **rates, bos_token_id=end_id, eos_token_id=end_id)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=kind)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.tensor(widened(tensors[name.removeprefix(sizes.tensor_prefix)])))
    return model


def _modules(base: BaseModel, linear: str, block: int) -> dict[str, int]:
    """transformers' modules for one of our block's `Linear`s, with their numbers of outputs."""
    return {
        name.removesuffix(".weight"): size
        for name, size in parts_of(base.architecture, f"blocks.{block}.{linear}.weight").items()
    }
