"""The GPT-2 that both towers start from."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.pretrained.folder import CONFIG, read_json
from mpdl_jax.models.pretrained.gpt2_config import parse_architecture
from mpdl_jax.models.pretrained.gpt2_tensors import HEAD, check_tensors, standard_tensors
from mpdl_jax.models.pretrained.locate import locate_model
from mpdl_jax.models.pretrained.weights import read_tensors


@dataclass(frozen=True)
class BaseModel:
    """`tensors` are float32, under transformers' names without `transformer.`, in its [in, out] layout."""

    architecture: Architecture
    tokenizer: Tokenizer
    tensors: dict[str, np.ndarray]


def load_base_model(name: str) -> BaseModel:
    load_architecture(name)  # Refuses another kind of model before its weights are downloaded.
    folder = locate_model(name)
    architecture, tokenizer = _describe(folder)
    tensors = standard_tensors(read_tensors(folder), folder)
    if HEAD in tensors:
        if np.array_equal(tensors[HEAD], tensors.get("wte.weight", ())):
            del tensors[HEAD]
        architecture = replace(architecture, tied_head=HEAD not in tensors)
    check_tensors(tensors, architecture, folder)
    return BaseModel(architecture, tokenizer, tensors)


def load_architecture(name: str) -> Architecture:
    """Reads no weights, so `tied_head` is what the config says; `load_base_model` compares the tensors."""
    config = locate_model(name, weights=False) / CONFIG
    return parse_architecture(read_json(config), config)


def load_tokenizer(name: str) -> Tokenizer:
    return _describe(locate_model(name, weights=False))[1]


def _describe(folder: Path) -> tuple[Architecture, Tokenizer]:
    architecture = parse_architecture(read_json(folder / CONFIG), folder / CONFIG)
    tokenizer = Tokenizer.from_folder(folder)
    if tokenizer.vocabulary_size > architecture.vocabulary_size:
        raise UserError(
            f"The tokenizer in {folder} has {tokenizer.vocabulary_size} tokens, but the embedding has only "
            f"{architecture.vocabulary_size} rows. Use the tokenizer that the model was trained with."
        )
    return architecture, tokenizer
