"""Three servers of one run's styled replies, under the same clients."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import httpx
from typer import Option

from data_pipeline.corpora import locate
from data_pipeline.errors import UserError
from experiments.environment import child_environment
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.platform import cpu_compute_type
from mpdl_jax.terminal import err, out, warn

CLIENTS, CROWD, WARM_UP = 16, 200, 2
PERSONAS, HEAD_START = 20, 0.2  # Requests with a system message, and their seconds before a plain one.
MPDL = (sys.executable, "-m", "mpdl_jax")


class Answer(NamedTuple):
    status: int
    text: str
    seconds: float


class Server(NamedTuple):
    client: httpx.Client
    model: str
    process: int

    def ask(self, message: str, max_tokens: int, system: str = "") -> Answer:
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": message}]
        request = {"model": self.model, "messages": messages}
        began = time.perf_counter()
        got = self.client.post("/v1/chat/completions", json=request | {"temperature": 0, "max_tokens": max_tokens})
        text = got.json()["choices"][0]["message"]["content"] if got.is_success else ""
        return Answer(got.status_code, text.strip(), time.perf_counter() - began)

    def ask_all(self, messages: Sequence[str], max_tokens: int, clients: int) -> tuple[list[Answer], float]:
        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(partial(self.ask, max_tokens=max_tokens), messages)), time.perf_counter() - began

    def megabytes(self) -> float:
        found = subprocess.run(["ps", "-o", "rss=", "-p", str(self.process)], capture_output=True, check=True)
        return round(int(found.stdout) / 1024)


def time_serving(
    run: Path,
    alone: Annotated[int, Option(min=1, max=200, help="Requests from one client.")] = 20,
    together: Annotated[int, Option(min=1, max=600, help=f"Requests from {CLIENTS} clients.")] = 64,
    soak: Annotated[int, Option(min=0, help="Short requests, over which our memory is watched.")] = 5000,
    plain: Annotated[bool, Option(help="Time the transformers server too, which takes the longest.")] = True,
    only_ours: bool = False,
) -> None:
    """Print each server's tokens a second as JSON. Replies are greedy, and no message is sent twice."""
    folder = RunFolder.open(run)
    most = folder.config.data.max_tokens
    messages = list(dict.fromkeys(context for context, _ in locate(["sample"], "dialogue", Path()).read().records))
    loads = {1: messages[:alone], CLIENTS: messages[alone : alone + together]}
    figures: dict[str, Any] = {}
    texts: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, command in _commands(run, Path(scratch), plain, only_ours).items():
            err.print(f"Timing {name}.")
            with _started(command) as server:
                server.ask_all(messages[-WARM_UP:], most, 1)
                figures[name], texts[name] = {}, []
                for clients, asked in loads.items():
                    answers, seconds = server.ask_all(asked, most, clients)
                    if failed := [answer.status for answer in answers if answer.status != 200]:
                        if name != "llama.cpp":  # It fails any reply that has a stray byte inside it.
                            raise UserError(f"{name} answered with HTTP {failed[0]}, so it cannot be timed.")
                        warn(f"llama.cpp failed {len(failed)} of {len(answers)} requests, so this load is not timed.")
                        texts[name] += [answer.text for answer in answers]
                        continue
                    texts[name] += (replies := [answer.text for answer in answers])
                    tokens = sum(map(len, folder.tokenizer.encode(replies)))
                    figures[name][f"tokens a second, {clients} at once"] = round(tokens / seconds, 1)
                same = sum(map(str.__eq__, texts[name], texts["ours"]))
                figures[name]["replies like ours"] = f"{same} of {len(texts[name])}"
                if name == "ours" and soak:
                    figures[name] |= _behind_system_messages(server, messages[-WARM_UP - CROWD :], most)
                    figures[name] |= _under_load(server, messages[-WARM_UP - CROWD : -WARM_UP], most, soak)
    out.print(json.dumps(figures, indent=1))


def _behind_system_messages(server: Server, messages: Sequence[str], most: int) -> dict[str, float]:
    figures = {}
    for number, kind in enumerate(("equal", "distinct")):
        plain, *asked = messages[number::2][: PERSONAS + 1]
        with ThreadPoolExecutor(PERSONAS) as pool:
            for place, message in enumerate(asked, 1):
                pool.submit(server.ask, message, most, f"{number * place} years ago you were a baker in a small town.")
            time.sleep(HEAD_START)
            figures[f"a request behind {PERSONAS} {kind} system messages, s"] = round(
                server.ask(plain, most).seconds, 2
            )
    return figures


def _under_load(server: Server, crowd: Sequence[str], most: int, soak: int) -> dict[str, Any]:
    answers, _ = server.ask_all(crowd, most, CROWD)
    memory, statuses = [server.megabytes()], Counter[int]()
    for part in range(5):
        short, _ = server.ask_all([str(number) for number in range(part, soak, 5)], 2, CLIENTS)
        statuses.update(answer.status for answer in short)
        memory.append(server.megabytes())
    return {
        f"statuses of {CROWD} at once": Counter(answer.status for answer in answers),
        "slowest 429, s": round(max((answer.seconds for answer in answers if answer.status == 429), default=0), 2),
        "statuses of the short requests": statuses,
        "MB before them and after each fifth": memory,
    }


def _commands(run: Path, scratch: Path, plain: bool, only_ours: bool) -> dict[str, list[object]]:
    """Each ends where its port goes."""
    commands: dict[str, list[object]] = {"ours": [*MPDL, "serve", run, "--port"]}
    if only_ours:
        return commands
    export = partial(subprocess.run, env=child_environment(), stdout=subprocess.DEVNULL, check=True)
    if plain:
        export([*MPDL, "export", run, scratch / "plain"])
        commands["transformers"] = [
            sys.executable,
            "-m",
            "experiments.speed.plain_server",
            scratch / "plain",
            cpu_compute_type(),
        ]
    if not shutil.which("llama-server"):
        warn("llama-server is not on the PATH, so llama.cpp is left out.")
        return commands
    export([*MPDL, "export", run, scratch / "model.gguf", "--bits", str(RunFolder.open(run).config.model.weight_bits)])
    options = ["--parallel", CLIENTS, "--ctx-size", 256 * CLIENTS, "--threads", os.cpu_count(), "--log-disable"]
    return commands | {"llama.cpp": ["llama-server", "--model", scratch / "model.gguf", *options, "--port"]}


@contextmanager
def _started(command: list[object]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    limits = httpx.Limits(max_connections=CROWD, max_keepalive_connections=0)
    with (
        subprocess.Popen(
            [*map(str, command), str(port)], env=child_environment(), stdout=subprocess.DEVNULL
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, limits=limits, trust_env=False) as client,
    ):
        try:
            while process.poll() is None:
                try:
                    models = client.get("/v1/models").raise_for_status().json()["data"]
                    break
                except httpx.HTTPError:
                    time.sleep(0.5)
            else:
                raise UserError(f"{' '.join(map(str, command))} ended before it served. Its message is above.")
            yield Server(client, models[-1]["id"], process.pid)
        finally:
            process.terminate()
