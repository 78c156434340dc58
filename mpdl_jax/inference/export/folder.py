"""One mapping as a model folder or an adapter, which transformers loads with none of our code."""

import json
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.numpy import save_file

from data_pipeline.errors import UserError
from data_pipeline.storage import explaining_failure, new_folder
from mpdl_jax.inference.export import peft_adapter
from mpdl_jax.inference.export.card import model_card
from mpdl_jax.inference.export.merged import Merged, merge
from mpdl_jax.method.mappings import REPLY, Mapping
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.pretrained.checkpoint_names import HEAD
from mpdl_jax.models.pretrained.licence import licence_of
from mpdl_jax.models.tensors import tensor_shapes
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import samples

SHARD_BYTES = 2 * 10**9  # Only one shard is in memory at a time.
USAGE = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")
messages = [{"role": "user", "content": "How are you?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs)[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""


def export_folder(run: RunFolder, folder: Path, mapping: Mapping, step: int | str | None, library: str) -> None:
    """`library` is transformers, or peft for only the adapters."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not empty, so it is left alone. Name a new folder.")
    is_adapter = library == "peft"
    if is_adapter and not run.config.model.adapter_rank:
        raise UserError(
            "This run trained every weight, so it has no adapter for PEFT. Export with --format transformers."
        )
    model = merge(run, mapping, step)
    card = model_card(
        model, library, peft_adapter.usage(model) if is_adapter else USAGE, licence_of(run.config.model.base)
    )
    with explaining_failure(folder), new_folder(folder) as scratch:
        scratch.mkdir()
        documents = _documents(model)
        if is_adapter:
            peft_adapter.save_adapter(model, scratch)
            del documents["config.json"]  # With it, transformers would look for whole weights here.
        else:
            save_weights(model.sizes, model.tensors, scratch)
        run.tokenizer.save(scratch)
        for name, document in documents.items():
            (scratch / name).write_text(json.dumps(document, indent=1))
        (scratch / "chat_template.jinja").write_text(model.chat_template, encoding="utf-8")
        (scratch / "README.md").write_text(card, encoding="utf-8")


def save_weights(sizes: Architecture, tensors: Iterator[tuple[str, np.ndarray]], folder: Path) -> None:
    """In float32, since 16 bits would round away much of what small adapters add."""

    def named(name: str) -> str:
        return sizes.tensor_prefix * (name != HEAD) + name

    shards = split_state_dict_into_shards_factory(
        {named(name): 4 * math.prod(shape) for name, shape in tensor_shapes(sizes).items()},
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    places: dict[str, str] = {}
    for file, names in shards.filename_to_tensors.items():
        own = {named(name): np.ascontiguousarray(tensor) for name, tensor in islice(tensors, len(names))}
        save_file(own, folder / file, metadata={"format": "pt"})
        places |= dict.fromkeys(own, file)
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def _generation(model: Merged) -> dict[str, Any]:
    decoding = model.decoding
    settings: dict[str, Any] = {"max_new_tokens": model.max_tokens, "do_sample": samples(decoding)}
    if samples(decoding):
        settings |= {"top_k": decoding.top_k, "top_p": decoding.top_p, "temperature": decoding.temperature}
    if decoding.beams > 1:
        settings |= {"num_beams": decoding.beams, "length_penalty": decoding.length_penalty}
    if decoding.min_tokens:
        settings["min_new_tokens"] = decoding.min_tokens
    # transformers counts the source's n-grams too, and a rewrite must be free to repeat those.
    if decoding.no_repeat_ngram and model.mapping.operation == REPLY:
        settings["no_repeat_ngram_size"] = decoding.no_repeat_ngram
    return settings


def _documents(model: Merged) -> dict[str, dict[str, Any]]:
    tokenizer, template, sizes = model.run.tokenizer, model.run.tokenizer.template, model.sizes
    start_id, ends = model.start_id, list(template.ends)
    ids = {"bos_token_id": start_id, "eos_token_id": ends if ends[1:] else ends[0], "pad_token_id": template.end_id}
    return {
        "config.json": sizes.describe() | ids | {"architectures": [sizes.model_types[sizes.model_type]]},
        "generation_config.json": ids | _generation(model),
        "tokenizer_config.json": {"pad_token": tokenizer.token(template.end_id)}
        | model.special_tokens
        | {
            "tokenizer_class": "PreTrainedTokenizerFast",  # Any other class rebuilds the tokenizer in its own way.
            "model_input_names": ["input_ids", "attention_mask"],
            "padding_side": "left",
            "model_max_length": sizes.positions,
            "clean_up_tokenization_spaces": False,
        },
    }
