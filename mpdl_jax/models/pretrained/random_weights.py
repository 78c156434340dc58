"""A model folder with random weights, for trying a machine without a download."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers
from ml_dtypes import bfloat16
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
    shapes = tensor_shapes(sizes)

    def draw(name: str, rng: np.random.Generator) -> np.ndarray:
        is_norm = len(shapes[name]) == 1 and name.endswith("weight")
        return (0.02 * rng.standard_normal(shapes[name], np.float32) + is_norm).astype(bfloat16)

    with ThreadPoolExecutor() as pool:
        tensors = pool.map(draw, shapes, np.random.default_rng(0).spawn(len(shapes)))
        save_file(dict(zip(shapes, tensors, strict=True)), folder / "model.safetensors")
