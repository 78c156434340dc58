"""The paper's terms, chains and discriminators. Every variant but SFusion is a setting of these."""

from functools import partial

import numpy as np
from jaxtyping import Float

from data_pipeline.batches import add_noise
from data_pipeline.tokenizer import Tokens
from mpdl_jax.method.batch import Batch, Pseudo
from mpdl_jax.method.mappings import S_TO_X, S_TO_Y, X_TO_S, X_TO_Y, Y_TO_S, Y_TO_X, Y_TO_Y
from mpdl_jax.method.pieces import Algorithm, Chain, Discriminator, Made, Pairs, Sides, Term
from mpdl_jax.settings.config import Config, Method


def paper_algorithm(config: Config) -> Algorithm:
    """The method that `config.method` describes. Change its dictionaries, and pass it to `mpdl_jax.train`."""
    method = config.method.model_copy(update={"transfer": "unpaired"}) if config.lacks_pairs else config.method
    weight_1, weight_2 = (partial(_dual_weight, method, factor) for factor in (method.pseudo_context_weight, 1))
    terms = {
        "dia": Term(partial(_dialogue, config.model.keep_base)),
        "tra": Term(partial(_transfer, method), method.transfer_weight),
    }
    chains = {}
    style = Discriminator(_both_styles if method.dy_on_pairs else _real_style, batches=4)
    discriminators = {"context": Discriminator(_real_contexts), "style": style}
    if method.dual == "multi_pass":
        chains["x"] = Chain("s_sty", (S_TO_Y, Y_TO_X), "context" if method.use_dx else _equally)  # ỹ → y′ → x′
        chains["y"] = Chain("x_fresh", (X_TO_Y, Y_TO_S), "style" if method.use_dy else _equally)  # x → y′ → ỹ′
        terms["dual_1"] = Term(_pseudo_contexts, weight_1, chains=("x",))
        terms["dual_2"] = Term(partial(_pseudo_replies, method), weight_2, chains=("y",))
        if method.real_replies:  # Ours: y → ỹ′, for the context that y answers.
            chains["y"] = Chain("y", (Y_TO_S,), chains["y"].weight)
    if method.dual == "inverse":  # SRJT trains only the forward mapping, and has no discriminators.
        chains["x"] = Chain("s_sty", (S_TO_X,), _equally)
        terms["dual_1"] = Term(lambda batch, made: _pseudo_contexts(batch, made)[:1], weight_1, chains=("x",))
        discriminators = dict.fromkeys(discriminators, Discriminator(lambda batch, made: ((), ())))
    if method.transfer == "unpaired":
        chains |= {"into_s0": Chain("s_tra", (S_TO_Y,)), "into_s1": Chain("y_tra", (Y_TO_S,))}
        terms["tra"] = Term(terms["tra"].pairs, method.transfer_weight, ("into_s0", "into_s1"), in_freeze=True)
    return Algorithm(terms, chains, discriminators)


def _dialogue(keep_base: bool, batch: Batch, made: Made) -> list[Pairs]:
    """Where a context has earlier turns, the backward tower learns only the last."""
    backward = Pairs(Y_TO_X, batch.y, batch.tokenizer.last_turns(batch.x))
    pairs = [backward] if keep_base else [Pairs(X_TO_Y, batch.x, batch.y), backward]
    if batch.x_styled:  # Ours: the paper has no dialogue in the style.
        x, s, weights, b = batch.x_styled, batch.s_styled, batch.styled_weights, len(batch.x)
        pairs += [Pairs(X_TO_S, x, s, weights), Pairs(S_TO_X, s[:b], batch.tokenizer.last_turns(x[:b]), weights[:b])]
    return pairs


def _transfer(method: Method, batch: Batch, made: Made) -> list[Pairs]:
    y, s, rng = batch.y_tra, batch.s_tra, batch.rng("noise")

    def noisy(sentences: list[Tokens]) -> list[Tokens]:
        return [add_noise(sentence, batch.tokenizer.word_starts, rng) for sentence in sentences]

    pairs = []
    if method.transfer == "paired":
        pairs += [Pairs(Y_TO_S, y, s), Pairs(S_TO_Y, s, y)]
    if method.transfer == "unpaired":
        pairs += [Pairs(Y_TO_S, noisy(s), s), Pairs(S_TO_Y, noisy(y), y)]
    if "into_s0" in made:
        pairs.append(Pairs(Y_TO_S, made["into_s0"].texts, made["into_s0"].sources, made["into_s0"].weights))
        pairs.append(Pairs(S_TO_Y, made["into_s1"].texts, made["into_s1"].sources, made["into_s1"].weights))
    if method.denoising_weight:
        few = y[: -(-len(y) // 4)]
        pairs.append(Pairs(Y_TO_Y, noisy(few), few, method.denoising_weight))
    return pairs


def _pseudo_contexts(batch: Batch, made: Made) -> list[Pairs]:
    s, x, weights = made["x"].sources, made["x"].texts, made["x"].weights
    return [Pairs(X_TO_S, x, s, weights), Pairs(S_TO_X, s, x, weights)]


def _pseudo_replies(method: Method, batch: Batch, made: Made) -> list[Pairs]:
    x, s, weights = batch.x if method.real_replies else made["y"].sources, made["y"].texts, made["y"].weights
    return [Pairs(X_TO_S, x, s, weights), Pairs(S_TO_X, s, batch.tokenizer.last_turns(x), weights)]


def _real_contexts(batch: Batch, made: Made) -> Sides:
    return batch.tokenizer.last_turns(batch.x_fresh), made["x"].usable_texts if "x" in made else []


def _real_style(batch: Batch, made: Made) -> Sides:
    return batch.s_sty, [*batch.y, *batch.y_tra, *(made["y"].usable_texts if "y" in made else [])]


def _both_styles(batch: Batch, made: Made) -> Sides:
    """Ours. Against pseudo replies, D_ỹ learns to mistrust the very words that give them their style."""
    return [*batch.s_sty, *batch.s_tra], [*batch.y, *batch.y_tra]


def _equally(batch: Batch, pseudo: Pseudo) -> Float[np.ndarray, " rows"]:
    return np.ones(len(pseudo.texts))


def _dual_weight(method: Method, factor: float, step: int) -> float:
    return factor * method.dual_weight * min(1, max(step - method.freeze_steps, 0) / max(method.dual_ramp_steps, 1))
