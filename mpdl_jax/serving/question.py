"""What a chat request asks of a character."""

from data_pipeline.errors import UserError
from mpdl_jax.inference.engine.penalties import Penalties
from mpdl_jax.inference.settings import generation_with
from mpdl_jax.serving.character import Character, Question, TooLongError
from mpdl_jax.serving.conversation import conversation_of
from mpdl_jax.serving.protocol import MAX_SAMPLES, ApiError, ChatRequest
from mpdl_jax.settings.config import Config, Decoding, Generation, samples

SAMPLING = {"temperature", "top_p", "top_k"}
PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty", "min_p", "logit_bias")


def question_of(request: ChatRequest, character: Character, style: int) -> Question:
    config, notes = character.run.config, ["This model calls no tools."] * bool(request.tools)
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise ApiError("`max_tokens` and `max_completion_tokens` differ. Give one of them.", "max_tokens")
    if max(request.logit_bias, default=0) >= character.run.tokenizer.vocabulary_size:
        raise ApiError("`logit_bias` names a token that this model lacks. Use its own tokenizer.", "logit_bias")
    if not character.scheduler:  # Any other decoding would have to be compiled.
        unused = request.model_dump(include={*SAMPLING, *PENALTIES, "rerank"}, exclude_defaults=True)
        notes += [f"This model decodes only with its run's own settings, so `{name}` was not used." for name in unused]
        request = request.model_copy(update=dict.fromkeys(unused.keys() - PENALTIES))
    settings = _settings(request, config)
    if request.n * settings.rerank > MAX_SAMPLES:
        raise ApiError(f"`n` times `rerank` ({settings.rerank}) is over {MAX_SAMPLES}. Lower one of them.", "n")
    try:
        prompt = character.prompt(conversation_of(request.messages), forget=request.truncation == "auto")
    except UserError as error:
        raise ApiError(
            str(error), "messages", "context_length_exceeded" if isinstance(error, TooLongError) else None
        ) from error
    prompt = prompt._replace(notes=notes + prompt.notes)
    most = request.max_tokens or request.max_completion_tokens or settings.max_tokens
    penalties = Penalties(*(getattr(request, name) for name in PENALTIES))
    return Question(prompt, style, settings, most, request.stop, request.seed, request.n, penalties)


def _settings(request: ChatRequest, config: Config) -> Generation:
    reply = request.model_dump(include=SAMPLING, exclude_none=True)
    if 0 in reply.values():
        reply = Decoding().model_dump()
    elif reply and not samples(config.generation.reply):
        reply.setdefault("top_k", 0)
    try:
        return generation_with(config, reply=reply or None, strength=request.strength, rerank=request.rerank)
    except UserError as error:
        raise ApiError("`rerank` chooses among samples, so it needs a temperature above 0.", "rerank") from error
