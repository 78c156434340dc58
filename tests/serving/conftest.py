import threading

import pytest

import mpdl_jax
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.serving.loading import load_characters
from mpdl_jax.settings.loading import with_overrides
from tests.servers import CONTEXT, listening


@pytest.fixture(scope="module")
def characters(toy_run, chat, chat_run, made_once):
    """Named run, `chat run` and untrained. The last two have one base."""
    fresh = {"training.steps": 0, "model.adapter_rank": 2, "model.system_prompt": None}
    untrained = made_once(
        "untrained", lambda to: mpdl_jax.train(with_overrides(chat, fresh | {"machine.out": str(to)}))
    )
    cool = {"generation.reply.temperature": 0.01}  # The page takes no seed, and at 0.05 a reply can stray.
    return load_characters([RunFolder.open(run, cool) for run in (toy_run, chat_run, untrained)], None, CONTEXT)


@pytest.fixture(scope="module")
def address(characters):
    with listening(characters) as address:
        yield address


@pytest.fixture
def held(characters, monkeypatch):
    """The chat base's scheduler takes a step only when `held.allow` is set. `held.passes` has each step's tokens."""

    class Held:
        def __init__(self, forward):
            self.forward, self.slots, self.allow, self.passes = forward, forward.slots, threading.Event(), []

        def __getattr__(self, name):
            return getattr(self.forward, name)

        def __call__(self, tokens, wanted):
            self.allow.wait()
            self.passes.append(tokens)
            return self.forward(tokens, wanted)

    scheduler = characters[1].scheduler
    monkeypatch.setattr(scheduler, "forward", held := Held(scheduler.forward))
    yield held
    held.allow.set()
