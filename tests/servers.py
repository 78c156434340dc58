"""Servers on this machine's loopback address, and their clients."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx
import openai
import pytest

from mpdl_jax.serving.server import Server, reserve
from tests.toy import HANG_SECONDS

CONTEXT = 256


@contextmanager
def listening(characters, key=None, port=0, origins=()):
    with reserve("127.0.0.1", port, key) as listener:
        server = Server.of(characters, listener, key, origins)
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


@contextmanager
def serving(program, arguments, ready, env=lambda port: {}):
    if not shutil.which(program):
        pytest.skip(f"needs {program} on the PATH")
    port = free_port()
    command = [program, *map(str, arguments(port))]
    with (
        subprocess.Popen(command, env=os.environ | env(port), stdout=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=HANG_SECONDS, trust_env=False) as client,
    ):
        try:
            while True:
                assert process.poll() is None
                try:
                    client.get(ready).raise_for_status()
                    break
                except httpx.HTTPError:
                    time.sleep(0.05)
            yield client
        finally:
            process.kill() if program == "weed" else process.terminate()  # It would take half a minute to end.


def llama_cpp(path, slots=128):
    options = ["--jinja", "--threads", 1, "--ctx-size", slots, "--parallel", 1, "--no-warmup"]
    return serving("llama-server", lambda port: ["--model", path, "--port", port, *options], "/health")
