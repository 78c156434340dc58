"""The `mpdl` command. It parses and prints, and `mpdl_jax.api` does the work."""

import typer

from mpdl_jax.cli import scoring, sheets, training, use
from mpdl_jax.entry_point import new_app, run


def build_app() -> typer.Typer:
    app = new_app("Teach a dialogue model to reply in a style for which no dialogue exists.")
    panels = {
        "Train": (training.train, training.prepare, training.data, training.check),
        "Use": (use.generate, use.rewrite, use.chat, use.serve, use.export),
        "Evaluate": (scoring.evaluate, scoring.report, scoring.compare),
        "Ask people": (sheets.rating_sheet, sheets.ratings, sheets.context_sheet, sheets.test_set),
    }
    for panel, commands in panels.items():
        for command in commands:
            app.command(rich_help_panel=panel)(command)
    return app


def main() -> None:
    run(build_app(), "mpdl")
