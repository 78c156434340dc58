import jax
import numpy as np
import pytest

from data_pipeline.prepare import prepare_transfer
from data_pipeline.spec import DataSpec
from mpdl_jax.evaluation.judges import bert_style as bert_judge
from mpdl_jax.evaluation.judges import bert_training
from mpdl_jax.evaluation.judges.style import JudgeCorpus, svm_judge
from mpdl_jax.evaluation.metrics.build import judge_corpus
from mpdl_jax.models.pretrained import load_base_model
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Evaluation
from tests.tiny import WORDS, write_tiny_bert
from tests.toy import transfer_rows


def test_berts_logits_equal_transformers(hub, torch):
    from transformers import AutoTokenizer, BertForSequenceClassification

    folder, texts = (
        hub("google-bert/bert-base-cased"),
        ["Prithee, good sir, what o'clock is 't?", "Hi", "What time is it, Zoë?"],
    )
    bert, oracle = bert_training.load_bert(folder, ""), BertForSequenceClassification.from_pretrained(folder).eval()
    with torch.no_grad():
        oracle.classifier.weight.copy_(torch.tensor(np.asarray(bert.classifier.weight[...])))
        oracle.classifier.bias.zero_()
        expected = oracle(**AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose(
        bert_training.text_logits(jax.device_put(bert), bert_training.Encoder(folder), texts), expected, atol=1e-4
    )


def test_bert_is_fine_tuned_once_for_a_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(bert_judge, "LEARNING_RATE", 3e-3)
    s0, s1 = zip(*transfer_rows(), strict=True)
    corpus = JudgeCorpus((s0[8:] * 10, s1[8:] * 10), (s0[:8], s1[:8]))
    settings = Evaluation(bert_model=str(write_tiny_bert(tmp_path / "bert")), bert_max_sentences=700)
    about = bert_judge.bert_judge(corpus, settings).about
    assert (about["accuracy"], about["trained_on"], about["reduced"]) == (100, [350, 350], True)
    monkeypatch.delattr(bert_judge, "fine_tune")
    assert bert_judge.bert_judge(corpus, settings).about == about


def test_a_judge_from_10000_and_200_lines_is_balanced(toy_run):
    run, rng = RunFolder.open(toy_run), np.random.default_rng(0)

    def lines(count, words):
        return [" ".join(rng.choice(words, 4)) for _ in range(count)]

    corpus = JudgeCorpus(
        (lines(10_000, WORDS[:30]), lines(200, WORDS[8:38])), (lines(300, WORDS[:30]), lines(300, WORDS[8:38]))
    )
    about = svm_judge(corpus, run.tokenizer, run.embeddings()).about
    assert min(about["accuracy_s0"], about["accuracy_s1"]) > 65


def test_the_svms_accuracy_on_the_shakespeare_test_split(real_data_dir, hub):
    base = load_base_model(str(hub("distilgpt2")))
    corpus = judge_corpus(prepare_transfer(DataSpec(transfer="shakespeare"), base.tokenizer, real_data_dir))
    about = svm_judge(corpus, base.tokenizer, base.embeddings).about
    assert about["held_out"] == [1462, 1462]
    assert about["accuracy"] == pytest.approx(80.6, abs=0.5)
