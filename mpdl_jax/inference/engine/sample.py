"""One reply as it grows. It applies the rules of `decoding` on the host, where each request has its own settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from jaxtyping import Float

from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.decoding.loop import NO_TOKEN, forbidden, in_nucleus
from mpdl_jax.inference.engine.penalties import Penalties
from mpdl_jax.inference.soft_limit import soft_end
from mpdl_jax.settings.config import Decoding

HALF_A_CHARACTER = "\ufffd"
Ending = Literal["stop", "length"]


@dataclass(eq=False)
class Sample:
    prompt: list[int]
    tag: tuple[float, ...]
    decoding: Decoding
    max_tokens: int
    stop: Sequence[str]
    tokenizer: Tokenizer
    rng: np.random.Generator
    notify: Callable[[], object] = lambda: None  # Called from the scheduler's thread, after every change.
    reserved: int = 32  # Tokens ahead. Most replies end long before a client's max_tokens.
    penalties: Penalties = field(default_factory=Penalties)
    begun: str = ""  # The start of this reply, with which the prompt ends.
    tokens: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    text: str = ""  # It only ever grows, so it can be streamed.
    ending: Ending | None = None
    failure: Exception | None = None
    cancelled: bool = False

    @property
    def unread(self) -> int:
        """Its tokens that have no slot yet."""
        return len(self.prompt) + len(self.tokens) - len(self.slots)

    @property
    def slots_to_come(self) -> int:
        return self.unread + min(self.max_tokens - len(self.tokens), self.reserved)

    def fail(self, error: Exception) -> None:
        self.failure = error
        self.notify()

    def accept(self, logits: Float[np.ndarray, " vocabulary"]) -> None:
        ends, decoding = self.tokenizer.template.ends, self.decoding
        banned = forbidden(np.array([[*self.tokens, 0]]), len(self.tokens), decoding, ends, np)  # type: ignore[arg-type]
        logits = self.penalties.applied(logits, self.tokens)
        logits[banned[banned != NO_TOKEN]] = -np.inf
        token, ending = _choose(logits, decoding, self.penalties.min_p, self.rng), None
        if token not in ends:
            self.tokens.append(token)
        if (end := soft_end(self.tokens, decoding, self.tokenizer)) is not None:
            del self.tokens[end:]
        text = self._decoded()
        stops = [place for stop in self.stop if (place := text.find(stop)) >= 0]
        if token in ends or stops or end is not None:
            ending = "stop"
        elif len(self.tokens) >= self.max_tokens:
            ending, text = "length", text.rstrip(HALF_A_CHARACTER)
        self.text = (text[: min(stops, default=None)] if ending else self._certain(text)).rstrip()
        self.ending = ending  # type: ignore[assignment]
        self.notify()

    def _decoded(self) -> str:
        """A continuation may need the space that joins it on, which only the token before it brings out."""
        before = self.prompt[-1:] * bool(self.begun)
        start, whole = self.tokenizer.decode([np.array(part, np.int32) for part in (before, before + self.tokens)])
        return whole.removeprefix(start) if self.begun[-1:].strip() else whole.removeprefix(start).lstrip()

    def _certain(self, text: str) -> str:
        """Without half a character, or what may become a stop sequence."""
        text = text.rstrip(HALF_A_CHARACTER)
        starts = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self.stop))
        return text[: next(starts, None)]


def _choose(
    logits: Float[np.ndarray, " vocabulary"], decoding: Decoding, min_p: float, rng: np.random.Generator
) -> int:
    if decoding.top_k == 1:
        return int(logits.argmax())
    count = min(decoding.top_k or len(logits), len(logits))
    best = np.argpartition(-logits, count - 1)[:count]
    best = best[np.argsort(-logits[best])]
    shares = np.exp((logits[best] - logits[best[0]]).astype(np.float64) / decoding.temperature)
    shares /= shares.sum()
    shares *= in_nucleus(shares, decoding.top_p) & (shares >= min_p * shares[0])
    return int(rng.choice(best, p=shares / shares.sum()))
