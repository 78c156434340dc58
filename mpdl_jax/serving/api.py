"""The routes under /v1."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse

from data_pipeline.errors import UserError
from mpdl_jax.inference.settings import generation_with
from mpdl_jax.inference.weights import NotFiniteError
from mpdl_jax.runs.sharing import shown_model
from mpdl_jax.serving.character import Character, Question, Reply
from mpdl_jax.serving.middleware import MAX_REQUEST_BYTES, ConcurrencyLimit, refusal, too_large
from mpdl_jax.serving.protocol import ApiError, ChatRequest, Parsed, RewriteRequest, parse_request
from mpdl_jax.serving.question import question_of
from mpdl_jax.settings.config import samples

Replies = AsyncGenerator[list[Reply], None]
FAILED = ApiError("The server failed. Its log says why.", status=500)


def build_api(characters: Sequence[Character]) -> FastAPI:
    api, created = FastAPI(openapi_url=None), int(time.time())
    api.add_middleware(ConcurrencyLimit)
    names = [name for character in characters for name in character.models]

    def find(name: str) -> tuple[Character, int]:
        """Besides the listed names, it takes a mix of styles."""
        for character in (one for one in characters if name.startswith(f"{one.name}:")):
            with suppress(UserError):
                return character.styled(name.removeprefix(f"{character.name}:"))
        message = f"There is no model {name[:200]!r}. Choose one of: {', '.join(names)}."
        raise ApiError(message, "model", "model_not_found", 404)

    @api.exception_handler(Exception)
    @api.exception_handler(HTTPException)
    @api.exception_handler(ApiError)
    async def in_openais_form(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = "This server has GET /v1/models, POST /v1/chat/completions and POST /v1/rewrites."
            error = ApiError(message, status=error.status_code)
        return refusal(_as_api_error(error))

    @api.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [describe(name) for name in names]})

    @api.get("/models/{name:path}")
    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": created, "owned_by": "mpdl-jax", "mpdl": _about(*find(name))}

    @api.post("/chat/completions")
    async def complete(http: Request) -> Response:
        request = await _read(ChatRequest, http)
        character, style = find(request.model)
        question = await asyncio.to_thread(question_of, request, character, style)
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
        head |= {"warnings": question.prompt.notes} if question.prompt.notes else {}
        if request.stream:
            events = _events(head, request, question, character.replies(question))
            return StreamingResponse(_or_failure(events), media_type="text/event-stream")
        return await _whole(head, http, question, character.replies(question))

    @api.post("/rewrites")
    async def rewrite(http: Request) -> Response:
        request = await _read(RewriteRequest, http)
        character, style = find(request.model)
        config = character.run.config
        work = partial(
            character.generator.rewrite,
            [request.text],
            style,
            generation_with(config, strength=request.strength),
            config.seed,
        )
        try:
            (text,), (finished,) = await character.in_turn(work)
        except UserError as error:
            raise error if isinstance(error, NotFiniteError) else ApiError(str(error), "text") from None
        return JSONResponse({"model": request.model, "text": text, "finish_reason": "stop" if finished else "length"})

    return api


def _about(character: Character, style: int) -> dict[str, Any]:
    """What the page needs to know."""
    run, config = character.run, character.run.config
    return {
        "run": character.name,
        "style": run.style_name if style else config.data.styles[0],
        "everyday": style == 0,
        "base": shown_model(config.model.base),
        "step": character.generator.weights.step,
        "strength": config.generation.strength,
        "rerank": config.generation.rerank if character.scheduler and samples(config.generation.reply) else None,
        "remembers": bool(run.tokenizer.template.between_turns),
        "rewrites": config.method.transfer != "none",
    }


async def _read(kind: type[Parsed], http: Request) -> Parsed:
    # A page of another site can post any other type to this machine without asking.
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("Send JSON, with the header Content-Type: application/json.")
    body = bytearray()
    try:
        async for part in http.stream():
            body += part
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large()
    except ClientDisconnect:
        raise ApiError("The request broke off.", status=499) from None
    return parse_request(kind, bytes(body))


async def _whole(head: dict[str, Any], http: Request, question: Question, growing: Replies) -> Response:
    async def last() -> list[Reply]:
        return [replies async for replies in growing][-1]

    work, left = asyncio.create_task(last()), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            return Response(status_code=499)  # Nobody is there to read it.
    finally:
        work.cancel()
        left.cancel()
    choices = [
        _choice(number, reply.ending, message={"role": "assistant", "content": reply.text, "refusal": None})
        for number, reply in enumerate(work.result())
    ]
    return JSONResponse(
        head | {"object": "chat.completion", "choices": choices, "usage": _usage(question, work.result())}
    )


async def _events(
    head: dict[str, Any], request: ChatRequest, question: Question, growing: Replies
) -> AsyncGenerator[str, None]:
    def event(*choices: dict[str, Any], **more: Any) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk', 'choices': choices} | more)}\n\n"

    sent = [0] * request.n
    for number in range(request.n):
        yield event(_choice(number, None, delta={"role": "assistant", "content": ""}))
    async with aclosing(growing):
        async for replies in growing:
            for number, reply in enumerate(replies):
                if (reply.ending or question.settings.rerank == 1) and (new := reply.text[sent[number] :]):
                    sent[number] += len(new)
                    yield event(_choice(number, None, delta={"content": new}))
                if reply.ending:
                    yield event(_choice(number, reply.ending, delta={}))
    if request.stream_options.include_usage:
        yield event(usage=_usage(question, replies))
    yield "data: [DONE]\n\n"


async def _or_failure(events: AsyncGenerator[str, None]) -> AsyncIterator[str]:
    """A stream has sent its status already, so an error is its last event."""
    try:
        async with aclosing(events):
            async for event in events:
                yield event
    except Exception as error:
        logging.getLogger("uvicorn.error").exception("A streamed reply failed.")
        yield f"data: {json.dumps(_as_api_error(error).body)}\n\n"


def _as_api_error(error: Exception) -> ApiError:
    """Any other message could show this machine's paths."""
    if isinstance(error, NotFiniteError):
        return ApiError("The model gives numbers that are not finite. The server's log says what to do.", status=500)
    return error if isinstance(error, ApiError) else FAILED


def _choice(number: int, ending: str | None, **text: dict[str, Any]) -> dict[str, Any]:
    return {"index": number, **text, "logprobs": None, "finish_reason": ending}


def _usage(question: Question, replies: Sequence[Reply]) -> dict[str, int]:
    read, written = len(question.prompt.ids), sum(reply.tokens for reply in replies)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
