"""What `mpdl_jax.load` returns."""

from collections.abc import Iterable, Sequence
from typing import Any

from data_pipeline.errors import UserError
from mpdl_jax.inference.generator import Generator
from mpdl_jax.inference.settings import generation_with
from mpdl_jax.inference.weights import Weights
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Config, Decoding, Generation
from mpdl_jax.settings.loading import with_overrides

NEEDS_A_LIST = 'Give a list of strings, such as ["How are you?"].'


class Model:
    """Settings that are left out take the run's values. A blank text gives an empty one."""

    def __init__(self, run: RunFolder, step: int | str | None = None) -> None:
        self.config: Config = run.config
        self._generator = Generator(Weights(run, step=step))

    def reply(
        self,
        contexts: Iterable[str | Sequence[str]],
        style: str = "s1",
        *,
        seed: int = 0,
        decoding: Decoding | None = None,
        rerank: int | None = None,
        strength: float | None = None,
        max_tokens: int | None = None,
    ) -> list[str]:
        """One reply for each context. On a chat base, a context may be a list of turns that ends with the user's."""
        reply = decoding and decoding.model_dump()
        settings = self._settings(seed, reply=reply, rerank=rerank, strength=strength, max_tokens=max_tokens)
        made = self._generator.reply(_contexts(contexts), self.config.style_index(style), settings, seed)
        return made.reported(settings)

    def rewrite(
        self,
        texts: Iterable[str],
        style: str = "s1",
        *,
        seed: int = 0,
        decoding: Decoding | None = None,
        strength: float | None = None,
        max_tokens: int | None = None,
    ) -> list[str]:
        """Each text, said in `style` a sentence at a time. It keeps its lines and paragraphs."""
        rewrite = decoding and decoding.model_dump()
        settings = self._settings(seed, rewrite=rewrite, strength=strength, max_tokens=max_tokens)
        return self._generator.rewrite(_texts(texts), self.config.style_index(style), settings, seed).reported(settings)

    def _settings(self, seed: int, **given: Any) -> Generation:
        return generation_with(with_overrides(self.config, {"seed": seed}), **given)  # This checks the seed too.


def _texts(texts: Iterable[str]) -> list[str]:
    listed = [] if isinstance(texts, str) else list(texts)
    if isinstance(texts, str) or not all(isinstance(text, str) for text in listed):
        raise UserError(NEEDS_A_LIST)
    return listed


def _contexts(contexts: Iterable[str | Sequence[str]]) -> list[list[str]]:
    if isinstance(contexts, str):
        raise UserError(NEEDS_A_LIST)
    return [_texts(context if isinstance(context, list | tuple) else [context]) for context in contexts]  # type: ignore[list-item]
