"""The benchmark's two baselines: the same step in PyTorch + transformers, plain and tuned."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

from data_pipeline.tokenizer import Tokens
from experiments.speed import onednn
from experiments.speed.torch_graphs import GraphDecoder, aligned
from experiments.speed.torch_towers import Arrays, Tower, blocks_of, torch_model, torch_towers
from experiments.speed.workload import GENERATED_ROWS
from mpdl_jax.method.mappings import Mapping
from mpdl_jax.method.pieces import Pairs
from mpdl_jax.models.pretrained import BaseModel
from mpdl_jax.settings.config import Config, Decoding

warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # Its successor is not in every version.
warnings.filterwarnings("ignore", "Already found a `peft_config`")  # One adapter for each tower is meant.

Pair = tuple[Tokens, Tokens, tuple[float, float, float, float], Any]  # source, target, tag, weight of each target token


class Plain:
    """Each term is one batch, padded to its longest row. Decoding is `generate`, with its KV cache."""

    fused = False

    def __init__(
        self, base: BaseModel, trained: list[Arrays], config: Config, platform: str, compute_type: str
    ) -> None:
        self.template = base.tokenizer.template
        self.config, self.end_id, self.smoothing = config, base.tokenizer.end_id, config.training.label_smoothing
        self.device = torch.device("cuda" if platform == "gpu" else "cpu")
        kind = getattr(torch, compute_type)
        self.autocast = torch.autocast(self.device.type, kind, enabled=compute_type != "float32")
        self.towers = torch_towers(base, config, trained, kind, self.device)
        self.embeddings = self.towers[0].model.get_input_embeddings().weight.detach().to(torch.float32, copy=True)
        sizes = (base.architecture.width, 256, 256, 1)
        layers = [part for pair in pairwise(sizes) for part in (torch.nn.Linear(*pair), torch.nn.ReLU())]
        self.discriminators = [copy.deepcopy(torch.nn.Sequential(*layers[:-1])).to(self.device) for _ in range(2)]
        trainable = (w for tower in self.towers for w in tower.activate(True).parameters() if w.requires_grad)
        self.weights = list(dict.fromkeys(trainable))
        everything = self.weights + [weight for network in self.discriminators for weight in network.parameters()]
        self.optimizer = torch.optim.AdamW(everything, config.training.learning_rate, fused=self.fused or None)

    def loss(self, terms: Sequence[Pairs], backward: bool = False) -> float:
        total = torch.zeros((), device=self.device)
        with self.autocast, torch.set_grad_enabled(backward):  # Around them all, so that each weight is cast once.
            for side, pairs in self._micro_batches(terms):
                loss = self._loss(self.towers[side].activate(backward), pairs)
                if backward:
                    loss.backward()
                total += loss.detach()
        return float(total)

    def update(self, terms: Sequence[Pairs], examples: Sequence[tuple[Sequence[Tokens], Sequence[Tokens]]]) -> None:
        self.loss(terms, backward=True)
        for side, sides in enumerate(examples):
            for sign, texts in zip((1, -1), sides, strict=True):
                if all(sides):
                    (-functional.logsigmoid(sign * self.discriminate(side, texts)).mean() / 2).backward()
        self._clip_and_step()
        self.optimizer.zero_grad()
        self.weights[0].sum().item()  # Waits for the device.

    def discriminate(self, side: int, texts: Sequence[Tokens]) -> torch.Tensor:
        starts = np.cumsum([0, *map(len, texts[:-1])])
        pooled = functional.embedding_bag(
            self._tensor(np.concatenate(texts)).long(), self.embeddings, self._tensor(starts)
        )
        return self.discriminators[side](functional.layer_norm(pooled, pooled.shape[1:]))[:, 0]

    @torch.no_grad()
    def decode(self, mapping: Mapping, sources: Sequence[Tokens], settings: Decoding) -> list[Tokens]:
        """Unfinished texts come back with more than `max_tokens` tokens."""
        tower = self.towers[mapping.tower].activate(False)
        tower.chosen.tags = self._tensor([mapping.tag]).float()
        tokens, mask = map(self._tensor, self._padded([self._prompt(source) for source in sources], left=True))
        with self.autocast:
            made = self._generate(tower, tokens, mask, settings).cpu().numpy()
        return [row[: np.cumprod(row != self.end_id).sum()].astype(np.int32) for row in made]

    def _prompt(self, source: Tokens) -> Tokens:
        return np.array([*self.template.prefix, *source, *self.template.suffix])

    def _generate(self, tower: Tower, tokens: torch.Tensor, mask: torch.Tensor, settings: Decoding) -> torch.Tensor:
        sampling = (
            {"do_sample": True, "top_k": settings.top_k, "temperature": settings.temperature}
            if settings.top_k != 1
            else {}
        )
        made = tower.model.generate(
            tokens,
            attention_mask=mask,
            max_new_tokens=self.config.data.max_tokens + 1,
            min_new_tokens=settings.min_tokens,
            no_repeat_ngram_size=settings.no_repeat_ngram,
            pad_token_id=self.end_id,
            **sampling,
        )
        return made[:, tokens.shape[1] :]

    def _clip_and_step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.weights, self.config.training.clip_norm)
        self.optimizer.step()

    def _micro_batches(self, terms: Sequence[Pairs]) -> Iterator[tuple[int, list[Pair]]]:
        for mapping, sources, targets, weights in terms:
            each = np.broadcast_to(weights, len(targets)) / sum(len(target) + 1 for target in targets)
            if pairs := [(s, t, mapping.tag, w) for s, t, w in zip(sources, targets, each, strict=True) if w]:
                yield mapping.tower, pairs

    def _loss(self, tower: Tower, pairs: list[Pair]) -> torch.Tensor:
        tokens, mask, labels, weights = self._inputs(tower, pairs)
        logits = tower.model(self._tensor(tokens), attention_mask=self._tensor(mask), use_cache=False).logits
        return self._weighted_nll(logits.flatten(0, 1), self._tensor(labels.flatten()), self._tensor(weights.flatten()))

    def _weighted_nll(self, logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (
            weights * functional.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=self.smoothing)
        ).sum()

    def _inputs(self, tower: Tower, pairs: list[Pair]) -> tuple[np.ndarray, ...]:
        whole, mask = self._padded([np.concatenate([self._prompt(s), t, [self.end_id]]) for s, t, _, _ in pairs])
        weights = np.zeros((len(pairs), whole.shape[1] - 1), np.float32)
        for row, (source, target, _, weight) in enumerate(pairs):
            start = len(self._prompt(source)) - 1
            weights[row, start : start + len(target) + 1] = weight
        tower.chosen.tags = self._tensor([tag for _, _, tag, _ in pairs]).float()
        return whole[:, :-1], mask[:, :-1], whole[:, 1:], weights

    def _padded(self, rows: Sequence[Tokens], left: bool = False) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.full((len(rows), max(map(len, rows))), self.end_id)
        mask = np.zeros_like(tokens)
        for number, row in enumerate(rows):
            span = slice(tokens.shape[1] - len(row), None) if left else slice(len(row))
            tokens[number, span], mask[number, span] = row, 1
        return tokens, mask

    def _tensor(self, values: Any) -> torch.Tensor:
        tensor = torch.tensor(np.asarray(values))
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


class Tuned(Plain):
    """Length-sorted micro-batches, the head on targets only, fused AdamW, and a decoder that drops finished rows."""

    fused = True

    def __init__(
        self,
        base: BaseModel,
        trained: list[Arrays],
        config: Config,
        platform: str,
        compute_type: str,
        micro_batch_tokens: int,
        compiled: bool,
    ) -> None:
        super().__init__(base, trained, config, platform, compute_type)
        self.micro_batch_tokens = micro_batch_tokens
        if self.device.type == "cpu" and compute_type == "float32":
            for tower in self.towers:
                onednn.use_where_faster(tower)
        if compiled:
            self._weighted_nll = torch.compile(self._weighted_nll, dynamic=True)  # type: ignore[method-assign]
        self._fuse(compiled)

    def _fuse(self, compiled: bool) -> None:
        for module in {module for tower in self.towers for module in tower.modules()}:
            if type(module).__name__ == "GPT2MLP":  # Either way, the same function in one kernel.
                module.act = torch.compile(module.act, dynamic=True) if compiled else torch.nn.GELU("tanh")
            if type(module).__name__.endswith("RMSNorm") and compiled:
                module.forward = torch.compile(module.forward, dynamic=True)

    def _micro_batches(self, terms: Sequence[Pairs]) -> Iterator[tuple[int, list[Pair]]]:
        by_term = list(super()._micro_batches(terms))
        for side in range(2):
            pairs = sorted(
                (pair for owner, found in by_term if owner == side for pair in found),
                key=lambda p: -len(p[0]) - len(p[1]),
            )
            while pairs:
                rows = max(self.micro_batch_tokens // (len(self._prompt(pairs[0][0])) + len(pairs[0][1])), 1)
                yield side, pairs[:rows]
                pairs = pairs[rows:]

    def _loss(self, tower: Tower, pairs: list[Pair]) -> torch.Tensor:
        tokens, _, labels, weights = self._inputs(tower, pairs)  # Padding is on the right, so it needs no mask.
        states, wanted = tower.model.base_model(self._tensor(tokens), use_cache=False).last_hidden_state, weights > 0
        logits = self._head(tower, states.flatten(0, 1).index_select(0, self._tensor(np.flatnonzero(wanted))))
        return self._weighted_nll(logits, self._tensor(labels[wanted]), self._tensor(weights[wanted]))

    def _head(self, tower: Tower, states: torch.Tensor) -> torch.Tensor:
        return tower.model.lm_head(states)

    def _clip_and_step(self) -> None:
        """The fused kernel divides by `grad_scale`, which saves a pass over the gradients."""
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in self.weights if weight.grad is not None])
        self.optimizer.grad_scale = (norm / self.config.training.clip_norm).clamp(min=1)
        self.optimizer.step()

    def _generate(self, tower: Tower, tokens: torch.Tensor, mask: torch.Tensor, settings: Decoding) -> torch.Tensor:
        made = torch.full((len(tokens), self.config.data.max_tokens + 1), self.end_id, device=self.device)
        live, cache = torch.arange(len(tokens), device=self.device), None
        blocking = (
            transformers.NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram) if settings.no_repeat_ngram else None
        )
        for step in range(made.shape[1]):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            result = tower.model(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
            )
            logits, cache = result.logits[:, -1].float(), result.past_key_values
            if blocking and step:
                logits = blocking(made[live, :step], logits)
            if step < settings.min_tokens:
                logits[:, self.end_id] = -torch.inf
            best, candidates = logits.topk(settings.top_k)
            tokens = candidates.gather(1, torch.multinomial((best / settings.temperature).softmax(1), 1))
            made[live, step] = tokens[:, 0]
            if not len(going := (tokens[:, 0] != self.end_id).nonzero()[:, 0]):
                break
            if len(going) < len(live):
                live, tokens, mask = live[going], tokens[going], mask[going]
                cache.batch_select_indices(going)
            mask = functional.pad(mask, (0, 1), value=1)
        return made


class TunedForGpu(Tuned):
    """A card would wait for Python, so whole blocks are compiled, and decoding replays CUDA graphs."""

    def __init__(
        self, base: BaseModel, trained: list[Arrays], config: Config, platform: str, compute_type: str, **tuning: Any
    ) -> None:
        super().__init__(base, trained, config, platform, compute_type, **tuning)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It would make a plan for every new length.
        torch._dynamo.config.recompile_limit = 32
        plain = torch_model(base, config, base.stored, getattr(torch, compute_type), self.device)
        most = config.data.max_tokens
        width = len(self._prompt(np.zeros(most, np.int32)))
        self._decoder = GraphDecoder(plain, width, most + 1, self.end_id, tuning["compiled"])

    def loss(self, terms: Sequence[Pairs], backward: bool = False) -> float:
        with torch.compiler.set_stance("default" if backward else "force_eager"):  # Only the first is timed.
            return super().loss(terms, backward)

    def _fuse(self, compiled: bool) -> None:
        for block in {block for tower in self.towers for block in blocks_of(tower.model)} if compiled else ():
            block.compile(dynamic=True)

    def _head(self, tower: Tower, states: torch.Tensor) -> torch.Tensor:
        weight = tower.model.lm_head.weight
        return functional.linear(states, aligned(weight))[:, : len(weight)]

    def _generate(self, tower: Tower, tokens: torch.Tensor, mask: torch.Tensor, settings: Decoding) -> torch.Tensor:
        rows = GENERATED_ROWS if len(tokens) == GENERATED_ROWS else self.config.training.batch_size
        with torch.autocast(self.device.type, enabled=False):
            return self._decoder(tower, tokens, mask, rows, settings)
