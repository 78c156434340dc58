"""The `mpdl` command. Each command imports JAX only when it runs, so `--help` and `data` are quick."""

import typer

from mpdl_jax.cli import check, data, prepare, scoring, sheets, train, use
from mpdl_jax.cli.app import new_app, run


def build_app() -> typer.Typer:
    app = new_app("Teach a dialogue model to reply in a style for which no dialogue exists.")
    panels = {
        "Train": (train.train, prepare.prepare, data.data, check.check),
        "Use": (use.generate, use.rewrite, use.chat, use.serve, use.export),
        "Evaluate": (
            scoring.evaluate,
            scoring.report,
            scoring.compare,
            sheets.rating_sheet,
            sheets.ratings,
            sheets.context_sheet,
            sheets.test_set,
        ),
    }
    for panel, commands in panels.items():
        for command in commands:
            app.command(rich_help_panel=panel)(command)
    return app


def main() -> None:
    run(build_app(), "mpdl")
