"""One mapping as a plain model folder, which transformers loads with none of our code."""

import json
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from data_pipeline.errors import UserError
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method.mappings import REPLY, Mapping
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.models.pretrained.checkpoint_names import HEAD
from mpdl_jax.models.tensors import to_tensors
from mpdl_jax.runs.folder import RunFolder, notices
from mpdl_jax.settings.config import samples

# For a base without a template. Training saw one turn of context, so it keeps only the last message.
LAST_MESSAGE = "{{ messages[-1]['content'] | trim }}{{ eos_token }}"
CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [conversational, style-transfer, mpdl]
---

# A model that {does} in the style `{style}`

Trained for {step} steps with mpdl-jax, an implementation of Multi-Pass Dual Learning (Li et al., NeurIPS 2021).

- Base model: `{base}`
- Dialogue: `{dialogue}`
- Style: `{style_source}`

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")
messages = [{{"role": "user", "content": "How are you?"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs)[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```

## Limits

It learned from texts of at most {max_tokens} tokens{history}.
It had no safety training from us, and may repeat its training text or say false or offensive things.
The terms of the base model and of the corpora apply to it. {notices}
"""


def export(run: RunFolder, folder: Path, mapping: Mapping, step: int | str | None = None) -> None:
    _require_exportable(run, folder, mapping)
    weights = Weights(run, "float32", step)
    backbone = weights.tower(mapping.tower).on(weights.base).merged(mapping.tag)
    scratch = folder.absolute().with_name(f".{folder.name}.{uuid.uuid4().hex}")
    try:
        scratch.mkdir(parents=True)
        save_weights(backbone, scratch)
        run.tokenizer.save(scratch)
        for name, document in _documents(run, backbone.sizes, mapping).items():
            (scratch / name).write_text(json.dumps(document, indent=1))
        template = run.tokenizer.template
        jinja = template.jinja or "{{ bos_token }}" * bool(template.prefix) + LAST_MESSAGE
        (scratch / "chat_template.jinja").write_text(jinja, encoding="utf-8")
        (scratch / "README.md").write_text(_card(run, mapping, weights.step), encoding="utf-8")
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def save_weights(backbone: Backbone, folder: Path) -> None:
    """In float32, since 16 bits would round away much of what small adapters add."""
    prefix = backbone.sizes.tensor_prefix
    tensors = {prefix * (name != HEAD) + name: np.ascontiguousarray(t) for name, t in to_tensors(backbone).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _documents(run: RunFolder, sizes: Architecture, mapping: Mapping) -> dict[str, dict[str, Any]]:
    config, tokenizer, template = run.config, run.tokenizer, run.tokenizer.template
    decoding = config.generation.reply if mapping.operation == REPLY else config.generation.rewrite
    start_id, ends = (*template.prefix, template.end_id)[0], [template.end_id, *template.other_ends]
    ids = {"bos_token_id": start_id, "eos_token_id": ends if ends[1:] else ends[0], "pad_token_id": template.end_id}
    generation: dict[str, Any] = {"max_new_tokens": config.data.max_tokens, "do_sample": samples(decoding)}
    if samples(decoding):
        generation |= {"top_k": decoding.top_k, "top_p": decoding.top_p, "temperature": decoding.temperature}
    end = tokenizer.token(template.end_id)
    tokens = dict(template.special_tokens) or {"bos_token": tokenizer.token(start_id), "eos_token": end}
    return {
        "config.json": sizes.describe() | ids | {"architectures": [sizes.model_types[sizes.model_type]]},
        "generation_config.json": ids | generation,
        "tokenizer_config.json": {"pad_token": end}
        | tokens
        | {
            "tokenizer_class": "PreTrainedTokenizerFast",  # Any other class rebuilds the tokenizer in its own way.
            "model_input_names": ["input_ids", "attention_mask"],
            "padding_side": "left",
            "model_max_length": sizes.positions,
            "clean_up_tokenization_spaces": False,
        },
    }


def _require_exportable(run: RunFolder, folder: Path, mapping: Mapping) -> None:
    method = run.config.method
    if run.config.model.form != "joint":
        raise UserError("A `routed` tower is not a plain model, so it cannot be exported. Train with model.form=joint.")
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
        history="" if run.tokenizer.template.jinja else ", so the chat template keeps only the last message",
        notices=" ".join(notices(run.config)),
    )
