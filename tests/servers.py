"""Servers on this machine's loopback address, and their clients."""

import socket
from contextlib import contextmanager

import openai

from mpdl_jax.serving.server import Server, reserve
from tests.toy import HANG_SECONDS

CONTEXT = 256


@contextmanager
def listening(characters, key=None):
    with reserve("127.0.0.1", 0, key) as listener:
        server = Server.of(characters, listener, key)
        try:
            yield server.url
        finally:
            server.close()


def client_of(address, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0, timeout=HANG_SECONDS, http_client=http)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def messages_of(turns):
    turns = [turns] if isinstance(turns, str) else turns
    return [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
