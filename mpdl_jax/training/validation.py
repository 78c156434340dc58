"""Loss on held-out pairs, and a few replies to read."""

from collections import defaultdict

import jax
import numpy as np

from data_pipeline.batches import add_noise, randomness
from data_pipeline.prepared import Corpora, Sentences
from data_pipeline.tokenizer import Tokenizer, Tokens
from mpdl_jax.decoding.text import Text, as_sentences
from mpdl_jax.method.mappings import S_TO_Y, X_TO_S, X_TO_Y, Y_TO_S, Y_TO_X, Mapping
from mpdl_jax.method.pieces import Pairs
from mpdl_jax.runs.tracker import SampleReply
from mpdl_jax.settings.config import Config
from mpdl_jax.training.learner import DeviceLearner
from mpdl_jax.training.train_step import Trainer

SHOWN_CONTEXTS = 3


def validate(trainer: Trainer, step: int) -> tuple[dict[str, float], list[SampleReply]]:
    """Each loss as its mean over the target styles that have it, and some replies."""
    losses, replies = defaultdict(list), list[SampleReply]()
    for style in trainer.each_style():
        for name, loss in validation_losses(trainer.learner, trainer.tokenizer, style.data.validation).items():
            losses[name].append(loss)
        replies += sample_replies(trainer.learner, trainer.tokenizer, style.data.validation, step)
    return {name: float(np.mean(each)) for name, each in losses.items()}, replies


def validation_losses(learner: DeviceLearner, tokenizer: Tokenizer, held_out: Corpora) -> dict[str, float]:
    losses, every = {}, Sentences.every
    if x := every(held_out.contexts):
        y, whole = every(held_out.replies), held_out.conversations(np.arange(len(x)), tokenizer, learner.config.data)
        losses["dia"] = [Pairs(X_TO_Y, whole, y), Pairs(Y_TO_X, y, x)]
    if learner.config.method.transfer != "none" and (y := every(held_out.transfer_s0)):
        s = every(held_out.transfer_s1)
        losses["tra"] = [Pairs(Y_TO_S, y, s), Pairs(S_TO_Y, s, y)]
    if s := every(held_out.style_text) if _lacks_styled_pairs(learner.config) else []:
        losses["style"] = _styled(
            learner.config, tokenizer, x, s, [every(side) for side in held_out.styled_pairs or ()]
        )
    return {f"validation_{name}": loss for name, loss in learner.measure(losses).items()}


def _lacks_styled_pairs(config: Config) -> bool:
    """Then no other validation loss has a word of the style. A speaker's pairs are validated in any case."""
    return not config.data.transfer or config.data.speaker is not None


def _styled(
    config: Config, tokenizer: Tokenizer, x: list[Tokens], s: list[Tokens], real: list[list[Tokens]]
) -> list[Pairs]:
    """Held-out lines as the styled mapping's targets. The sources are the same at every step, so the steps compare."""
    if config.method.dual == "none" or not (x or real):  # A pipeline's style is all in its rewriter.
        rng = randomness(0, "validation")
        return [Pairs(Y_TO_S, [add_noise(line, tokenizer.word_starts, rng) for line in s], s)]
    return [Pairs(X_TO_S, real[0], real[1])] if real else [Pairs(X_TO_S, [x[row % len(x)] for row in range(len(s))], s)]


def sample_replies(learner: DeviceLearner, tokenizer: Tokenizer, held_out: Corpora, step: int) -> list[SampleReply]:
    """Decoded with the chains' settings and shapes."""
    config = learner.config
    count = min(SHOWN_CONTEXTS, len(held_out.contexts), config.training.batch_size)
    contexts = held_out.contexts.take(np.arange(count) * (len(held_out.contexts) // max(count, 1)))
    sources = learner.decoder.put(contexts, config.training.batch_size)

    def decode(mapping: Mapping, texts: Text) -> Text:
        # Where the chains' passes share a loop, an empty partner spares compiling another one.
        other = (X_TO_Y if mapping == Y_TO_S else Y_TO_S, learner.decoder.put([], config.training.batch_size), "")
        return learner.decode([(mapping, texts, "sample"), *([other] if learner.decoder.together else [])], step)[0]

    everyday = decode(X_TO_Y, sources)
    styled = decode(Y_TO_S, everyday) if config.method.dual == "none" else decode(X_TO_S, sources)
    replies = [
        tokenizer.decode(as_sentences(jax.device_get(learner.programs.gather(text)))) for text in (everyday, styled)
    ]
    return [
        (context, name, texts[row])
        for row, context in enumerate(tokenizer.decode(contexts))
        for name, texts in zip(config.data.styles, replies, strict=True)
    ]
