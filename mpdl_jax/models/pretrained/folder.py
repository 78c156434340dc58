"""Which files make up a model folder."""

import reprlib
from collections.abc import Collection
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.storage import read_json

CONFIG, CARD, ADAPTER = "config.json", "README.md", "adapter_config.json"
INDEX_SUFFIX = ".index.json"

# Best first. Flax's copy is last because it drops a head that differs from the embedding.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "flax_model.msgpack")
_TOKENIZER_FILES = (["tokenizer.json"], ["vocab.json", "merges.txt"], ["vocab.txt"])
OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    CARD,
    ADAPTER,
)


def file_names(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def choose_weights(names: Collection[str], where: str | Path) -> str | None:
    """The best weights file, or the index of its shards."""
    for name in WEIGHT_FILES:
        for candidate in (name, name + INDEX_SUFFIX):
            if candidate in names:
                return candidate
    pickles = sorted(name for name in names if name.endswith(".pkl"))  # As DialoGPT's makers ship them.
    if len(pickles) > 1:
        raise UserError(f"{where} has several checkpoints ({', '.join(pickles[:3])}). Keep one in the folder.")
    return pickles[0] if pickles else None


def choose_tokenizer(names: Collection[str]) -> list[str]:
    return next((files for files in _TOKENIZER_FILES if all(file in names for file in files)), [])


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UserError(f"{index} has no weight_map. Copy the model again.")
    for name in weight_map.values():
        if not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/\\:\0"):
            raise UserError(f"{index} names the shard {reprlib.repr(name)}, which is no file in its folder.")
    return sorted(set(weight_map.values()))
