"""How a command or an experiment's script runs. A mistake ends in a few lines and exit code 2, not in a traceback."""

import gc
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from data_pipeline.errors import UserError
from data_pipeline.in_memory import Names
from data_pipeline.storage import local_path
from mpdl_jax.settings.recipes import preset_names
from mpdl_jax.terminal import err, printable_lines, warn

FILE_OPTIONS = ("--dialogue", "--transfer", "--style-text", "--styled-dialogue", "--test")
FileNames = str | None  # What such an option was given, joined by SEPARATOR.
_LOOK_LIKE_LISTS = ("--speaker", "--style", "--columns")
SEPARATOR = "\0"  # No argument can hold it.


def new_app(description: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=description is not None,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def run_script(command: Callable[..., None], name: str) -> None:
    app = new_app()
    app.command()(command)
    run(app, name)


def run(app: typer.Typer, name: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # Importing and tracing make many objects and little garbage.
    try:
        # Once it is a `Path`, an address with a host would look like one without.
        given = [str(local_path(word, "this")) if word.startswith("file://") else word for word in sys.argv[1:]]
        check_repeats(app, arguments := join_files(given))
        app(arguments, prog_name=name)
    except (UserError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError):
            where = f": {error.filename}" if error.filename else ""
            message = f"{error.strerror or error}{where}. Fix that, and run the command again."
        err.print(f"Error: {printable_lines(message)}", style="red")
        if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
            os._exit(2)  # A normal exit would wait for the other hosts, which may be waiting for this one.
        sys.exit(2)


def check_repeats(app: typer.Typer, arguments: Sequence[str]) -> None:
    """A later option overrides an earlier one, as scripts expect, unless the user may have meant both."""
    command: Any = typer.main.get_command(app)
    command = getattr(command, "commands", {}).get(arguments[0] if arguments else "", command)
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for option in command.params:
        if option.param_type_name == "option" and not (option.multiple or option.is_flag):
            places = [place + 1 for place, word in enumerate(words) if word in option.opts]
            if len({tuple(words[place : place + option.nargs]) for place in places}) > 1:
                if option.opts[0] in _LOOK_LIKE_LISTS:
                    raise UserError(f"{option.opts[0]} is given twice, but takes one value. Give it once.")
                warn(f"{option.opts[0]} is given more than once, and the last one counts.")


def start_devices(shares_card: bool = False) -> None:
    """A command owns its process, and so may tune it. A library call does not."""
    from mpdl_jax.runtime import process

    if shares_card:  # Or JAX would claim three quarters of it, which a training run may have.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    process.start()


def split_files(joined: FileNames) -> Names | None:
    return None if joined is None else Names(joined.split(SEPARATOR))


def join_files(given: Sequence[str]) -> list[str]:
    """Lets a corpus's option take several files, after it or by being repeated. The option parser cannot do both."""
    arguments: list[str] = []
    places: dict[str, int] = {}  # Of each option's joined files.
    waiting = list(given)[::-1]
    while waiting:
        option, equals, value = (argument := waiting.pop()).partition("=")
        if option == "--profile" and re.fullmatch(r"\d+(-\d+)?", value or "".join(waiting[-1:])):
            arguments += ["--profile-steps", value or waiting.pop()]  # The parser has no optional values.
            continue
        if option not in FILE_OPTIONS or not (equals or waiting):
            arguments.append(argument)
            continue
        files = [value if equals else waiting.pop()]
        while option != "--test" and waiting and _is_corpus_file(waiting[-1]):  # `compare` takes files after --test.
            files.append(waiting.pop())
        if option in places:
            arguments[places[option]] += SEPARATOR + SEPARATOR.join(files)
        else:
            arguments += [option, SEPARATOR.join(files)]
            places[option] = len(arguments) - 1
    return arguments


def _is_corpus_file(argument: str) -> bool:
    """Otherwise it is the next option, a preset, a config file or a run."""
    is_config = argument in preset_names() or argument.endswith((".yaml", ".yml"))
    return not (argument.startswith("-") or is_config or Path(argument).is_dir())
