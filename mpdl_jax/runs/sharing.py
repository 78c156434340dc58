"""A run as a report or an export may show it: without a path, a file's name or a contact."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from data_pipeline.corpora import is_path
from data_pipeline.readers.tfds import PREFIX as TFDS_PREFIX
from mpdl_jax.runs.folder import RunFolder, data_folder
from mpdl_jax.runs.migration import chat_and_style
from mpdl_jax.settings.config import Config, is_address
from mpdl_jax.settings.loading import Flat, flatten, with_corpora, with_overrides

OWN_FILE = "own file"
_MODELS = ("model.base", "evaluation.gpt2", "evaluation.bert_model", "evaluation.relevance_model")
_FOLDERS = re.compile(r"(?<![\w:/.<])~?/(?:[^\s/,;()]+/)+")


def shareable(run: RunFolder) -> RunFolder:
    """Only for showing: its config names no file that could be read, and no other style."""
    config = run.config.model_copy(update={"data": run.config.data.model_copy(update={"more_styles": ()})})
    flat = flatten(config.model_dump())
    changes: Flat = with_corpora(flat, shown_source)
    changes |= {key: shown_model(flat[key]) for key in _MODELS}
    changes |= {"teacher.name": shown_teacher(config), "teacher.model": None}
    changes |= {
        "model.init_from": config.model.init_from and "another run",
        "machine.data_dir": None,
        "machine.wandb": None,
    }
    changes |= {f"own.{key}": OWN_FILE for key, value in config.own.items() if _is_local(str(value))}
    if is_chat(run):
        everyday, style = config.data.styles
        style = style if run.manifest.chat or run.whole else chat_and_style(config, data_folder(config))[1]
        speaker = config.data.speaker and "one speaker"
        if persona := config.teacher.persona:  # It may name the speaker.
            prompt = config.model.system_prompt
            changes |= {
                "teacher.persona": "a persona",
                "model.system_prompt": prompt and prompt.replace(persona, "a persona"),
            }
        changes |= {"name": "character", "data.speaker": speaker, "data.styles": [everyday, style]}
    return replace(run, config=with_overrides(config, changes))


def shown_teacher(config: Config) -> str:
    return shown_chat_model(config.teacher_name, config.teacher.model)


def shown_chat_model(name: str, model: str | None) -> str:
    """An address may be a private host's, and a server may name its model by a path."""
    if not is_address(name):
        return shown_model(name)
    model = model or "a model"
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.:-]+", model) and not model.endswith(".gguf")
    return f"{model if is_hub_name else PureWindowsPath(model).name} at an address"


def shown_model(name: str) -> str:
    return "a local model" if _is_local(name) else name


def is_chat(run: RunFolder) -> bool:
    """Whether its style comes from a chat."""
    known = run.manifest.chat
    return chat_and_style(run.config, data_folder(run.config))[0] if known is None else known


def shown_source(name: str) -> str:
    return OWN_FILE if is_path(name) or _is_local(name.removeprefix(TFDS_PREFIX)) else name


def without_folders(text: str) -> str:
    """An absolute path keeps only its last part."""
    return _FOLDERS.sub("", text)


def without_files(text: str, names: Iterable[str]) -> str:
    for name in sorted(filter(is_path, names), key=len, reverse=True):
        text = text.replace(name, OWN_FILE)
    return without_folders(text)


def _is_local(name: str) -> bool:
    return name.startswith(("/", "~", ".")) or Path(name).is_absolute()
