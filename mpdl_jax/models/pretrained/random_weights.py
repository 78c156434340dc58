"""A model folder with random weights, for trying a machine without a download."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from data_pipeline.tokenizer import END_OF_TEXT
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.tensors import tensor_shapes


def write_random_model(folder: Path, sizes: Architecture, texts: Iterable[str]) -> None:
    """Its tokenizer is learned from `texts`."""
    folder.mkdir()
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, sizes.vocabulary_size, special_tokens=[END_OF_TEXT], show_progress=False)
    bpe.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(sizes.describe()))
    rng = np.random.default_rng(0)
    tensors = {
        name: 0.02 * rng.standard_normal(shape, np.float32) + (len(shape) == 1 and name.endswith("weight"))
        for name, shape in tensor_shapes(sizes).items()
    }
    save_file(tensors, folder / "model.safetensors")
