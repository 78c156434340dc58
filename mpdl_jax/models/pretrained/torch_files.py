"""PyTorch's two checkpoint formats, read without PyTorch. The pickle may name only tensors and dictionaries."""

import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
MAX_PICKLE_BYTES = 16 * 2**20
MAX_EXPANSION = 8  # Tied tensors share a storage, and a zip may be compressed; neither comes near this.
_TYPES = {"Float": np.float32, "Half": np.float16, "BFloat16": ml_dtypes.bfloat16, "Double": np.float64}
_TYPES |= {"Long": np.int64, "Int": np.int32, "Byte": np.uint8, "Bool": np.bool_}


class _Storage(NamedTuple):
    key: str
    kind: str


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Dictionary(dict):
    def __setstate__(self, state: object) -> None:
        """A state dict's `_metadata`, which we do not need."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self.kinds: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Fresh functions, since a pickle can set attributes on whatever it is handed.
        if (module, name) == ("collections", "OrderedDict"):
            return lambda items=(): _Dictionary(items)
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _View(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.cuda") and name.removesuffix("Storage") in _TYPES:
            return name.removesuffix("Storage")
        raise ValueError(f"it asks to run {module}.{name}, and a checkpoint may hold only tensors")

    def persistent_load(self, saved: Any) -> _Storage:
        _, kind, key, _, _, *view = saved
        if any(view) or not isinstance(key, str) or self.kinds.setdefault(key, kind) != kind:
            raise ValueError("it has a storage of a kind that PyTorch no longer writes")
        return _Storage(key, kind)


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    most = MAX_EXPANSION * path.stat().st_size
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\3\4"
        file.seek(0)
        content, storages = _read_zip(file, most) if zipped else _read_legacy(file, most)
    if not isinstance(content, dict) or not all(
        isinstance(n, str) and isinstance(v, _View) for n, v in content.items()
    ):
        raise ValueError("it is not a plain dictionary of tensors")
    tensors = {name: _tensor(view, storages) for name, view in content.items()}
    if sum(tensor.nbytes for tensor in tensors.values()) > most:
        raise ValueError("its tensors are far larger than the file")
    return tensors


def _unpickle(file: BinaryIO) -> tuple[Any, dict[str, str]]:
    """The opcodes are checked first, since the unpickler allocates whatever sizes they claim."""
    start, data = file.tell(), file.read(MAX_PICKLE_BYTES)
    for opcode, argument, place in pickletools.genops(data):
        if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(data):
            raise ValueError("its pickle is damaged")
        end = (place or 0) + 1
    file.seek(start + end)
    unpickler = _Unpickler(data[:end])
    return unpickler.load(), unpickler.kinds


def _read_zip(file: BinaryIO, most: int) -> tuple[Any, dict[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > most:
            raise ValueError("it unpacks to far more than its size")
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise ValueError("it was saved on a big-endian machine")
        content, kinds = _unpickle(io.BytesIO(archive.read(f"{root}/data.pkl")))
        return content, {key: archive.read(f"{root}/data/{key}") for key in kinds}


def _read_legacy(file: BinaryIO, most: int) -> tuple[Any, dict[str, bytes]]:
    if _unpickle(file)[0] != LEGACY_MAGIC:
        raise ValueError("it is not a PyTorch checkpoint")
    _, (system, _), (content, kinds), (keys, _) = (_unpickle(file) for _ in range(4))
    if not system["little_endian"]:
        raise ValueError("it was saved on a big-endian machine")
    storages = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * np.dtype(_TYPES[kinds[key]]).itemsize
        storages[key] = file.read(min(size, most))
        if len(storages[key]) != size:
            raise ValueError("it is cut off")
    return content, storages


def _tensor(view: _View, storages: Mapping[str, bytes]) -> np.ndarray:
    flat = np.frombuffer(storages[view.storage.key], _TYPES[view.storage.kind])
    if not all(type(number) is int and number >= 0 for number in (view.offset, *view.shape, *view.strides)):
        raise ValueError("a tensor's shape is damaged")
    last = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    if math.prod(view.shape) and last >= len(flat):
        raise ValueError("a tensor reaches past its storage")
    strides = [stride * flat.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(flat[view.offset :], view.shape, strides, writeable=False)
