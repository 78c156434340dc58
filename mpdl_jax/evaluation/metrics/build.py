"""The scorer, with its judges, for a run or for anyone's predictions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from data_pipeline.corpora import sources_of
from data_pipeline.errors import UserError
from data_pipeline.prepare import prepare, prepare_transfer
from data_pipeline.prepared import Corpora, PreparedData
from data_pipeline.spec import DataSpec
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.evaluation.judges.style import ByStyle, JudgeCorpus, svm_judge
from mpdl_jax.evaluation.metrics.scorer import Scorer
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.pretrained import load_architecture, load_base_model, load_tokenizer
from mpdl_jax.runs.folder import RunFolder, data_folder
from mpdl_jax.settings.config import Evaluation
from mpdl_jax.terminal import warn

MAX_IMBALANCE = 10  # Without transfer pairs, more S0 replies than this for each styled line add only time.
MAX_UNPAIRED_LINES = 50_000
RANDOM_LINES = 5000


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
    data_dir: Path,
) -> Scorer:
    corpus = judge_corpus(data)
    judges = {"svm": svm_judge(corpus, tokenizer, embeddings)}
    if settings.bert:
        from mpdl_jax.evaluation.judges.bert_style import bert_judge

        judges["bert"] = bert_judge(corpus, settings)
    lines = (
        data.whole.replies.texts(RANDOM_LINES),
        data.whole.style_text.texts(RANDOM_LINES),
    )
    return _with_relevance(Scorer(tokenizer, judges, lines), settings, data_dir)


def _with_relevance(scorer: Scorer, settings: Evaluation, data_dir: Path) -> Scorer:
    """Its corpora are not the run's own, so their absence must not cost the other scores."""
    if not settings.relevance:
        return scorer
    from mpdl_jax.evaluation.judges.relevance import relevance_judge

    try:
        return replace(scorer, relevance=relevance_judge(settings.relevance_model, data_dir))
    except UserError as error:
        warn(left_out := f"Relevance is left out, since its judge cannot be made. {' '.join(str(error).splitlines())}")
        return replace(scorer, left_out=left_out)


def scores_with_own_tokens(architecture: Architecture) -> bool:
    """The paper counts GPT-2's tokens. With any other base's, its BLEU and Distinct would be other measures."""
    return architecture.model_type == "gpt2"


def scorer_for_run(run: RunFolder, data: PreparedData, settings: Evaluation | None = None) -> Scorer:
    settings, data_dir = settings or run.config.evaluation, data_folder(run.config)
    if scores_with_own_tokens(run.architecture):
        return scorer_for(data, run.tokenizer, run.embeddings(), settings, data_dir)
    gpt2 = load_base_model(settings.gpt2)
    # Which rows are too long depends on the tokenizer, and the judges must not.
    whole = {"history": 0, "dialogue_size": None, "transfer_size": None, "clearest_pairs": None, "test": ()}
    if sources_of(run.config.data).get("text") != run.config.data.styled_dialogue:
        whole["styled_dialogue"] = ()
    data = prepare(run.config.data.model_copy(update=whole), gpt2.tokenizer, data_dir, run.config.seed)
    return scorer_for(data, gpt2.tokenizer, gpt2.embeddings, settings, data_dir)


def scorer_for_files(base_model: str | None, transfer: Sequence[str], data_dir: Path, settings: Evaluation) -> Scorer:
    """It has style judges only if it is given a transfer corpus."""
    if base_model is None or not scores_with_own_tokens(load_architecture(base_model)):
        base_model = settings.gpt2
    if not transfer:
        return _with_relevance(Scorer(load_tokenizer(base_model)), settings, data_dir)
    base = load_base_model(base_model)
    data = prepare_transfer(DataSpec(transfer=tuple(transfer)), base.tokenizer, data_dir)
    return scorer_for(data, base.tokenizer, base.embeddings, settings, data_dir)
