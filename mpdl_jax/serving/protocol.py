"""A request to /v1/chat/completions, as OpenAI's reference describes it, and what we make of it."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from data_pipeline.errors import UserError
from mpdl_jax.inference.settings import generation_with
from mpdl_jax.serving.character import Character, Question, TooLongError
from mpdl_jax.settings.config import Decoding, Generation, samples

MAX_CHARACTERS = 10_000  # Of one message.
MAX_STRENGTH, MAX_RERANK, MAX_SAMPLES = 2.0, 16, 64
# Clients send these by habit. Each is taken with the values that ask for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "store": (False,),
    "tools": ([],),
    "tool_calls": ([],),
    "annotations": ([],),
    "tool_choice": ("none",),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
}
LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # They ask nothing of a reply.


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        self.status = status
        self.body = {
            "error": {
                "message": message,
                "type": kinds.get(status, "invalid_request_error"),
                "param": param,
                "code": code,
            }
        }


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if k not in LABELS and v not in (None, *NEUTRAL.get(k, ()))}


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
        raise ValueError("these models read only text")
    return "\n".join(part["text"] for part in content)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, Field(max_length=MAX_CHARACTERS), BeforeValidator(_joined_parts)]


class StreamOptions(Fields):
    include_usage: bool = False


Stop = Annotated[str, Field(min_length=1)]


class ChatRequest(Fields):
    model: str
    messages: Annotated[list[Message], Field(min_length=1)]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[list[Stop], Field(max_length=4), BeforeValidator(lambda s: [s] if isinstance(s, str) else s)] = []
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    strength: Annotated[float, Field(ge=0, le=MAX_STRENGTH)] | None = None
    rerank: Annotated[int, Field(ge=1, le=MAX_RERANK)] | None = None


def parse_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        if first["type"] == "extra_forbidden":
            message = f"This server cannot honour `{param}`. Leave it out."
            raise ApiError(message, param, "unsupported_parameter") from error
        raise ApiError(f"Invalid {f'`{param}`' if param else 'request'}: {first['msg']}.", param or None) from error


def question_of(request: ChatRequest, character: Character, style: int) -> Question:
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise ApiError("`max_tokens` and `max_completion_tokens` differ. Give one of them.", "max_tokens")
    max_tokens = request.max_tokens or request.max_completion_tokens
    settings, (system, turns) = _settings(request, character), _conversation(request.messages)
    if request.n * settings.rerank > MAX_SAMPLES:
        raise ApiError(f"`n` times `rerank` ({settings.rerank}) is over {MAX_SAMPLES}. Lower one of them.", "n")
    try:
        prompt = character.prompt(turns, system, max_tokens or 1)
    except TooLongError as error:
        raise ApiError(str(error), "messages", "context_length_exceeded") from error
    except UserError as error:
        message = "The system message does not suit this model's template. Does it spell a special token?"
        raise ApiError(message, "messages") from error
    settings = settings.model_copy(update={"max_tokens": max_tokens or settings.max_tokens})
    return Question(prompt, style, settings, request.stop, request.seed, request.n)


def _settings(request: ChatRequest, character: Character) -> Generation:
    config = character.run.config
    if not character.scheduler:
        for name in ("temperature", "top_p", "max_tokens", "max_completion_tokens", "rerank"):
            if getattr(request, name) is not None:
                message = f"This model decodes only with its run's own settings. Leave `{name}` out."
                raise ApiError(message, name, "unsupported_parameter")
    reply = request.model_dump(include={"temperature", "top_p"}, exclude_none=True)
    if 0 in reply.values():
        reply = Decoding().model_dump()
    elif reply and not samples(config.generation.reply):
        reply["top_k"] = 0
    try:
        return generation_with(config, reply=reply or None, strength=request.strength, rerank=request.rerank)
    except UserError as error:
        raise ApiError("`rerank` chooses among samples, so it needs a temperature above 0.", "rerank") from error


def _conversation(messages: list[Message]) -> tuple[str, list[str]]:
    """The system messages as one, and the turns. Messages in a row from one side are one turn."""
    system = "\n".join(m.content for m in messages if m.role in ("system", "developer")).strip()
    spoken = groupby((m for m in messages if m.role in ("user", "assistant")), lambda message: message.role)
    turns = [(role, "\n".join(message.content for message in run)) for role, run in spoken]
    if not turns or turns[-1][0] != "user" or not turns[-1][1].strip():
        raise ApiError("The last message must be the user's, and not be blank.", "messages")
    return system, ([""] if turns[0][0] == "assistant" else []) + [text for _, text in turns]  # A bot may greet first.
