"""The train options, which `train`, `prepare` and the experiments share, and the config that they make."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from data_pipeline.corpora import describe_missing, sources_of, wanted_files
from data_pipeline.spec import Reading
from mpdl_jax.cli.own_recipe import before_the_recipe, own_recipe
from mpdl_jax.cli.reading_options import Columns, Header, Layout, Markup, Private, Prose, SpeakerName, reading_settings
from mpdl_jax.runs.folder import RunFolder, data_folder, format_1_config, out_folder, preset_as_begun
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import (
    CONFIG,
    SOURCES,
    Flat,
    load_config,
    merged,
    out_path,
    parse_assignments,
    preset_names,
)
from mpdl_jax.settings.variants import needs_routing
from mpdl_jax.terminal import err, printable_lines, warn

PAIR = "\0"  # Joins an option's files; no argument can hold it.
Files = Annotated[str | None, Option(metavar="FILE...", help="Pairs of one text in both styles, S0 first.")]
Source = Annotated[
    str | None, Argument(metavar="[PRESET | CONFIG.yaml]", help=f"Presets: {', '.join(preset_names())}.")
]
StyleNames = Annotated[tuple[str, str] | None, Option(metavar="S0 S1", help="Your names for the two styles.")]
FILE_OPTIONS = ("--dialogue", "--transfer", "--style-text", "--test")
KEYS = {
    "out": "machine.out",
    "data_dir": "machine.data_dir",
    "base_model": "model.base",
    "init_from": "model.init_from",
    "steps": "training.steps",
    "freeze_steps": "method.freeze_steps",
    "batch_size": "training.batch_size",
    "save_every": "machine.save_every",
    "seed": "seed",
    "dialogue": "data.dialogue",
    "transfer": "data.transfer",
    "style_text": "data.style_text",
    "test": "data.test",
    "styles": "data.styles",
    "speaker": "data.speaker",
    "private": "data.private",
}


@dataclass(frozen=True)
class TrainOptions:
    out: Annotated[str | None, Option(metavar="DIR", help="The run folder; by default runs/NAME.")] = None
    data_dir: Annotated[str | None, Option(metavar="DIR", envvar="MPDL_DATA_DIR", help="Holds the named corpora.")] = (
        None
    )
    base_model: Annotated[str | None, Option(metavar="NAME_OR_DIR", help="A GPT-2, Llama, SmolLM2 or Qwen.")] = None
    init_from: Annotated[str | None, Option(metavar="RUN", help="Start from this run's weights.")] = None
    steps: Annotated[int | None, Option(min=0, help="Updates in all. The schedule follows.")] = None
    freeze_steps: Annotated[int | None, Option(min=0, help="Updates before the dual stage.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="The paper's b, over all devices.")] = None
    save_every: Annotated[int | None, Option(min=1, help="Steps between checkpoints.")] = None
    seed: Annotated[int | None, Option(min=0, help="Of batches, dropout and sampling.")] = None
    dialogue: Annotated[str | None, Option(metavar="FILE...", help="Contexts and replies.")] = None
    transfer: Files = None
    style_text: Annotated[str | None, Option(metavar="FILE...", help="Text in the target style.")] = None
    test: Annotated[str | None, Option(metavar="FILE", help="Rows of style, context and reply.")] = None
    styles: StyleNames = None
    speaker: SpeakerName = None
    columns: Columns = None
    header: Header = None
    layout: Layout = None
    prose: Prose = None
    markup: Markup = None
    private: Private = None
    no_eval: Annotated[bool, Option("--no-eval", help="Leave out the scores and the report.")] = False
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, by dotted key.")
    ] = None

    @property
    def overrides(self) -> Flat:
        given = {key: getattr(self, name) for name, key in KEYS.items() if getattr(self, name) is not None}
        given |= {key: value.split(PAIR) for key, value in given.items() if key in SOURCES}
        typed = with_options(self.assignments, given)
        reading = {key: getattr(self, key) for key in Reading.model_fields if getattr(self, key) is not None}
        return merged(typed, reading_settings(reading, typed))


def with_options(assignments: Sequence[str] | None, given: Flat) -> Flat:
    """What `--set` was given, with the options that stand for a key. Only the environment's value gives way."""
    assigned = parse_assignments(assignments or ())
    if "machine.data_dir" in assigned and given.get("machine.data_dir") == os.environ.get("MPDL_DATA_DIR"):
        given = {key: value for key, value in given.items() if key != "machine.data_dir"}
    return merged(assigned, given)


def with_train_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's `options` parameter by one option for each field of TrainOptions."""

    @wraps(command)
    def spread(**given: Any) -> None:
        command(
            options=TrainOptions(**{field.name: given.pop(field.name) for field in fields(TrainOptions)}),
            **given,
        )

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *inspect.signature(TrainOptions).parameters.values())]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def join_files(given: Sequence[str]) -> list[str]:
    """Lets a corpus's option take several files, after it or by being repeated. The option parser cannot do both."""
    arguments: list[str] = []
    places: dict[str, int] = {}  # Of each option's joined files.
    waiting = list(given)[::-1]
    while waiting:
        option, equals, value = (argument := waiting.pop()).partition("=")
        if option not in FILE_OPTIONS or not (equals or waiting):
            arguments.append(argument)
            continue
        files = [value if equals else waiting.pop()]
        while option != "--test" and waiting and _is_corpus_file(waiting[-1]):  # `compare` takes files after --test.
            files.append(waiting.pop())
        if option in places:
            arguments[places[option]] += PAIR + PAIR.join(files)
        else:
            arguments += [option, PAIR.join(files)]
            places[option] = len(arguments) - 1
    return arguments


def _is_corpus_file(argument: str) -> bool:
    """Otherwise it is the next option, a preset, a config file or a run."""
    is_config = argument in preset_names() or argument.endswith((".yaml", ".yml"))
    return not (argument.startswith("-") or is_config or Path(argument).is_dir())


def choose_config(
    source: str | None, options: TrainOptions, variants: Sequence[str] = (), backup: Path | None = None
) -> Config:
    def begun_in(config: Config) -> Path:
        folder = out_path(config.machine.out, "-".join([config.name, *variants]))
        return backup if backup and not (folder / CONFIG).is_file() else folder

    folder_of = out_folder if source else begun_in
    source, typed = choose_source(source, options, folder_of, routed=needs_routing(variants))
    source = str(preset_as_begun(source, out_folder(load_config(source, typed, variants)), backup))
    config = load_config(source, typed, variants)
    if variants and "model.form" in typed and (stored := format_1_config(out_folder(config))):
        untyped = load_config(source, {key: value for key, value in typed.items() if key != "model.form"}, variants)
        if stored.model.form == untyped.model.form != config.model.form:
            warn(f"This run began when a variant beat a typed model.form, so it stays {stored.model.form}.")
            return untyped
    return config


def _on_a_cpu() -> bool:
    import jax

    return jax.default_backend() == "cpu"


def choose_source(
    source: str | None,
    options: TrainOptions,
    folder_of: Callable[[Config], Path] = out_folder,
    on_a_cpu: Callable[[], bool] = _on_a_cpu,
    routed: bool = False,
) -> tuple[str, Flat]:
    """The preset or file to load, and the settings that go over it. `folder_of` is where a config would train."""
    overrides = options.overrides
    if source is None:
        data = before_the_recipe(overrides).data
        if "model.base" not in overrides or sources_of(data) != sources_of(Config().data):
            return own_recipe(overrides, folder_of, on_a_cpu, routed)
        err.print("No preset or text was named, so this tries the base on the built-in sample.", style="yellow")
        return "sample", overrides
    config = load_config(source, overrides)
    folder, missing = data_folder(config), describe_missing(config.data, data_folder(config))
    named = config.machine.data_dir or sources_of(config.data) != sources_of(load_config(source).data)
    some_present = any(path.exists() for _, path in wanted_files(config.data, folder))
    if not missing or named or some_present or source not in preset_names():
        return source, overrides
    if (folder_of(config) / CONFIG).is_file() and RunFolder.open(folder_of(config)).config.name == config.name:
        return source, overrides  # The real run, whose data folder is stored with it.
    err.print(
        printable_lines(f"{missing}\nNone of them is here, so this runs the built-in sample instead of {source}."),
        style="yellow",
    )
    return "sample", overrides
