"""What `mpdl_jax.load` returns."""

from collections.abc import Iterable, Sequence
from typing import Any

from scipy.special import expit

from data_pipeline.errors import UserError
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.prompted import generator_for
from mpdl_jax.inference.settings import generation_with
from mpdl_jax.inference.weights import Weights
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Config, Decoding, Generation
from mpdl_jax.settings.loading import with_overrides

NEEDS_A_LIST = 'Give a list of strings, such as ["How are you?"].'


class Model:
    """A trained run. A setting that is left out comes from its `config`. A blank text gives an empty one."""

    def __init__(self, run: RunFolder, step: int | str | None = None) -> None:
        self.config: Config = run.config
        self._generator = generator_for(Weights(run, step=step))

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
        """Returns one reply for each context.

        Args:
            contexts: The messages. On a chat base, one may be a list of turns that starts and ends with the user's.
            style: One of the run's style names, or "s0" or "s1". "a+b" mixes two target styles.
            seed: With a context's place in the list, it decides what is sampled.
            decoding: How tokens are chosen. `Decoding()` is the plain argmax.
            rerank: Sample so many replies, and keep the best.
            strength: 0 is the everyday style and 1 the target style.
            max_tokens: Stop a text that the model has not ended by then, with a warning.
        """
        reply = decoding and decoding.model_dump()
        settings = self._settings(seed, reply=reply, rerank=rerank, strength=strength, max_tokens=max_tokens)
        generator, index = self._generator.styled(style)
        return generator.reply(_contexts(contexts), index, settings, seed).reported(settings)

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
        """Returns each text in another style. It is rewritten a sentence at a time, and keeps its paragraphs.

        Args:
            texts: What to rewrite.
            style: The style to rewrite it into.
            seed, decoding, strength, max_tokens: As for `reply`.
        """
        rewrite = decoding and decoding.model_dump()
        settings = self._settings(seed, rewrite=rewrite, strength=strength, max_tokens=max_tokens)
        generator, index = self._generator.styled(style)
        return generator.rewrite(_texts(texts), index, settings, seed).reported(settings)

    def weigh(self, texts: Iterable[str], discriminator: str = "style", style: str = "s1") -> list[float]:
        """Returns the weight, from 0 to 1, that each text would get as a pseudo sentence, as in the paper's Table 7.

        Args:
            texts: Any sentences.
            discriminator: "style" is D_ỹ, which judges styled replies, and "context" is D_x, which judges contexts.
            style: In a run with several target styles, the one whose D_ỹ is asked.
        """
        trained = {"multi_pass": ("style", "context"), "none": ("style",), "inverse": ()}[self.config.method.dual]
        if discriminator not in trained:
            raise UserError(
                f"This run trained no discriminator {discriminator!r}. It has: {', '.join(trained) or 'none'}."
            )
        tokens = self._generator.tokenizer.encode([text.strip() for text in _texts(texts)])
        return (
            expit(Probe(self._generator.styled(style)[0].weights).logits(discriminator, tokens)).tolist()
            if tokens
            else []
        )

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
