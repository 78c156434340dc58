"""What every command shares: a mistake ends in a few lines and exit code 2, not in a traceback."""

import gc
import os
import sys
from collections.abc import Callable

import typer

from data_pipeline.errors import UserError
from mpdl_jax.cli.train_options import join_files
from mpdl_jax.terminal import err, printable_lines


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
        app(join_files(sys.argv[1:]), prog_name=name)
    except (UserError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError):
            where = f": {error.filename}" if error.filename else ""
            message = f"{error.strerror or error}{where}. Fix that, and run the command again."
        err.print(f"Error: {printable_lines(message)}", style="red")
        if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
            os._exit(2)  # A normal exit would wait for the other hosts, which may be waiting for this one.
        sys.exit(2)
