"""Algorithm 1 of the paper. Every variant but SFusion is a setting of this one step.

x is a context, y an everyday text, s (the paper's ỹ) a styled text.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from data_pipeline.batches import add_noise, draw, randomness
from data_pipeline.prepared import Corpora, Sentences
from data_pipeline.tokenizer import Tokenizer, Tokens
from mpdl_jax.method.mappings import FORWARD, REWRITE, S_TO_X, S_TO_Y, X_TO_S, X_TO_Y, Y_TO_S, Y_TO_X, Mapping, Towers
from mpdl_jax.method.terms import NLL, Losses
from mpdl_jax.models.discriminators import Discriminators
from mpdl_jax.training.discrimination import NO_LESSONS, Sides
from mpdl_jax.training.engine import Engine
from mpdl_jax.training.programs import Outcome
from mpdl_jax.training.pseudo import NO_CHAINS, Pseudo, Queued, queue_chains

Y_TO_Y = Mapping(FORWARD, REWRITE, 0)
PRETRAINING_BATCHES = 16  # Of pseudo text, which the `pred` discriminators see over and over.


class Batch(NamedTuple):
    x: list[Tokens]  # Dialogue pairs.
    y: list[Tokens]
    y_tra: list[Tokens]  # Transfer pairs; under `unpaired`, unrelated lines of the two styles.
    s_tra: list[Tokens]
    s_sty: list[Tokens]  # Where the two chains start.
    x_fresh: list[Tokens]


class Step(NamedTuple):
    number: int
    outcome: Outcome  # Still on the devices.
    losses: tuple[str, ...]
    pseudo: dict[str, Pseudo]


@dataclass(frozen=True)
class Algorithm:
    engine: Engine
    corpora: Corpora
    tokenizer: Tokenizer

    def step(self, step: int, request: int = 0) -> Step:
        engine, method = self.engine, self.engine.config.method
        dual = step > method.freeze_steps
        if step == method.freeze_steps + 1:
            self._pretrain_discriminators()
        batch = self.sample(step)  # Lines 4, 5, 9 and 10.
        early = self._early_losses(batch, step)
        # Packed now, since a GPU's token loop holds the host until it ends.
        packed: Towers = Towers(*map(list, engine.pack(early, step)))
        chains = self.queue_chains(batch, step) if dual else NO_CHAINS  # Lines 8 and 11.
        engine.accumulate(packed, step)  # The devices have this to do while the host packs the pseudo pairs.
        pseudo = chains.read()
        losses = self.losses(batch, pseudo, step, done=early)  # Lines 6, 7 and 12.
        frozen = method.dual == "inverse" or (method.discriminator_pretrain_steps and dual)
        lessons = NO_LESSONS if frozen else _lessons(batch, pseudo)
        return Step(step, engine.update(losses, lessons, step, request), (*early, *losses), pseudo)  # Line 14.

    def losses(self, batch: Batch, pseudo: dict[str, Pseudo], step: int, done: Container[str] = ()) -> Losses:
        losses = {}
        if "dia" not in done:
            losses["dia"] = [NLL(X_TO_Y, batch.x, batch.y), NLL(Y_TO_X, batch.y, batch.x)]
        if "tra" not in done:
            losses["tra"] = self._transfer_terms(batch, pseudo, step)
        if "x" in pseudo:  # ỹ → y′ → x′
            s, x, weights = batch.s_sty, pseudo["x"].texts, pseudo["x"].weights
            losses["dual_1"] = [NLL(X_TO_S, x, s, weights)]
            if self.engine.config.method.dual == "multi_pass":
                losses["dual_1"].append(NLL(S_TO_X, s, x, weights))
        if "y" in pseudo:  # x → y′ → ỹ′
            x, s, weights = batch.x_fresh, pseudo["y"].texts, pseudo["y"].weights
            losses["dual_2"] = [NLL(X_TO_S, x, s, weights), NLL(S_TO_X, s, x, weights)]
        return losses

    def sample(self, step: int, stream: str = "") -> Batch:
        config, corpora = self.engine.config, self.corpora

        def take(sentences: Sentences, name: str) -> list[Tokens]:
            return sentences.take(draw(len(sentences), config.training.batch_size, config.seed, stream + name, step))

        if config.method.transfer == "paired":
            y_tra, s_tra = take(corpora.transfer_s0, "transfer"), take(corpora.transfer_s1, "transfer")
        else:
            y_tra, s_tra = take(corpora.replies, "unpaired s0"), take(corpora.style_text, "unpaired s1")
        x, y = take(corpora.contexts, "dialogue"), take(corpora.replies, "dialogue")
        return Batch(x, y, y_tra, s_tra, take(corpora.style_text, "style"), take(corpora.contexts, "contexts"))

    def queue_chains(self, batch: Batch, step: int, stream: str = "") -> Queued:
        sources = {"x": batch.s_sty, "y": batch.x_fresh, "into_s0": batch.s_tra, "into_s1": batch.y_tra}
        return queue_chains(self.engine, dict(sources), step, stream)

    def _early_losses(self, batch: Batch, step: int) -> Losses:
        """Those that need no pseudo text. On a CPU they wait for the rest, since one packing has less padding."""
        method = self.engine.config.method
        if not self.engine.devices.platform.queue_ahead:
            return {}
        back_translates = method.transfer == "unpaired" and step > method.freeze_steps
        return self.losses(batch, {}, step, done=("tra",) if back_translates else ())

    def _transfer_terms(self, batch: Batch, pseudo: dict[str, Pseudo], step: int) -> list[NLL]:
        method, y, s = self.engine.config.method, batch.y_tra, batch.s_tra
        rng = randomness(self.engine.config.seed, "noise", step)

        def noisy(sentences: list[Tokens]) -> list[Tokens]:
            return [add_noise(sentence, self.tokenizer.word_starts, rng) for sentence in sentences]

        terms = []
        if method.transfer == "paired":
            terms += [NLL(Y_TO_S, y, s), NLL(S_TO_Y, s, y)]
        if method.transfer == "unpaired":
            terms += [NLL(Y_TO_S, noisy(s), s), NLL(S_TO_Y, noisy(y), y)]
        if "into_s0" in pseudo:
            terms.append(NLL(Y_TO_S, pseudo["into_s0"].texts, s, pseudo["into_s0"].weights))
            terms.append(NLL(S_TO_Y, pseudo["into_s1"].texts, y, pseudo["into_s1"].weights))
        if method.denoising_weight:
            few = y[: -(-len(y) // 4)]
            terms.append(NLL(Y_TO_Y, noisy(few), few, method.denoising_weight))
        return terms

    def _pretrain_discriminators(self) -> None:
        """`pred`: they learn from the towers as the freeze left them, before their first weight is used."""
        pseudo: list[dict[str, Pseudo]] = []
        for step in range(1, self.engine.config.method.discriminator_pretrain_steps + 1):
            batch = self.sample(step, "pretraining ")
            if len(pseudo) < PRETRAINING_BATCHES:
                pseudo.append(self.queue_chains(batch, step, "pretraining ").read())
            self.engine.teach(_lessons(batch, pseudo[(step - 1) % PRETRAINING_BATCHES]))


def _lessons(batch: Batch, pseudo: dict[str, Pseudo]) -> Discriminators[Sides]:
    x_made, s_made = (pseudo[chain].usable_texts if chain in pseudo else [] for chain in "xy")
    return Discriminators((batch.x_fresh, x_made), (batch.s_sty, [*batch.y, *batch.y_tra, *s_made]))
