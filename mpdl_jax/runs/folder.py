"""A run on disk. docs/run-folder.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pydantic
from jaxtyping import Float
from safetensors import SafetensorError
from safetensors.numpy import load_file

from data_pipeline.buckets import address_of, folder_for
from data_pipeline.errors import UserError
from data_pipeline.files import checksum
from data_pipeline.prepare import find_sources, prepare
from data_pipeline.prepared import PreparedData
from data_pipeline.storage import local_path, read_json
from data_pipeline.template import Template
from data_pipeline.tokenizer import Tokenizer, read_backend
from mpdl_jax.runs.migration import FORMAT, format_1_template, misreading_note, upgraded_settings
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import CONFIG, Flat, from_flat, out_path, read_settings, with_overrides
from mpdl_jax.settings.styles import Mix, parse_style

if TYPE_CHECKING:  # They import JAX, which `mpdl --help` must not wait for.
    from mpdl_jax.models.architecture import Architecture
    from mpdl_jax.models.pretrained import BaseModel

MANIFEST, EMBEDDINGS = "run.json", "embeddings.safetensors"
FIXED_FILES = ("tokenizer.json", EMBEDDINGS)  # They are written once.
TEACHER, TEACHER_ANSWERS = "teacher.jsonl", "teacher-answers.jsonl"
STYLES = "styles"  # It has a folder for each further target style, with its teacher's work and its results.
METRICS, PSEUDO = "metrics.jsonl", "pseudo.jsonl"
SAMPLE_NOTICE = (
    "This is the built-in sample, whose formality corpus is small and model-written. "
    "Its scores cannot be compared with the paper's."
)


class Change(NamedTuple):
    """Of the schedule, when a run was shortened on the way."""

    after_step: int
    key: str
    was: int | None
    now: int | None

    def __str__(self) -> str:
        return f"{self.key} was {self.was} until step {self.after_step}, and {self.now} from then on."


class Manifest(pydantic.BaseModel):
    """Format 1 has only the fields without a default."""

    format: int = FORMAT
    first_format: int = 1  # The one that the run began in.
    architecture: dict[str, Any]  # As in transformers' config.json.
    template: Template | None = None
    base: tuple[str, str | None] | None = None  # Its name when the run began, and its revision on the hub.
    init_step: int | None = None  # Of model.init_from.
    algorithm: dict[str, str] | None = None  # A researcher's own, as far as it can be described.
    changes: list[Change] = []
    compute_type: str = "float32"  # The one that it began in. Before format 3, that is what a CPU used.
    chat: bool | None = None  # Whether the style comes from a chat. Formats 1 and 2 do not say.
    inherits_a_chat: bool = False  # Through model.init_from. Its replies may then recite text that is not at hand.
    files: dict[str, str] = {}  # The checksums of FIXED_FILES.
    checksums: dict[str, str]  # Of each corpus, and of the base model.
    versions: dict[str, str]


def notices(config: Config) -> list[str]:
    """What must be said wherever the run's scores are shown."""
    return [SAMPLE_NOTICE] if ("sample",) in (config.data.transfer, config.data.test) else []


def data_folder(config: Config) -> Path:
    return local_path(config.machine.data_dir or "data", "--data-dir")


def out_folder(config: Config) -> Path:
    return out_path(config.machine.out, config.name)


def style_folder(run: Path, config: Config, number: int) -> Path:
    return run / STYLES / config.data.more_styles[number - 1].name if number else run


def style_checksums(data: PreparedData, config: Config, number: int) -> dict[str, str]:
    """As the manifest names them."""
    owner = f"s{number + 1} {config.data.more_styles[number - 1].name} " if number else ""
    return {owner + role: value for role, value in data.checksums.items()}


def prepare_in(folder: Path, config: Config, tokenizer: Tokenizer) -> PreparedData:
    """A run's corpora, with what its teacher wrote into its folder."""
    taught = folder / TEACHER if config.has_teacher else None
    return prepare(config.data, tokenizer, data_folder(config), config.seed, taught)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    manifest: Manifest
    config: Config
    mix: Mix | None = None  # Of its target styles. None is the first.
    whole: Config | None = None  # The run's own config, if `config` is a further style's view of it.

    @classmethod
    def open(cls, path: str | Path, changes: Flat | None = None) -> Self:
        """`changes` to its settings hold only for this value. Nothing is written."""
        given, path = path, folder_for(path, "a run")
        if address_of(given) and not path.exists():
            raise UserError(f"There is no run at {address_of(given)}. Check the address.")
        manifest = read_manifest(path)
        return cls(path, manifest, with_overrides(read_config(path / CONFIG), changes or {}))

    def of_style(self, mix: Mix | int) -> Self:
        """As that target style, or that mix of them, sees the run: like a run that has no other."""
        whole = self.whole or self.config
        mix = Mix.only(mix, whole.data) if isinstance(mix, int) else mix
        view = replace(self, config=whole.of_style(mix.main), mix=mix, whole=whole if mix.main else None)
        vars(view).update(tokenizer=self.tokenizer, architecture=self.architecture)  # They are slow to read.
        return view

    def styled(self, name: str) -> tuple[Self, int]:
        """The view for a style's name, and its index there: 0 for the everyday style, and else 1."""
        mix = parse_style(name, (self.whole or self.config).data)
        return (self.of_style(mix), 1) if mix else (self, 0)

    @property
    def styles(self) -> Mix:
        return self.mix or Mix.only(0, self.config.data)

    @property
    def style_name(self) -> str:
        names = (self.whole or self.config).data.target_names
        return "+".join(name for name, share in zip(names, self.styles.shares, strict=True) if share)

    @property
    def style_path(self) -> Path:
        return style_folder(self.path, self.config, self.styles.main)

    def taught(self) -> list[dict[str, Any]]:
        """All that its teacher wrote."""
        lines = (self.style_path / TEACHER).read_text(encoding="utf-8-sig").split("\n")
        return [json.loads(line) for line in lines if line.strip()]

    def at(self, path: Path) -> Self:
        """A copy of this run."""
        return replace(self, path=path)

    def is_intact(self, name: str) -> bool:
        """Of one of FIXED_FILES. Where the manifest has no checksum for it, it is enough that it can be read."""
        try:
            if name in self.manifest.files:
                return checksum([self.path / name]) == self.manifest.files[name]
            return bool(load_file(self.path / name) if name == EMBEDDINGS else read_backend(self.path))
        except (UserError, OSError, SafetensorError):
            return False

    def _require_intact(self, name: str) -> None:
        if name in self.manifest.files and not self.is_intact(name):
            raise UserError(f"{self.path / name} is damaged: it fails its checksum. Copy the run again.")

    def with_persona(self, persona: str | None) -> Self:
        """With this line added to its system prompt. Nothing is written."""
        if persona is None:
            return self
        from data_pipeline.chat_template import with_system_prompt

        if not isinstance(persona, str) or not persona.strip():
            raise UserError('A persona is a line of text, such as "You are Tom, a baker."')
        if self.config.generation.prompted:
            raise UserError(
                "This run has generation.prompted, which brings its own system line. Put the persona there."
            )
        prompt = "\n".join(filter(None, (self.config.model.system_prompt, persona)))
        template = with_system_prompt(self.path, self.tokenizer.template, prompt)
        template.room_in(self.architecture.positions, "Shorten the persona")
        config = with_overrides(self.config, {"model.system_prompt": prompt})
        return replace(self, manifest=self.manifest.model_copy(update={"template": template}), config=config)

    @cached_property
    def architecture(self) -> Architecture:
        from mpdl_jax.models.families import parse_architecture

        return parse_architecture(self.manifest.architecture, self.path / MANIFEST)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        backend = read_backend(self.path)
        tokenizer = Tokenizer(backend, self.manifest.template or format_1_template(backend, self.path))
        if tokenizer.rows_needed > self.architecture.vocabulary_size:
            raise UserError(f"The tokenizer in {self.path} has more tokens than its model. Copy the run again.")
        self._require_intact("tokenizer.json")
        return tokenizer

    def base(self) -> BaseModel:
        """The frozen model under a run's adapters. It is not in the folder, so it is found again and checked."""
        from mpdl_jax.models.pretrained import load_base_model

        name, (first_name, revision) = self.config.model.base, self.manifest.base or ("", None)
        wanted = f"{first_name} at revision {revision}" if revision else first_name
        advice = f"Put a copy of {wanted} in a folder, and name that folder as model.base in {self.path / CONFIG}."
        try:
            base = load_base_model(name, revision=revision if name == first_name else None, tokenizer=self.tokenizer)
        except UserError as error:
            cause = str(error).splitlines()[0].partition(" Give ")[0]
            raise UserError(f"{self.path} holds only adapters, and cannot find its base. {cause}\n{advice}") from error
        if (
            base.checksum != self.manifest.checksums.get("base_model")
            or base.architecture.describe() != self.architecture.describe()
        ):
            raise UserError(
                f"{name} is not the base that {self.path} was trained on: its checksum or config differs.\n{advice}"
            )
        return base

    def embeddings(self) -> Float[np.ndarray, "vocabulary width"]:
        """The base model's, which the discriminators and the SVM judge read."""
        if self.config.model.adapter_rank:
            return self.base().embeddings
        try:
            embeddings = load_file(self.path / EMBEDDINGS)["embeddings"]
            if embeddings.shape != (self.architecture.vocabulary_size, self.architecture.width):
                raise ValueError("its shape is not this model's")
        except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
            raise UserError(f"Cannot read {self.path / EMBEDDINGS} ({error}). Copy the run again.") from error
        self._require_intact(EMBEDDINGS)
        return embeddings

    def data(self) -> PreparedData:
        """The corpora are not in the folder. They are read again, and must be the same."""
        data = self.prepare(self.config, self.styles.main)
        for role, found in style_checksums(data, self.config, self.styles.main).items():
            if not role.endswith("test") and found != self.manifest.checksums.get(role):
                raise UserError(
                    f"The {role} corpus is not the one that {self.path} was trained on. "
                    f"Restore it{self.reading_note(role)}."
                )
        return data

    def prepare(self, config: Config, style: int = 0) -> PreparedData:
        """The corpora that `config` names, whether or not they are the run's. It is the view of that `style`."""
        tokenizer = self.tokenizer
        find_sources(config.data, data_folder(config))
        try:
            return prepare_in(style_folder(self.path, config, style), config, tokenizer)
        except UserError as error:
            if note := self.reading_note(""):
                raise UserError(f"{error}\n{self.path} cannot read its corpora{note}.") from error
            raise

    def reading_note(self, role: str) -> str:
        """For a corpus whose records have changed."""
        if role.startswith("teacher"):
            return f" (to train on an edited {TEACHER}, give a copy to a new run as --styled-dialogue)"
        return "" if role == "base_model" else misreading_note(self.manifest.first_format, self.path)

    def last_logged_step(self) -> int:
        return max((int(row["step"]) for row in self.log(METRICS)), default=0)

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


def has_checkpoint(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and any(folder.glob("checkpoints/[0-9]*"))


def read_config(path: Path) -> Config:
    """Reads a run's stored config, of any format."""
    return from_flat(upgraded_settings(read_settings(path)), f"{path}: ")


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
    except pydantic.ValidationError as error:
        raise UserError(f"{folder / MANIFEST} is damaged. Copy the run again.") from error
