"""The pretrained model that both towers start from."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from data_pipeline.errors import UserError
from data_pipeline.storage import read_json
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.backbone import Backbone
from mpdl_jax.models.families import parse_architecture
from mpdl_jax.models.pretrained.advice import refuse_an_adapter
from mpdl_jax.models.pretrained.checkpoint_names import fit_tensors
from mpdl_jax.models.pretrained.folder import CONFIG, file_names
from mpdl_jax.models.pretrained.locate import complete_cache, locate_config, locate_model
from mpdl_jax.models.pretrained.tokenizer_files import chat_template_in, read_tokenizer
from mpdl_jax.models.pretrained.weights import OnDisk, read_tensors, widened
from mpdl_jax.models.tensors import Tensors, embedding_name, from_tensors
from mpdl_jax.terminal import warn

NUMBERS_AT_ONCE = 2**17  # They stay in the CPU's cache.
_SUMS: dict[frozenset, list[tuple[str, int]]] = {}  # By the state of a folder's files.


@dataclass(frozen=True)
class BaseModel:
    architecture: Architecture
    tokenizer: Tokenizer
    stored: Mapping[str, np.ndarray | OnDisk]  # In their file's type.
    checksum: str  # Of the weights in float32, and of the vocabulary's size.
    revision: str | None = None  # Its commit on the hub.

    @property
    def tensors(self) -> Tensors:
        """In float32."""
        return {name: widened(tensor) for name, tensor in self.stored.items()}

    @property
    def embeddings(self) -> Float[np.ndarray, "vocabulary width"]:
        return widened(self.stored[embedding_name(self.architecture)])

    def backbone(self) -> Backbone:
        return from_tensors(self.architecture, self.tensors)


def load_base_model(
    name: str, system_prompt: str | None = None, *, revision: str | None = None, tokenizer: Tokenizer | None = None
) -> BaseModel:
    """An unsupported model is refused before its weights are downloaded. A run can bring its own `tokenizer`."""
    architecture = load_architecture(name, revision)
    tokenizer = tokenizer or load_tokenizer(name, system_prompt)
    folder = locate_model(name, revision=revision)
    architecture, tensors = fit_tensors(read_tensors(folder, as_stored=True), architecture, folder)
    if tokenizer.rows_needed > architecture.vocabulary_size:
        raise UserError(
            f"The tokenizer for {folder} has {tokenizer.vocabulary_size} tokens, but the embedding has only "
            f"{architecture.vocabulary_size} rows. Use the tokenizer that the model was trained with."
        )
    from_hub = folder.parent.name == "snapshots" and not Path(name).expanduser().is_dir()
    files = frozenset(
        (path, path.stat().st_ctime_ns, path.stat().st_size) for path in folder.iterdir() if path.is_file()
    )
    if files not in _SUMS:  # A command loads its base for the teacher, for training and for scoring.
        _SUMS[files] = _sums(tensors, folder)
    checksum = hashlib.sha256(repr((_SUMS[files], tokenizer.vocabulary_size)).encode()).hexdigest()
    return BaseModel(architecture, tokenizer, tensors, checksum, folder.name if from_hub else None)


def _sums(tensors: Tensors, folder: Path) -> list[tuple[str, int]]:
    """The one pass over the weights before they are used, so it also refuses broken ones."""

    def summed(name: str) -> tuple[str, int]:
        stored, crc = np.asarray(tensors[name]), 0
        for rows in np.array_split(stored, stored.size // NUMBERS_AT_ONCE + 1):
            if not np.isfinite(wide := np.ascontiguousarray(widened(rows))).all():
                raise UserError(f"{name} in {folder} holds NaN or infinity. Use an earlier or a fresh checkpoint.")
            crc = zlib.crc32(wide, crc)  # type: ignore[arg-type]
        return name, crc

    return list(map(summed, sorted(tensors)))


def load_architecture(name: str, revision: str | None = None) -> Architecture:
    """Reads no weights, so the head and the vocabulary are as the config says."""
    config = locate_config(name, revision)
    return parse_architecture(read_json(config), f"The {CONFIG} of {name}")


def load_tokenizer(name: str, system_prompt: str | None = None) -> Tokenizer:
    """For a new run. One that has begun has its own tokenizer, and knows its base by a checksum."""
    refuse_an_adapter(name, file_names(locate_config(name).parent), "--base-model")
    is_gpt2 = load_architecture(name).model_type == "gpt2"
    if not (is_gpt2 or chat_template_in(locate_model(name, weights=False))):
        complete_cache(name)
        if not chat_template_in(locate_model(name, weights=False)):
            warn(f"{name} has no chat template, so it gets each source with only the end token after it.")
    return read_tokenizer(locate_model(name, weights=False), is_gpt2, system_prompt)
