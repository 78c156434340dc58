"""Fine-tunes BERT to tell the two styles apart."""

import numpy as np

from mpdl_jax.evaluation.judges.bert_training import (
    Encoder,
    Recipe,
    fine_tune,
    load_bert,
    text_logits,
    weights_checksum,
    with_arrays,
)
from mpdl_jax.evaluation.judges.style import Judge, JudgeCorpus, at_most, cached, examined
from mpdl_jax.models.pretrained import locate_model
from mpdl_jax.settings.config import Evaluation
from mpdl_jax.terminal import err

OPTION = "--set evaluation.bert_model"
LEARNING_RATE = 3e-5


def bert_judge(corpus: JudgeCorpus, settings: Evaluation) -> Judge:
    folder, epochs = locate_model(settings.bert_model, option=OPTION), settings.bert_epochs
    encoder, pretrained, available = Encoder(folder), load_bert(folder, OPTION), sum(map(len, corpus.train))
    if (most := settings.bert_max_sentences) and most < available:
        corpus = corpus._replace(
            train=(at_most(corpus.train[0], -(-most // 2)), at_most(corpus.train[1], -(-most // 2)))
        )
    texts, labels = [*corpus.train[0], *corpus.train[1]], np.repeat([0, 1], [len(side) for side in corpus.train])

    def train() -> dict[str, np.ndarray]:
        err.print(
            f"Fine-tuning the BERT judge ({len(texts):,} sentences, epochs: {epochs}). It is kept for this corpus."
        )
        return fine_tune(pretrained, encoder, texts, labels, Recipe(LEARNING_RATE, epochs))

    bert = with_arrays(pretrained, cached(["bert", corpus.train, epochs, weights_checksum(folder)], train))
    classify = lambda texts: text_logits(bert, encoder, texts).argmax(1) == 1  # noqa: E731
    reduced = len(texts) < available or epochs < Evaluation().bert_epochs
    return examined(classify, corpus, model=settings.bert_model, epochs=epochs, reduced=reduced)
