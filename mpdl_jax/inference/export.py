"""One mapping as a plain GPT-2 folder, which transformers loads with none of our code."""

import json
import re
import shutil
import uuid
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

from data_pipeline.errors import UserError
from data_pipeline.tokenizer import END_OF_TURN
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method.mappings import REPLY, Mapping
from mpdl_jax.models.pretrained.gpt2_config import describe_architecture
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.folder import RunFolder, notices
from mpdl_jax.settings.config import samples

# Training saw one turn of context, so the template keeps only the last message.
CHAT_TEMPLATE = "{{ messages[-1]['content'] | trim }}{{ eos_token }}"
CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [conversational, style-transfer, mpdl]
---

# A GPT-2 that {does} in the style `{style}`

Trained for {step} steps with mpdl-jax, an implementation of Multi-Pass Dual Learning (Li et al., NeurIPS 2021).

- Base model: `{base}`
- Dialogue: `{dialogue}`
- Style: `{style_source}`

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")
inputs = tokenizer.apply_chat_template([{{"role": "user", "content": "How are you?"}}], return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs)[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```

## Limits

It learned from single turns of at most {max_tokens} tokens, so the chat template keeps only the last message.
It has no safety training, and may repeat its training text or say false or offensive things.
The terms of the base model and of the corpora apply to it. {notices}
"""


def export(run: RunFolder, folder: Path, mapping: Mapping) -> None:
    _require_exportable(run, folder, mapping)
    weights, config, end_id = Weights(run, "float32"), run.config, run.tokenizer.end_id
    decoding = config.generation.reply if mapping.operation == REPLY else config.generation.rewrite
    ids = {"bos_token_id": end_id, "eos_token_id": end_id, "pad_token_id": end_id}
    generation = {"max_new_tokens": config.data.max_tokens, "do_sample": samples(decoding)}
    if samples(decoding):
        generation |= {"top_k": decoding.top_k, "top_p": decoding.top_p, "temperature": decoding.temperature}  # type: ignore[dict-item]
    documents = {
        "config.json": describe_architecture(run.architecture) | ids | {"architectures": ["GPT2LMHeadModel"]},
        "generation_config.json": ids | generation,
        "tokenizer_config.json": {f"{role}_token": END_OF_TURN for role in ("bos", "eos", "unk", "pad")}
        | {
            "tokenizer_class": "GPT2Tokenizer",
            "padding_side": "left",
            "model_max_length": run.architecture.positions,
            "clean_up_tokenization_spaces": False,
        },
    }
    scratch = folder.absolute().with_name(f".{folder.name}.{uuid.uuid4().hex}")
    try:
        scratch.mkdir(parents=True)
        save_file(
            gpt2_tensors(weights.tower(mapping.tower), mapping.tag),
            scratch / "model.safetensors",
            metadata={"format": "pt"},
        )
        run.tokenizer.save(scratch)
        for name, document in documents.items():
            (scratch / name).write_text(json.dumps(document, indent=1))
        (scratch / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        (scratch / "README.md").write_text(_card(run, mapping, weights.step), encoding="utf-8")
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def gpt2_tensors(tower: Tower, shares: tuple[float, ...]) -> dict[str, np.ndarray]:
    """The tag is added after attention at every position, so it is part of `attn.c_proj.bias`."""
    tower = jax.device_get(tower)
    tag = np.array(shares, np.float32) @ tower.tags[...]
    tensors = {"wte.weight": tower.embedding[...], "wpe.weight": tower.position_embedding[...]}
    modules = {"ln_f": tower.final_norm}
    for number, block in enumerate(tower.blocks):
        parts = {
            "ln_1": block.attention_norm,
            "attn.c_attn": block.attention_in,
            "attn.c_proj": block.attention_out,
        }
        parts |= {"ln_2": block.mlp_norm, "mlp.c_fc": block.mlp_in, "mlp.c_proj": block.mlp_out}
        modules |= {f"h.{number}.{name}": module for name, module in parts.items()}  # type: ignore[misc]
    for name, module in modules.items():
        tensors[f"{name}.weight"] = module.weight[...].T
        tensors[f"{name}.bias"] = module.bias[...] + (tag if name.endswith("attn.c_proj") else 0)
    named = {f"transformer.{name}": tensor for name, tensor in tensors.items()}
    if tower.own_head is not None:
        named["lm_head.weight"] = tower.head
    return {name: np.ascontiguousarray(tensor) for name, tensor in named.items()}


def _require_exportable(run: RunFolder, folder: Path, mapping: Mapping) -> None:
    method = run.config.method
    if run.config.model.form != "joint":
        raise UserError("A `routed` tower is not a plain GPT-2, so it cannot be exported. Train with model.form=joint.")
    if mapping.operation == REPLY and mapping.style and method.dual == "none":
        raise UserError(
            "A pipeline replies in two passes. Export them one by one: --style s0, and --style s1 --rewrite."
        )
    if mapping.operation != REPLY and method.transfer == "none":
        raise UserError("This run has method.transfer=none, so it never learned to rewrite. Leave out --rewrite.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not empty, so it is left alone. Name a new folder.")


def _card(run: RunFolder, mapping: Mapping, step: int) -> str:
    def code(*names: str) -> str:
        """For a Markdown code span, and without the folders of this machine."""
        return re.sub(
            r"[`\s]+", " ", ", ".join(Path(name).name if Path(name).is_absolute() else name for name in names)
        )

    data = run.config.data
    return CARD.format(
        does="replies" if mapping.operation == REPLY else "rewrites",
        style=code(data.styles[bool(mapping.style)]),
        step=step,
        base=code(run.config.model.base),
        dialogue=code(*data.dialogue),
        style_source=code(*data.transfer, *data.style_text),
        max_tokens=data.max_tokens,
        notices=" ".join(notices(run.config)),
    )
