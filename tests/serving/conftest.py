import threading
from contextlib import contextmanager

import openai
import pytest

import mpdl_jax
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.serving.loading import load_characters
from mpdl_jax.serving.server import reserve, server_for
from mpdl_jax.settings.loading import with_overrides
from tests.toy import HANG_SECONDS
from tests.use.test_chat_base import chat, chat_run  # noqa: F401

CONTEXT = 256


@contextmanager
def listening(characters, key=None):
    with reserve("127.0.0.1", 0, key) as listener:
        server = server_for(characters, listener, key)
        listener.listen(512)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def client_of(address, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0, timeout=HANG_SECONDS, http_client=http)


@pytest.fixture(scope="module")
def characters(toy_run, chat, chat_run, made_once):  # noqa: F811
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

        def __call__(self, tokens, wanted):
            self.allow.wait()
            self.passes.append(tokens)
            return self.forward(tokens, wanted)

    scheduler = characters[1].scheduler
    monkeypatch.setattr(scheduler, "forward", held := Held(scheduler.forward))
    yield held
    held.allow.set()
