"""Who may ask, how much, and how many at once."""

import base64
import hmac
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mpdl_jax.inference.engine.forward import MOST_SEQUENCES
from mpdl_jax.serving.protocol import ApiError

MAX_REQUEST_BYTES = 2**20
MAX_WAITING = 32
HEADERS = {401: {"WWW-Authenticate": 'Basic realm="mpdl"'}, 429: {"Retry-After": "1"}, 500: {"Connection": "close"}}


def refusal(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, HEADERS.get(error.status))


def too_large() -> ApiError:
    return ApiError(f"A request may have {MAX_REQUEST_BYTES} bytes. Send less.", status=413)


class RequestCheck:
    """Before every route. A program sends the key as a bearer token, and a browser asks for it as a password."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.app, self.key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None if scope["type"] == "lifespan" else self._objection(Headers(scope=scope))
        await (refusal(error) if error else self.app)(scope, receive, send)

    def _objection(self, headers: Headers) -> ApiError | None:
        if self.key and not hmac.compare_digest(_offered_key(headers), self.key.encode()):
            return ApiError("This server needs its key.", code="invalid_api_key", status=401)
        return too_large() if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES else None


class ConcurrencyLimit:
    """Turns a request away at once when it could only wait long."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self.open = app, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and self.open >= MOST_SEQUENCES + MAX_WAITING:
            busy = ApiError("The server is busy. Try again shortly.", code="rate_limit_exceeded", status=429)
            return await refusal(busy)(scope, receive, send)
        self.open += 1
        try:
            return await self.app(scope, receive, send)
        finally:
            self.open -= 1


def _offered_key(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode("latin-1")
