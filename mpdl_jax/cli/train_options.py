"""The train options, which `train`, `prepare` and the experiments share, and the config that they make."""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from data_pipeline.corpora import describe_missing, sources_of, wanted_files
from data_pipeline.errors import UserError
from mpdl_jax.runs.folder import CONFIG, RunFolder, data_folder, out_folder
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import Flat, load_config, parse_assignments, preset_names, with_overrides
from mpdl_jax.terminal import err, printable_lines

PAIR = "\0"  # Joins an option's two files; no argument can hold it.
Files = Annotated[str | None, Option(metavar="FILE [FILE2]", help="Pairs of one text in both styles, S0 first.")]
KEYS = {
    "out": "machine.out",
    "data_dir": "machine.data_dir",
    "base_model": "model.base",
    "steps": "training.steps",
    "freeze_steps": "method.freeze_steps",
    "batch_size": "training.batch_size",
    "save_every": "machine.save_every",
    "seed": "seed",
    "dialogue": "data.dialogue",
    "transfer": "data.transfer",
    "style_text": "data.style_text",
    "test": "data.test",
}


@dataclass(frozen=True)
class TrainOptions:
    out: Annotated[str | None, Option(metavar="DIR", help="The run folder; by default runs/NAME.")] = None
    data_dir: Annotated[str | None, Option(metavar="DIR", envvar="MPDL_DATA_DIR", help="Holds the named corpora.")] = (
        None
    )
    base_model: Annotated[str | None, Option(metavar="NAME_OR_DIR", help="Any GPT-2 or DialoGPT.")] = None
    steps: Annotated[int | None, Option(min=1, help="Updates in all. May be raised on resume.")] = None
    freeze_steps: Annotated[int | None, Option(min=0, help="Updates before the dual stage.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="The paper's b, over all devices.")] = None
    save_every: Annotated[int | None, Option(min=1, help="Steps between checkpoints.")] = None
    seed: Annotated[int | None, Option(min=0, help="Of batches, dropout and sampling.")] = None
    dialogue: Annotated[str | None, Option(metavar="FILE [FILE2]", help="Contexts and replies.")] = None
    transfer: Files = None
    style_text: Annotated[str | None, Option(metavar="FILE", help="Text in the target style.")] = None
    test: Annotated[str | None, Option(metavar="FILE", help="Rows of style, context and reply.")] = None
    no_eval: Annotated[bool, Option("--no-eval", help="Leave out the scores and the report.")] = False
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, by dotted key.")
    ] = None

    @property
    def overrides(self) -> Flat:
        given = {key: getattr(self, name) for name, key in KEYS.items() if getattr(self, name) is not None}
        given |= {key: value.split(PAIR) for key, value in given.items() if key.startswith("data.")}
        return parse_assignments(self.assignments or ()) | given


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


def join_file_pairs() -> None:
    """Lets --transfer and --dialogue take one file or two, which the option parser cannot express."""
    arguments = sys.argv
    for place in reversed(range(1, len(arguments) - 2)):
        if arguments[place] in ("--transfer", "--dialogue"):
            second = arguments[place + 2]
            if not (
                second.startswith("-")
                or second in preset_names()
                or second.endswith((".yaml", ".yml"))
                or Path(second).is_dir()
            ):
                arguments[place + 1 : place + 3] = [PAIR.join(arguments[place + 1 : place + 3])]


def choose_config(source: str | None, options: TrainOptions) -> Config:
    overrides = options.overrides
    if source is None:
        return _own_text_config(overrides)
    config = load_config(source, overrides)
    folder, missing = data_folder(config), describe_missing(config.data, data_folder(config))
    named = config.machine.data_dir or sources_of(config.data) != sources_of(load_config(source).data)
    some_present = any(path.exists() for _, path in wanted_files(config.data, folder))
    if not missing or named or some_present or source not in preset_names():
        return config
    if (out_folder(config) / CONFIG).is_file() and RunFolder.open(out_folder(config)).config.name == config.name:
        return config  # The real run, whose data folder is stored with it.
    err.print(
        printable_lines(f"{missing}\nNone of them is here, so this runs the built-in sample instead of {source}."),
        style="yellow",
    )
    return load_config("sample", overrides)


def _own_text_config(overrides: Flat) -> Config:
    import jax

    from mpdl_jax.runtime.platform import choose_platform

    data = with_overrides(Config(), overrides).data
    if not (files := data.style_text or data.transfer):
        raise UserError(
            f"Name a preset ({', '.join(preset_names())}), a config file, or your own text with --style-text FILE."
        )
    name = re.sub(r"[^\w+-]+", "_", Path(files[-1]).name.split(".")[0]).strip("_+-")[:50] or "mine"
    style = "styled" if name in ("s0", "everyday") else name
    on_cpu, device = (
        load_config(preset, {"name": name, "data.styles": ["everyday", style]} | overrides)
        for preset in ("_own_cpu", "_own")
    )
    config = on_cpu if choose_platform(jax.local_devices()[0]).kind == "cpu" else device
    if (out_folder(config) / CONFIG).is_file():  # A run that moves to another kind of device keeps its settings.
        stored = RunFolder.open(out_folder(config)).config
        config = next(
            (
                other
                for other in (config, on_cpu, device)
                if other.training.learning_rate == stored.training.learning_rate
            ),
            config,
        )
    training = config.training
    err.print(
        printable_lines(
            f"No preset was named. For this machine: {config.model.base}, "
            f"{training.steps} steps of {training.batch_size}, "
            f"dialogue from {' and '.join(config.data.dialogue)}. "
            f"The styles are called {' and '.join(config.data.styles)}."
        )
    )
    return config
