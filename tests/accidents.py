"""Ways to stop, damage and go on with a run."""

import signal
from contextlib import suppress

import mpdl_jax
from mpdl_jax.cli import build_app
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.training.loop import Stopped


def go_on(run, *more):
    return ("train", run / "config.yaml", "--out", run, "--no-eval", *more)


def steps_saved(run):
    return Checkpoints.of(run).steps()


def flip_a_bit(folder):
    largest = max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


def train_until(step, config):
    def stop(row):
        if row["step"] == step:
            signal.raise_signal(signal.SIGTERM)

    with suppress(Stopped):
        mpdl_jax.train(config, callbacks=[stop])


def command(*arguments):
    """Unlike the fixture, it can run on any thread. Returns the error, if any."""
    try:
        build_app()(list(map(str, arguments)), standalone_mode=False)
    except mpdl_jax.UserError as error:
        return str(error)
    return None
