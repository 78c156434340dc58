"""The requests that the API takes: OpenAI's reference, and what chat front ends add to it."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

MAX_REWRITTEN = 10_000  # Characters.
MAX_STRENGTH, MAX_RERANK, MAX_SAMPLES, MAX_STOPS = 2.0, 16, 64, 32
# Clients send these by habit. Each is taken with the values that ask for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "top_logprobs": (0,),
    "store": (False,),
    "tool_calls": ([],),
    "annotations": ([],),
    "tool_choice": ("none", "auto"),
    "top_k": (0, -1),
    "top_a": (0,),
    "include_obfuscation": (False,),
    "stop": ("", [""]),
    "typical_p": (1,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
}
# They ask nothing of a reply, or only of a model that reasons or calls tools.
IDLE = ("user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls", "reasoning_effort")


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
        return {k: v for k, v in given.items() if k not in IDLE and v not in (None, *NEUTRAL.get(k, ()))}


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
        raise ValueError("these models read only text")
    return "\n".join(part["text"] for part in content)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined_parts)] = ""
    name: str = ""

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")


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
    top_k: Annotated[int, Field(ge=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    repetition_penalty: float = Field(
        1, ge=0.1, le=10, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[Annotated[int, Field(ge=0, strict=False)], Annotated[float, Field(ge=-100, le=100)]] = {}
    tools: list[Any] = []  # A model is free to call none of them.
    truncation: Literal["disabled", "auto"] = "disabled"
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[
        list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(lambda s: [s] if isinstance(s, str) else s)
    ] = []
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    strength: Annotated[float, Field(ge=0, le=MAX_STRENGTH)] | None = None
    rerank: Annotated[int, Field(ge=1, le=MAX_RERANK)] | None = None


class RewriteRequest(Fields):
    model: str
    text: Annotated[str, Field(pattern=r"\S", max_length=MAX_REWRITTEN)]
    strength: Annotated[float, Field(ge=0, le=MAX_STRENGTH)] | None = None


Parsed = TypeVar("Parsed", bound=Fields)


def parse_request(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        if first["type"] == "extra_forbidden":
            message = f"This server cannot honour `{param}`. Leave it out."
            raise ApiError(message, param, "unsupported_parameter") from error
        raise ApiError(f"Invalid {f'`{param}`' if param else 'request'}: {first['msg']}.", param or None) from error
