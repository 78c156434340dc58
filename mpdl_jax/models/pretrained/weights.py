"""The tensors in a model folder, whatever their file format."""

from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
from flax import serialization, traverse_util
from safetensors.numpy import load_file

from data_pipeline.errors import UserError
from mpdl_jax.models.pretrained.folder import INDEX_SUFFIX, choose_weights, file_names, shard_names
from mpdl_jax.models.pretrained.torch_files import read_torch_file

HALF_TYPES = (np.float16, ml_dtypes.bfloat16)


def read_tensors(folder: Path, as_stored: bool = False) -> dict[str, np.ndarray]:
    """Tensors under PyTorch's names and layout. Floating-point ones become float32, unless they stay `as_stored`."""
    chosen = choose_weights(file_names(folder), folder)
    if chosen is None:
        raise UserError(f"{folder} has no weights file.")
    readers: dict[str, Callable[[Path], dict]] = {".safetensors": load_file, ".msgpack": _read_flax}
    tensors: dict[str, np.ndarray] = {}
    for name in shard_names(folder / chosen) if chosen.endswith(INDEX_SUFFIX) else [chosen]:
        read = readers.get(Path(name).suffix, read_torch_file)
        try:
            with np.errstate(all="ignore"):
                for key, tensor in read(folder / name).items():
                    tensors[key] = tensor if as_stored and tensor.dtype in HALF_TYPES else widened(tensor)
        except Exception as error:  # Each parser has its own errors, and a damaged file can cause any of them.
            cause = (str(error) or type(error).__name__).splitlines()[0][:160]
            raise UserError(
                f"Cannot read {folder / name}: {cause}. Copy it again, or use another checkpoint."
            ) from error
    return tensors


def widened(tensor: np.ndarray) -> np.ndarray:
    return tensor.astype(np.float32) if tensor.dtype in (*HALF_TYPES, np.float64) else tensor


def _read_flax(path: Path) -> dict[str, np.ndarray]:
    tensors = {}
    for (*modules, leaf), tensor in traverse_util.flatten_dict(
        serialization.msgpack_restore(path.read_bytes())
    ).items():
        # Every Flax kernel, GPT-2's Conv1D included, is the transpose of PyTorch's.
        tensors[".".join([*modules, "bias" if leaf == "bias" else "weight"])] = tensor.T if leaf == "kernel" else tensor
    return tensors
