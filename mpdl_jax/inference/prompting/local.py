"""An open chat model in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logsumexp

from data_pipeline.errors import UserError
from data_pipeline.spec import TAGS
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.inference.engine.forward import Forward, Shape
from mpdl_jax.inference.engine.penalties import Penalties
from mpdl_jax.inference.engine.sample import Sample
from mpdl_jax.inference.engine.scheduler import Scheduler
from mpdl_jax.inference.prompting.requests import Answer, Answered, Bias, Request, piece_of
from mpdl_jax.models.pretrained import load_architecture, load_base_model, load_tokenizer
from mpdl_jax.models.tower import Tower
from mpdl_jax.runs.placement import Placement
from mpdl_jax.runs.state import put_base
from mpdl_jax.settings.config import Decoding

LOT = 192  # Requests. Rounding depends on what shares a pass, so a lot is saved whole, or done again whole.
SEQUENCES, SLOTS = 64, 2560
SHAPES = (Shape(16, SLOTS), Shape(64, SLOTS))
RESERVED = 8  # Slots ahead for each reply. With more, passes would not be full.
TOP_K, TOP_P = 40, 0.95
YES, NO = ("Yes", "yes"), ("No", "no")


class LocalModel:
    """Its weights are read when it is first asked."""

    def __init__(self, name: str, placement: Placement) -> None:
        self.name, self._placement = name, placement
        self._tokenizer_with = cache(partial(load_tokenizer, name))
        self._by_token = cache(self._bias_by_token)
        self._room = min(SLOTS, load_architecture(name).positions)

    def answer(self, requests: Sequence[Request]) -> Iterator[Answered]:
        for start in range(0, len(requests), LOT):
            samples = list(map(self._sample, requests[start : start + LOT]))
            Scheduler(self._forward).run(sample for sample in samples if sample.max_tokens > 0)
            if any(sample.failure for sample in samples):
                raise UserError(
                    f"{self.name} gives numbers that are not finite. Try --set machine.compute_type=float32."
                )
            yield {
                place: Answer(sample.text, sample.ending or "length", getattr(sample, "yes", None))
                for place, sample in enumerate(samples, start)
            }

    def close(self) -> None:
        if forward := vars(self).pop("_forward", None):
            forward.close()

    @cached_property
    def _forward(self) -> Forward:
        devices, bits = self._placement
        base = put_base(load_base_model(self.name), bits, devices)
        tags = devices.put(np.zeros((TAGS, base.sizes.width), np.float32), devices.replicated)
        return Forward(Tower(base, tags, None), TAGS, devices, SHAPES, SEQUENCES)

    @cached_property
    def _pieces(self) -> list[str]:
        tokenizer = load_tokenizer(self.name)
        return [piece_of(tokenizer.token(number)) for number in range(tokenizer.rows_needed)]

    def _bias_by_token(self, bias: Bias) -> dict[int, float]:
        values = dict(bias)
        return {number: values[piece] for number, piece in enumerate(self._pieces) if piece in values} if bias else {}

    def _sample(self, request: Request) -> Sample:
        tokenizer = self._tokenizer_with(request.system)
        source, template = tokenizer.join_turns(tokenizer.encode(request.turns)), tokenizer.template
        prompt = [*template.prefix, *source.tolist(), *template.suffix]
        decoding = Decoding(top_k=TOP_K, top_p=TOP_P, temperature=request.temperature) if request.temperature else None
        return (YesOrNo if request.yes_or_no else Sample)(
            prompt,
            (0.0,) * TAGS,
            decoding or Decoding(),
            min(request.max_tokens, self._room - len(prompt)),
            (),
            tokenizer,
            np.random.default_rng(request.seed),
            reserved=RESERVED,
            penalties=Penalties(bias=self._by_token(request.bias)),
        )


@dataclass(eq=False)
class YesOrNo(Sample):
    """It ends at its first token's logits."""

    yes: float | None = None

    def accept(self, logits: Float[np.ndarray, " vocabulary"]) -> None:
        yes, no = (logsumexp(logits[_first_tokens(self.tokenizer, words)]) for words in (YES, NO))
        self.yes, self.ending = round(float(expit(yes - no)), 4), "stop"


def _first_tokens(tokenizer: Tokenizer, words: Sequence[str]) -> list[int]:
    return [int(tokens[0]) for tokens in tokenizer.encode(words)]
