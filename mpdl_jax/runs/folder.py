"""A run on disk. docs/run-folder.md describes the format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file

from data_pipeline.errors import UserError
from data_pipeline.prepare import prepare
from data_pipeline.prepared import PreparedData
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.pretrained import parse_architecture
from mpdl_jax.models.pretrained.folder import read_json
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import read_settings, with_overrides

FORMAT = 2
MANIFEST, CONFIG, EMBEDDINGS = "run.json", "config.yaml", "embeddings.safetensors"
METRICS, PSEUDO = "metrics.jsonl", "pseudo.jsonl"
PREDICTIONS, REPLIES, SCORES, REPORT = "predictions.jsonl", "replies.jsonl", "scores.json", "report.html"
SAMPLE_NOTICE = (
    "This is the built-in sample, whose formality corpus is small and model-written. "
    "Its scores cannot be compared with the paper's."
)


class Manifest(BaseModel):
    format: int = FORMAT
    architecture: dict[str, Any]  # As in transformers' config.json.
    checksums: dict[str, str]  # Of each corpus, and of the base model.
    versions: dict[str, str]


def notices(config: Config) -> list[str]:
    """What must be said wherever the run's scores are shown."""
    return [SAMPLE_NOTICE] if ("sample",) in (config.data.transfer, config.data.test) else []


def data_folder(config: Config) -> Path:
    return Path(config.machine.data_dir or "data").expanduser()


def out_folder(config: Config) -> Path:
    return Path(config.machine.out or f"runs/{config.name}").expanduser()


@dataclass(frozen=True)
class RunFolder:
    path: Path
    manifest: Manifest
    config: Config

    @classmethod
    def open(cls, path: str | Path) -> Self:
        path = Path(path).expanduser()
        manifest = read_manifest(path)
        return cls(path, manifest, with_overrides(Config(), read_settings(path / CONFIG), f"{path / CONFIG}: "))

    @cached_property
    def architecture(self) -> Architecture:
        return parse_architecture(self.manifest.architecture, self.path / MANIFEST)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_folder(self.path)
        if tokenizer.vocabulary_size > self.architecture.vocabulary_size:
            raise UserError(f"The tokenizer in {self.path} has more tokens than its model. Copy the run again.")
        return tokenizer

    def embeddings(self) -> Float[np.ndarray, "vocabulary width"]:
        """The base model's, which the discriminators and the SVM judge read."""
        try:
            embeddings = load_file(self.path / EMBEDDINGS)["embeddings"]
            if embeddings.shape != (self.architecture.vocabulary_size, self.architecture.width):
                raise ValueError("its shape is not this model's")
        except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
            raise UserError(f"Cannot read {self.path / EMBEDDINGS} ({error}). Copy the run again.") from error
        return embeddings

    def data(self) -> PreparedData:
        """The corpora are not in the folder. They are read again, and must be the same."""
        data = prepare(self.config.data, self.tokenizer, data_folder(self.config), self.config.seed)
        for role, checksum in data.checksums.items():
            if role != "test" and checksum != self.manifest.checksums.get(role):
                raise UserError(f"The {role} corpus is not the one that {self.path} was trained on. Restore it.")
        return data

    def log(self, name: str) -> Iterator[dict[str, Any]]:
        """The rows of METRICS or PSEUDO, up to a line that a kill cut off."""
        if (self.path / name).is_file():
            with (self.path / name).open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    if not line.endswith(b"\n"):
                        return
                    try:
                        row = json.loads(line)
                        int(row["step"])
                    except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
                        raise UserError(f"{self.path / name}, line {number}: damaged. Remove that line.") from error
                    yield row


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}. Name a folder that `mpdl train` made, such as runs/sample.")
    stored = read_json(folder / MANIFEST)
    if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise UserError(
            f"{folder} has run-folder format {stored['format']}, and this version reads up to format {FORMAT}. "
            "Upgrade mpdl-jax."
        )
    try:
        return Manifest.model_validate(stored)
    except ValidationError as error:
        raise UserError(f"{folder / MANIFEST} is damaged. Copy the run again.") from error
