"""The scorer, with its judges, for a run or for anyone's predictions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from data_pipeline.prepare import prepare_transfer
from data_pipeline.prepared import Corpora, PreparedData, Sentences
from data_pipeline.spec import DataSpec
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.evaluation.judges import ByStyle, JudgeCorpus, svm_judge
from mpdl_jax.evaluation.scoring import Scorer
from mpdl_jax.models.pretrained import load_base_model, load_tokenizer
from mpdl_jax.settings.config import Evaluation

MAX_IMBALANCE = 10  # Without transfer pairs, more S0 replies than this for each styled line add only time.
MAX_UNPAIRED_LINES = 50_000
FLOOR_LINES = 5000


def texts_of(sentences: Sentences, tokenizer: Tokenizer, most: int | None = None) -> list[str]:
    rows = np.sort(np.random.default_rng(0).permutation(len(sentences))[:most])
    return tokenizer.decode(sentences.take(rows))


def judge_corpus(data: PreparedData, tokenizer: Tokenizer) -> JudgeCorpus:
    def sides(corpora: Corpora) -> ByStyle:
        if len(data.whole.transfer_s0):
            return texts_of(corpora.transfer_s0, tokenizer), texts_of(corpora.transfer_s1, tokenizer)
        styled = texts_of(corpora.style_text, tokenizer, MAX_UNPAIRED_LINES)
        return texts_of(corpora.replies, tokenizer, min(MAX_IMBALANCE * len(styled), MAX_UNPAIRED_LINES)), styled

    into_s0, into_s1 = data.rewrite_test
    tested = ([case.source for case in into_s1], [case.source for case in into_s0])
    return JudgeCorpus(sides(data.whole), tested if all(tested) else sides(data.validation))


def scorer_for(
    data: PreparedData,
    tokenizer: Tokenizer,
    embeddings: Float[np.ndarray, "vocabulary width"],
    settings: Evaluation,
) -> Scorer:
    corpus = judge_corpus(data, tokenizer)
    judges = {"svm": svm_judge(corpus, tokenizer, embeddings)}
    if settings.bert:
        from mpdl_jax.evaluation.bert_judge import bert_judge

        judges["bert"] = bert_judge(corpus, settings)
    lines = (
        texts_of(data.whole.replies, tokenizer, FLOOR_LINES),
        texts_of(data.whole.style_text, tokenizer, FLOOR_LINES),
    )
    return Scorer(tokenizer, judges, lines)


def scorer_for_files(base_model: str, transfer: Sequence[str], data_dir: Path, settings: Evaluation) -> Scorer:
    """It has judges only if it is given a transfer corpus."""
    if not transfer:
        return Scorer(load_tokenizer(base_model))
    base = load_base_model(base_model)
    data = prepare_transfer(DataSpec(transfer=tuple(transfer)), base.tokenizer, data_dir)
    return scorer_for(data, base.tokenizer, base.tensors["wte.weight"], settings)
