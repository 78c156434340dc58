"""The tensors in a model folder, whatever their file format."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from flax import serialization, traverse_util
from safetensors import safe_open

from data_pipeline.errors import UserError
from mpdl_jax.models.pretrained.folder import INDEX_SUFFIX, choose_weights, file_names, shard_names
from mpdl_jax.models.pretrained.torch_files import read_torch_file

HALF_TYPES = (np.float16, ml_dtypes.bfloat16)
FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


@dataclass(frozen=True)
class OnDisk:
    """A tensor that is read whenever NumPy needs it, so that a model is never whole on the host."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        with _explaining_failure(self.path), safe_open(self.path, "numpy") as file:  # An open file keeps its pages.
            return file.get_tensor(self.name)


def read_tensors(folder: Path, as_stored: bool = False) -> dict[str, Any]:
    """Tensors under PyTorch's names and layout. Floating-point ones become float32, unless they stay `as_stored`."""
    chosen = choose_weights(file_names(folder), folder)
    if chosen is None:
        raise UserError(f"{folder} has no weights file.")
    readers: dict[str, Callable[[Path], dict]] = {".safetensors": _list_safetensors, ".msgpack": _read_flax}
    tensors: dict[str, Any] = {}
    for name in shard_names(folder / chosen) if chosen.endswith(INDEX_SUFFIX) else [chosen]:
        with _explaining_failure(folder / name), np.errstate(all="ignore"):
            for key, tensor in readers.get(Path(name).suffix, read_torch_file)(folder / name).items():
                tensors[key] = tensor if as_stored and tensor.dtype != np.float64 else widened(tensor)
    return tensors


def widened(tensor: np.ndarray | OnDisk) -> np.ndarray:
    array = np.asarray(tensor)
    return array.astype(np.float32) if array.dtype in (*HALF_TYPES, np.float64) else array


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each parser has its own errors, and a damaged file can cause any of them.
        cause = (str(error) or type(error).__name__).splitlines()[0][:160]
        raise UserError(f"Cannot read {path}: {cause}. Copy it again, or use another checkpoint.") from error


def _list_safetensors(path: Path) -> dict[str, OnDisk | np.ndarray]:
    def listed(name: str) -> OnDisk | np.ndarray:
        part = file.get_slice(name)
        kind = FLOAT_TYPES.get(part.get_dtype())
        return OnDisk(path, name, tuple(part.get_shape()), np.dtype(kind)) if kind else file.get_tensor(name)

    with safe_open(path, "numpy") as file:
        return {name: listed(name) for name in file.offset_keys()}


def _read_flax(path: Path) -> dict[str, np.ndarray]:
    tensors = {}
    for (*modules, leaf), tensor in traverse_util.flatten_dict(
        serialization.msgpack_restore(path.read_bytes())
    ).items():
        # Every Flax kernel, GPT-2's Conv1D included, is the transpose of PyTorch's.
        tensors[".".join([*modules, "bias" if leaf == "bias" else "weight"])] = tensor.T if leaf == "kernel" else tensor
    return tensors
