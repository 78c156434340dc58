"""The options that several commands share, with each other and with the experiments."""

import inspect
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from data_pipeline.in_memory import Names
from data_pipeline.spec import Readings
from mpdl_jax.api.configs import settings_of
from mpdl_jax.entry_point import FileNames, check_repeats, join_files, new_app, split_files
from mpdl_jax.settings.loading import SOURCES, Flat, parse_assignments
from mpdl_jax.settings.recipes import preset_names


def _reading(description: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=description, rich_help_panel="Reading a file", **more)


def _cluster(description: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=description, rich_help_panel="Several processes", **more)


Run = Annotated[Path, Argument(help="A run folder.")]
Source = Annotated[
    str | None, Argument(metavar="[PRESET | CONFIG.yaml | RUN]", help=f"Presets: {', '.join(preset_names())}.")
]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting, by dotted key.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
DataDir = Annotated[str | None, Option(metavar="DIR", help="Holds the named corpora; by default MPDL_DATA_DIR.")]
Transfer = Annotated[FileNames, Option(metavar="FILE...", help="Pairs of one text in both styles, S0 first.")]
Test = Annotated[FileNames, Option(metavar="FILE", help="Rows of style, context and reply.")]
Style = Annotated[str, Option(metavar="NAME", help="One of the run's style names, s0 or s1, or a mix such as a+b.")]
StyleNames = Annotated[tuple[str, str] | None, Option(metavar="S0 S1", help="Your names for the two styles.")]
Step = Annotated[str | None, Option(metavar="N|best", help="A kept checkpoint; by default the newest.")]
Seed = Annotated[int, Option(min=0, help="Of sampling.")]
Prefix = Annotated[Path | None, Option("--out", metavar="PREFIX", help="Write PREFIX.md, .tex, .csv and .json.")]
Extend = Annotated[
    Path | None, Option(metavar="FILE.py", help="Run this file for its algorithm, callback and metrics.")
]
Variants = Annotated[list[str] | None, Option(metavar="NAME", help="A variant of the paper, such as no-dx or srjt.")]


@dataclass(frozen=True)
class ClusterOptions:
    cluster: Annotated[bool, _cluster("Find the others through Slurm or the TPU pod.", "--cluster")] = False
    coordinator: Annotated[str | None, _cluster("Of process 0.", metavar="HOST:PORT")] = None
    processes: Annotated[int | None, _cluster("How many there are.", min=1)] = None
    process_id: Annotated[int | None, _cluster("Which one this is.", min=0)] = None


@dataclass(frozen=True)
class ReadingOptions:
    data_dir: DataDir = None
    styles: StyleNames = None
    speaker: Annotated[str | None, _reading("Take this speaker's lines and replies.", metavar="NAME")] = None
    columns: Annotated[str | None, _reading("The columns to read, by name or number.", metavar="A,B")] = None
    header: Annotated[bool | None, _reading("Whether the first row names the columns.", "--header/--no-header")] = None
    layout: Annotated[
        Literal["lines", "prose", "script", "table", "aligned"] | None, _reading("What kind of text a file is.")
    ] = None
    prose: Annotated[Literal["speech", "narration", "all"] | None, _reading("Which sentences of a book to take.")] = (
        None
    )
    markup: Annotated[Literal["keep", "strip"] | None, _reading("What to do with tags in the text.")] = None
    private: Annotated[
        Literal["drop", "keep"] | None,
        _reading("For records with a password, a phone number or the like; default drop."),
    ] = None


@dataclass(frozen=True)
class TrainOptions(ReadingOptions):
    out: Annotated[str | None, Option(metavar="DIR", help="The run folder; by default runs/NAME.")] = None
    base_model: Annotated[str | None, Option(metavar="NAME_OR_DIR", help="A GPT-2, Llama, SmolLM2 or Qwen.")] = None
    init_from: Annotated[str | None, Option(metavar="RUN", help="Start from this run's weights.")] = None
    steps: Annotated[int | None, Option(min=0, help="Updates in all. The schedule follows.")] = None
    freeze_steps: Annotated[int | None, Option(min=0, help="Updates before the dual stage.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="The paper's b, over all devices.")] = None
    save_every: Annotated[int | None, Option(min=1, help="Steps between checkpoints.")] = None
    seed: Annotated[int | None, Option(min=0, help="Of batches, dropout and sampling.")] = None
    dialogue: Annotated[FileNames, Option(metavar="FILE...", help="Contexts and replies.")] = None
    transfer: Transfer = None
    style_text: Annotated[FileNames, Option(metavar="FILE...", help="Text in the target style.")] = None
    styled_dialogue: Annotated[
        FileNames, Option(metavar="FILE...", help="Dialogue whose replies have the style, such as a teacher.jsonl.")
    ] = None
    style_of: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="A target style, with its text or its pairs. Repeatable.")
    ] = None
    test: Test = None
    teacher: Annotated[
        str | None, Option(metavar="NAME|FOLDER|URL|base|none", help="The chat model that writes the first pairs.")
    ] = None
    teacher_model: Annotated[str | None, Option(metavar="NAME", help="The model at the teacher's address.")] = None
    persona: Annotated[str | None, Option(metavar="TEXT", help='Who the character is: "You are Tom, a baker."')] = None
    no_eval: Annotated[bool, Option("--no-eval", help="Leave out the scores and the report.")] = False
    assignments: Assignments = None

    @property
    def overrides(self) -> Flat:
        options = {name: value for name, value in vars(self).items() if name not in ("no_eval", "assignments")}
        files = {name: split_files(options[name]) for name in Readings.model_fields}
        return settings_of(assigned(self.assignments), **options | files | {"style_of": self.style_of or None})


def assigned(assignments: list[str] | None) -> Flat:
    settings = parse_assignments(assignments or ())
    return settings | {key: Names(settings[key]) for key in SOURCES if isinstance(settings.get(key), list)}


def with_option_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Turns each parameter that is one of the dataclasses above into an option for each of its fields."""
    own = inspect.signature(command, eval_str=True).parameters
    groups = {name: one.annotation for name, one in own.items() if hasattr(one.annotation, "__dataclass_fields__")}

    @wraps(command)
    def gathered(**given: Any) -> Any:
        values = {name: kind(*(given.pop(field.name) for field in fields(kind))) for name, kind in groups.items()}
        return command(**values, **given)

    spread = [one for kind in groups.values() for one in inspect.signature(kind).parameters.values()]
    parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in (*own.values(), *spread) if one.name not in groups]
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


def parse_train_options(line: str) -> tuple[Flat, list[str]]:
    """The overrides and the variants in a line such as "--steps 500", which the notebook's form takes."""

    def parsed(options: TrainOptions, variant: Variants = None) -> tuple[Flat, list[str]]:
        return options.overrides, variant or []

    (app := new_app()).command()(with_option_groups(parsed))
    check_repeats(app, arguments := join_files(shlex.split(line)))
    return app(arguments, standalone_mode=False)
