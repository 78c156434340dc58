"""The API and the page behind one port."""

import ipaddress
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from data_pipeline.errors import UserError
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.serving.character import Character
from mpdl_jax.serving.loading import load_characters
from mpdl_jax.terminal import err, out, printable

try:
    import uvicorn
    from fastapi import FastAPI
    from starlette.middleware.cors import CORSMiddleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.staticfiles import StaticFiles
except ImportError as error:
    advice = "Run `./run.sh mpdl serve RUN`, or `pip install fastapi uvicorn`"
    raise UserError(f"`mpdl serve` needs FastAPI and Uvicorn. {advice}.") from error

from mpdl_jax.serving.api import build_api
from mpdl_jax.serving.middleware import RequestCheck

BACKLOG = 2048
LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")  # No site can have one of them.


@dataclass(frozen=True)
class Server:
    """It runs on a thread of its own, since a notebook's main thread has an event loop already."""

    url: str
    _uvicorn: uvicorn.Server
    _thread: threading.Thread

    @classmethod
    def start(
        cls,
        runs: Sequence[RunFolder],
        host: str,
        port: int,
        key: str | None,
        step: int | str | None,
        context: int | None,
        origins: Sequence[str],
    ) -> Self:
        for origin in origins:
            if not re.fullmatch(r"[a-z][a-z+.-]*://[^/*\sA-Z]+", origin):
                raise UserError(
                    f"--allow-origin {origin} is no origin. Write it as http://localhost:3000, with no path."
                )
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(reserve(host, port, key))
            err.print("Loading and compiling. Later starts are quicker.")
            characters = load_characters(runs, step, context)
            server = cls.of(characters, listener, key, origins)
            on_failure.pop_all()
        names = [name for one in characters for name in one.models]
        err.print(printable(f"The page is at this address, and the API under /v1 has {', '.join(names)}."))
        out.print(printable(server.url))
        return server

    @classmethod
    def of(
        cls, characters: Sequence[Character], listener: socket.socket, key: str | None, origins: Sequence[str] = ()
    ) -> Self:
        server, (host, port, *_) = _uvicorn_for(characters, listener, key, origins), listener.getsockname()
        with _naming_the_address(host, port):  # A server that started at the same time may have taken it.
            listener.listen(BACKLOG)
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        return cls(f"http://{f'[{host}]' if ':' in host else host}:{port}", server, thread)

    def wait(self) -> None:
        """Serves until Ctrl-C."""
        with suppress(KeyboardInterrupt):
            while self._thread.is_alive():
                time.sleep(0.2)
        self.close()

    def close(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()


def reserve(host: str, port: int, key: str | None) -> socket.socket:
    """Before anything slow. It takes no connection until the models are ready."""
    with _naming_the_address(host, port):
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, family=_family(host))[0]
        if not (key or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(
                f"--host {host} opens the server to others, so it needs a key. Set MPDL_API_KEY, or --api-key."
            )
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)  # Only then does asyncio send small chunks at once.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextmanager
def _naming_the_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host.") from error


def _uvicorn_for(
    characters: Sequence[Character], listener: socket.socket, key: str | None, origins: Sequence[str]
) -> uvicorn.Server:
    app = FastAPI(openapi_url=None)
    app.mount("/v1", build_api(characters))
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    app.add_middleware(RequestCheck, key=key)
    if origins:  # Outside the check, since a browser's preflight request has no key.
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    if not key:  # Or another site could reach it under a name of its own.
        own = listener.getsockname()[0]
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=[own, f"[{own}]", *LOCAL_NAMES])
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", backlog=BACKLOG, timeout_graceful_shutdown=2))


def _family(host: str) -> int:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
