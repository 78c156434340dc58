"""The tuned baseline's decoder on a GPU: merged 16-bit weights, compiled blocks, a static KV cache and CUDA graphs."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from data_pipeline.spec import TAGS
from experiments.speed.torch_towers import Tower, blocks_of
from mpdl_jax.settings.config import Decoding

TOKENS_BETWEEN_CHECKS = 4  # A check for the end stalls the card.
Heads = Float[Tensor, "rows heads length size"]


class BlockCache:
    """All that a block of transformers asks of a cache."""

    def __init__(self, keys: Heads, values: Heads, slots: Int[Tensor, " length"]) -> None:
        self.keys, self.values, self.slots = keys, values, slots

    def update(self, keys: Heads, values: Heads, *_: Any, **__: Any) -> tuple[Heads, Heads]:
        return self.keys.index_copy_(2, self.slots, keys), self.values.index_copy_(2, self.slots, values)


class GraphDecoder:
    """`model` is a plain one, which takes on a tower's weights for one mapping before each pass."""

    def __init__(self, model: Any, width: int, steps: int, end_id: int, compiled: bool) -> None:
        self.model, self.width, self.steps, self.end_id = model.eval().requires_grad_(False), width, steps, end_id
        for module in model.modules():
            module.layer_idx = 0  # So that all blocks share their compiled code.
        for block in blocks_of(model) if compiled else ():
            block.compile(dynamic=True)
        self._tag = torch.zeros(TAGS, device=model.device)
        self.head = aligned(model.lm_head.weight)
        model.lm_head.weight.data = self.head[: len(model.lm_head.weight)]  # So merging writes into it.
        self._merge = cache(lambda tower: captured(partial(tower.merge_into, model, self._tag), model.device))
        self._loop = cache(partial(TokenLoop, self))

    def __call__(
        self, tower: Tower, tokens: Int[Tensor, "rows length"], mask: Tensor, rows: int, settings: Decoding
    ) -> Int[Tensor, "rows steps"]:
        """The batch is padded to so many `rows`, since each shape has graphs of its own."""
        self._tag.copy_(tower.chosen.tags[0])
        self._merge(tower)()
        return self._loop(rows, settings)(tokens, mask)


class TokenLoop:
    def __init__(self, decoder: GraphDecoder, rows: int, settings: Decoding) -> None:
        self.model, self.width, self.end_id, self.settings = decoder.model, decoder.width, decoder.end_id, settings
        self.head, sizes, slots = decoder.head, self.model.config, decoder.width + decoder.steps
        zeros = partial(torch.zeros, device=self.model.device)
        heads = getattr(sizes, "num_key_value_heads", sizes.num_attention_heads)
        size = getattr(sizes, "head_dim", None) or sizes.hidden_size // sizes.num_attention_heads
        slots += -slots % 8  # The attention kernel would pad its mask at every call.
        self.caches = [
            [zeros(rows, heads, slots, size, dtype=self.model.dtype) for _ in range(2)] for _ in blocks_of(self.model)
        ]
        self.prompts, self.real = zeros(rows, self.width, dtype=torch.long), zeros(rows, slots, dtype=torch.bool)
        self.made, self.step = zeros(rows, decoder.steps, dtype=torch.long), zeros(1, dtype=torch.long)
        self.done = zeros(rows, dtype=torch.bool)
        self.first, self.later = (captured(work, self.model.device) for work in (self._read_prompts, self._advance))

    def __call__(self, tokens: Int[Tensor, "rows length"], mask: Tensor) -> Int[Tensor, "rows steps"]:
        rows, start = len(tokens), self.width - tokens.shape[1]
        self.prompts[:rows, start:] = tokens
        self.real.fill_(True)[:, :start] = False
        self.real[:rows, start : self.width] = mask
        self.done.fill_(True)[:rows] = False
        self.first()
        for step in range(1, self.made.shape[1]):
            if step % TOKENS_BETWEEN_CHECKS == 0 and self.done.all():
                break
            self.later()
        return self.made[:rows]

    def _read_prompts(self) -> None:
        self.made.fill_(self.end_id)
        self.step.zero_()
        self._choose(self._logits(self.prompts, torch.arange(self.width, device=self.step.device)))

    def _advance(self) -> None:
        self._choose(self._logits(self.made.index_select(1, self.step - 1), self.width + self.step - 1))

    def _logits(self, tokens: Int[Tensor, "rows length"], slots: Int[Tensor, " length"]) -> Float[Tensor, "rows words"]:
        body, every = self.model.base_model, torch.arange(self.real.shape[1], device=slots.device)
        positions = (self.real.cumsum(1)[:, slots] - 1).clamp(min=0)
        seen = (self.real[:, None, None] & (every <= slots[:, None])) | (every == slots[:, None])
        states, is_gpt2 = body.get_input_embeddings()(tokens), hasattr(body, "wpe")
        given = {"attention_mask": torch.where(seen, 0, -torch.inf).to(states.dtype)}
        if is_gpt2:
            states = states + body.wpe(positions)
        else:
            given["position_embeddings"] = body.rotary_emb(states, positions)
        for block, (keys, values) in zip(blocks_of(self.model), self.caches, strict=True):
            states = block(states, past_key_values=BlockCache(keys, values, slots), **given)
        states = (body.ln_f if is_gpt2 else body.norm)(states[:, -1])
        return functional.linear(states, self.head)[:, : self.model.config.vocab_size]

    def _choose(self, logits: Float[Tensor, "rows words"]) -> None:
        settings = self.settings
        logits[:, self.end_id].masked_fill_(self.step < settings.min_tokens, -torch.inf)
        if settings.no_repeat_ngram:
            logits.scatter_add_(1, self.made, torch.where(self._repeats(), -torch.inf, 0).to(logits.dtype))
        if settings.top_k == 1:
            chosen = logits.argmax(1)
        else:
            best, candidates = logits.topk(settings.top_k, sorted=False)
            noisy = best.float() / settings.temperature - torch.empty_like(best, dtype=torch.float).exponential_().log()
            chosen = candidates.gather(1, noisy.argmax(1, keepdim=True))[:, 0]
        chosen = chosen.masked_fill(self.done, self.end_id)
        self.made.index_copy_(1, self.step, chosen[:, None])
        self.done |= chosen == self.end_id
        self.step += 1

    def _repeats(self) -> Bool[Tensor, "rows steps"]:
        """Where a token stands that would now repeat an n-gram."""
        size, places = self.settings.no_repeat_ngram, torch.arange(self.made.shape[1], device=self.step.device)
        repeats = ((places >= size - 1) & (places < self.step)).expand_as(self.made)
        for back in range(1, size):
            repeats = repeats & (self.made.roll(back, 1) == self.made.index_select(1, (self.step - back).clamp(min=0)))
        return repeats


def aligned(head: Float[Tensor, "words width"]) -> Float[Tensor, "padded_words width"]:
    """cuBLAS has only slow kernels for an odd vocabulary, such as GPT-2's."""
    return functional.pad(head, (0, 0, 0, extra)) if (extra := -len(head) % 64) else head


def captured(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Runs `work` once, which compiles it. On a card, later calls replay its kernels as one graph."""
    work()
    if device.type != "cuda":
        return work
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay
