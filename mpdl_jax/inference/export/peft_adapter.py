"""One mapping of a run with adapters as plain LoRA, in the files that PEFT reads."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from mpdl_jax.inference.export.merged import Merged
from mpdl_jax.models.tensors import parts_of

USAGE = """```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

tokenizer = AutoTokenizer.from_pretrained(".")
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained({base}), ".")
messages = [{{"role": "user", "content": "How are you?"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
made = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained("."))
print(tokenizer.decode(made[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""


def usage(model: Merged) -> str:
    return USAGE.format(base=json.dumps(_hub_name(model) or "THE BASE'S FOLDER"))


def save_adapter(model: Merged, folder: Path) -> None:
    """Where we join projections, each of PEFT's gets the same `down` and its own rows of `up`."""
    sizes, rank = model.sizes, model.run.config.model.adapter_rank
    tensors, targets = dict[str, np.ndarray](), set[str]()
    for name, (up, down) in model.low_rank.items():
        parts = parts_of(sizes, name)
        for part, rows in zip(parts, np.split(up, np.cumsum(list(parts.values()))[:-1]), strict=True):
            module = f"base_model.model.{sizes.tensor_prefix}{part.removesuffix('.weight')}"
            tensors |= {f"{module}.lora_A.weight": np.array(down), f"{module}.lora_B.weight": np.array(rows)}
            targets.add(module.rpartition(".")[2])
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    first_name, revision = model.run.manifest.base or (None, None)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _hub_name(model),
        "revision": revision if first_name == _hub_name(model) else None,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(targets),
        "fan_in_fan_out": sizes.transposed,
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=1))


def _hub_name(model: Merged) -> str | None:
    """A local base's path is not for sharing."""
    base = model.run.config.model.base
    return base if model.shown.model.base == base else None
