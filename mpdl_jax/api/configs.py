"""From a preset, a file or a run, and what was typed, to a config."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_pipeline.buckets import folder_for
from data_pipeline.corpora import FILES, describe_missing, sources_of, wanted_files
from data_pipeline.errors import UserError
from data_pipeline.in_memory import as_names
from data_pipeline.spec import STYLE_SOURCES, Reading, Readings
from data_pipeline.style_of import style_settings
from mpdl_jax.api.facts import Machine
from mpdl_jax.runs.folder import MANIFEST, data_folder, has_checkpoint, read_config
from mpdl_jax.runs.migration import upgraded_settings
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import (
    CONFIG,
    SOURCES,
    Flat,
    flatten,
    inherited_settings,
    merged,
    out_path,
    with_overrides,
)
from mpdl_jax.settings.recipes import CHARACTER, Recipe, merge, preset_names, read_recipe
from mpdl_jax.terminal import err, printable_lines, silenced

# The options that stand for one setting each.
OPTIONS = {
    "out": "machine.out",
    "data_dir": "machine.data_dir",
    "save_every": "machine.save_every",
    "base_model": "model.base",
    "init_from": "model.init_from",
    "steps": "training.steps",
    "batch_size": "training.batch_size",
    "freeze_steps": "method.freeze_steps",
    "seed": "seed",
    "teacher": "teacher.name",
    "teacher_model": "teacher.model",
    "persona": "teacher.persona",
} | {name: f"data.{name}" for name in (*Readings.model_fields, "styles", "speaker", "private")}


def load_config(
    source: str | Path | Config,
    overrides: Mapping[str, Any] | None = None,
    variants: Sequence[str] = (),
    **options: Any,
) -> Config:
    """Returns the config that `train` would use. If its folder holds that run already, it is the run's own.

    Args:
        source: A preset's name, a YAML file, a run's folder, or a config to change.
        overrides: Settings by dotted key, as for `--set`. A corpus may be a list or any iterable of records.
        variants: Names such as "no-dx". They beat the source, and the overrides beat them.
        options: Those of `train`.
    """
    return config_of(source, overrides, variants, options)


def config_of(
    source: Any, overrides: Mapping[str, Any] | None, variants: Any, options: Flat, backup: Path | None = None
) -> Config:
    typed = settings_of(overrides, **options)
    variants = [variants] if isinstance(variants, str) else [*(variants or ())]
    if isinstance(source, str | os.PathLike):
        return configure(os.fspath(source), typed, variants, backup=backup)
    if not isinstance(source, Config):
        raise UserError("The first argument is a preset's name, a file, a run or a Config. Settings come second.")
    if variants:
        raise UserError("A Config has its variants already. Give them with the preset's name.")
    return with_overrides(source, typed) if overrides or options else source


def settings_of(overrides: Mapping[str, Any] | None, **options: Any) -> Flat:
    """The overrides and the options as one set of dotted keys, with each corpus as the names of its files."""
    if unknown := options.keys() - (known := (*OPTIONS, "style_of", *Reading.model_fields)):
        raise UserError(f"There is no option {min(unknown)!r}. Choose from {', '.join(known)}.")
    if not isinstance(overrides, Mapping | None):
        raise UserError('The overrides are a dictionary, such as {"training.steps": 40}.')
    if empty := [name for name, value in options.items() if isinstance(value, list | tuple | str) and not value]:
        raise UserError(f"`{empty[0]}` is empty. Give it something, or leave it out.")
    given = {name: value for name, value in options.items() if value is not None}
    style_of = given.pop("style_of", None)
    named = {OPTIONS[name]: value for name, value in given.items() if name in OPTIONS}
    typed = merged(*(_plain(settings) for settings in (flatten(overrides or {}, whole=SOURCES), named)))
    typed = merged(typed, _reading_settings({k: v for k, v in given.items() if k not in OPTIONS}, typed))
    typed = ({"machine.data_dir": folder} if (folder := os.environ.get("MPDL_DATA_DIR")) else {}) | typed
    if not style_of:
        return typed
    has_first = any(typed.get(f"data.{key}") for key in (*STYLE_SOURCES, "speaker"))
    return merged(
        typed, style_settings(style_of, has_first, Path(typed.get("machine.data_dir") or "data").expanduser())
    )


def configure(
    source: str | Path,
    typed: Flat,
    variants: Sequence[str] = (),
    machine: Machine | None = None,
    backup: Path | None = None,
    resumes: bool = True,
) -> Config:
    """`typed` comes from `settings_of`. Unless it `resumes`, a run that is in the way is not looked at."""
    if source not in preset_names() and (run := folder_for(source, "a run") / CONFIG).with_name(MANIFEST).is_file():
        if "machine.out" not in typed:
            return resumed(Recipe(), typed | {"machine.out": str(run.parent)}, read_config(run), variants)
        source = run
    recipe = read_recipe(source)
    if Path(source).name == CONFIG and Path(source).with_name(MANIFEST).is_file():
        recipe = replace(recipe, written=upgraded_settings(recipe.written))
    given, name = recipe.written | typed, recipe.name(typed, variants)
    folder = out_path(given.get("machine.out"), name)
    if backup and has_checkpoint(folder):
        from mpdl_jax.runs.backup import repair_settings

        repair_settings(folder, backup)
    begun = next((path for path in (folder, backup) if resumes and path and has_checkpoint(path)), None)
    if recipe.preset and begun and (stored := read_config(begun / CONFIG)).name == name:
        err.print(printable_lines(f"{begun} holds this run, so its {CONFIG} takes the place of the preset."))
        return resumed(recipe, typed, stored)
    origins = (folder_for(given["model.init_from"], "--init-from"), folder) if given.get("model.init_from") else ()
    inherited = next((inherited_settings(read_config(f / CONFIG)) for f in origins if (f / CONFIG).is_file()), {})
    config = merge(recipe, typed, variants, machine or Machine(), inherited)
    if recipe.preset == CHARACTER:
        err.print(printable_lines(_described(config)))
    return config


def resumed(recipe: Recipe, typed: Flat, stored: Config, variants: Sequence[str] = ()) -> Config:
    """The stored config under what was typed. Training then refuses whatever makes it another experiment."""
    if variants:
        raise UserError("A run that has begun keeps its variants. For a new one, name its preset, or give --out.")
    if not data_folder(stored).is_dir():
        stored = stored.model_copy(update={"machine": stored.machine.model_copy(update={"data_dir": None})})
    return merge(recipe, typed | {"name": typed.get("name", stored.name)}, (), Machine(), {}, stored)


def choose_source(source: str | None, typed: Flat, root: Path | None = None) -> str:
    """A command's preset. It is the sample, and says so, where no text is named or the paper's corpora are absent.

    `root` is the folder of a sweep's runs.
    """
    if source is None and "model.base" in typed and not typed.keys() & {*SOURCES, "data.speaker"}:
        err.print("No preset or text was named, so this tries the base on the built-in sample.", style="yellow")
        return "sample"
    if source not in preset_names() or source == CHARACTER or typed.keys() & {"machine.data_dir"}:
        return source or CHARACTER
    with silenced():
        config, plain = (configure(source, settings, resumes=False) for settings in (typed, {}))
    folder = root / config.name if root else out_path(config.machine.out, config.name)
    if (
        not (missing := describe_missing(config.data, data_folder(config)))
        or sources_of(config.data) != sources_of(plain.data)
        or any(path.exists() for _, path in wanted_files(config.data, data_folder(config)))
        or ((folder / CONFIG).is_file() and read_config(folder / CONFIG).name == config.name)  # It stores their folder.
    ):
        return source
    notice = f"{missing}\nNone of them is here, so this runs the built-in sample instead of {source}."
    err.print(printable_lines(notice), style="yellow")
    return "sample"


def _plain(settings: Flat) -> Flat:
    return {
        key: as_names(value) if key in SOURCES else os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in settings.items()
    }


def _reading_settings(given: Mapping[str, Any], typed: Flat) -> Flat:
    """Options such as `columns` are for the one corpus among `typed` that is the user's own."""
    names = {corpus: typed.get(f"data.{corpus}") or () for corpus in Readings.model_fields}
    own = [corpus for corpus, files in names.items() if files and files[0] not in FILES]
    settings: Flat = {}
    for key, value in given.items():
        corpora = ["style_text"] if key == "prose" else own
        if not corpora or any(names[corpus] != names[corpora[0]] for corpus in corpora):
            raise UserError(
                f"--{key} does not say which corpus it is for. In its place, give "
                f"--set data.reading.CORPUS.{key}={str(value).lower() if key == 'header' else value}, "
                f"where CORPUS is {' or '.join(own or names)}."
            )
        settings |= {f"data.reading.{corpus}.{key}": value for corpus in corpora}
    return settings


def _described(config: Config) -> str:
    adapters = f" with LoRA adapters of rank {config.model.adapter_rank}" if config.model.adapter_rank else ""
    *first, last = config.data.all_names
    styles = f"{', '.join(first)} and {last}"
    return (
        f"The preset `{CHARACTER}` takes, for this machine: {config.model.base}{adapters}, "
        f"{config.training.steps} steps of {config.training.batch_size}, "
        f"dialogue from {' and '.join(config.data.dialogue)}. The styles are called {styles}."
    )
