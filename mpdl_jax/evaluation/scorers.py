"""The scorer, with its judges, for a run or for anyone's predictions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from data_pipeline.prepare import prepare_transfer
from data_pipeline.prepared import Corpora, PreparedData
from data_pipeline.spec import DataSpec
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.evaluation.judges import ByStyle, JudgeCorpus, svm_judge
from mpdl_jax.evaluation.scoring import Scorer
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.pretrained import load_architecture, load_base_model, load_tokenizer
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Evaluation

MAX_IMBALANCE = 10  # Without transfer pairs, more S0 replies than this for each styled line add only time.
MAX_UNPAIRED_LINES = 50_000
FLOOR_LINES = 5000


def judge_corpus(data: PreparedData) -> JudgeCorpus:
    def sides(corpora: Corpora) -> ByStyle:
        if len(data.whole.transfer_s0):
            return corpora.transfer_s0.texts(), corpora.transfer_s1.texts()
        styled = corpora.style_text.texts(MAX_UNPAIRED_LINES)
        return corpora.replies.texts(min(MAX_IMBALANCE * len(styled), MAX_UNPAIRED_LINES)), styled

    into_s0, into_s1 = data.rewrite_test
    tested = ([case.source for case in into_s1], [case.source for case in into_s0])
    return JudgeCorpus(sides(data.whole), tested if all(tested) else sides(data.validation))


def scorer_for(
    data: PreparedData,
    tokenizer: Tokenizer,
    embeddings: Float[np.ndarray, "vocabulary width"],
    settings: Evaluation,
) -> Scorer:
    corpus = judge_corpus(data)
    judges = {"svm": svm_judge(corpus, tokenizer, embeddings)}
    if settings.bert:
        from mpdl_jax.evaluation.bert_judge import bert_judge

        judges["bert"] = bert_judge(corpus, settings)
    lines = (
        data.whole.replies.texts(FLOOR_LINES),
        data.whole.style_text.texts(FLOOR_LINES),
    )
    return Scorer(tokenizer, judges, lines)


def scores_with_own_tokens(architecture: Architecture) -> bool:
    """The paper counts GPT-2's tokens. With any other base's, its BLEU and Distinct would be other measures."""
    return architecture.model_type == "gpt2"


def scorer_for_run(run: RunFolder, data: PreparedData, settings: Evaluation | None = None) -> Scorer:
    settings = settings or run.config.evaluation
    if scores_with_own_tokens(run.architecture):
        return scorer_for(data, run.tokenizer, run.embeddings(), settings)
    gpt2 = load_base_model(settings.gpt2)
    return scorer_for(data, gpt2.tokenizer, gpt2.embeddings, settings)


def scorer_for_files(base_model: str | None, transfer: Sequence[str], data_dir: Path, settings: Evaluation) -> Scorer:
    """It has judges only if it is given a transfer corpus."""
    if base_model is None or not scores_with_own_tokens(load_architecture(base_model)):
        base_model = settings.gpt2
    if not transfer:
        return Scorer(load_tokenizer(base_model))
    base = load_base_model(base_model)
    data = prepare_transfer(DataSpec(transfer=tuple(transfer)), base.tokenizer, data_dir)
    return scorer_for(data, base.tokenizer, base.embeddings, settings)
