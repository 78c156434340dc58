import json
from collections import Counter
from random import Random

import jax
import numpy as np
import pytest
import yaml

import mpdl_jax
from data_pipeline.corpora import FILES
from mpdl_jax.evaluation.judges import bert_training, relevance_examples
from mpdl_jax.evaluation.judges import relevance as relevance_judge
from mpdl_jax.evaluation.judges.restyling import archaic
from mpdl_jax.evaluation.metrics.scorer import TRIVIAL_BASELINES
from mpdl_jax.runs.results import Result
from tests.tiny import WORDS, write_tiny_bert


@pytest.fixture(scope="module")
def small(made_once):
    """A tiny BERT, and corpora of its words in the real ones' layout."""

    def make(folder):
        write_tiny_bert(folder / "bert")
        rng = Random(0)

        def lines(count, end=""):
            return [" ".join(rng.sample(WORDS, 6)) + end * (number % 2) for number in range(count)]

        for name in ("commonsense_dialogues", "shakespeare"):
            (folder / name).mkdir()
        for name in ("valid", "test"):
            talk = {str(number): {"turns": lines(6)} for number in range(20)}
            (folder / "commonsense_dialogues" / f"{name}.json").write_text(json.dumps(talk))
        for name in FILES["shakespeare"]["transfer"]:
            (folder / name).write_text("\n".join(lines(60, "?")))

    return made_once("relevance", make)


def test_next_sentence_logits_equal_transformers(hub, torch):
    from transformers import AutoTokenizer, BertForNextSentencePrediction

    folder = hub("google-bert/bert-base-uncased")
    pairs = [("How are you?", "Passing well, good sir."), ("My dog died.", "Hi"), ("Zoë " * 200, "Who is she?")]
    tokens = AutoTokenizer.from_pretrained(folder, truncation_side="left")(
        *map(list, zip(*pairs, strict=True)), padding=True, truncation="only_first", max_length=128, return_tensors="pt"
    )
    with torch.no_grad():
        expected = BertForNextSentencePrediction.from_pretrained(folder).eval()(**tokens).logits
    bert = jax.device_put(bert_training.load_bert(folder, "", head="cls.seq_relationship"))
    np.testing.assert_allclose(
        bert_training.text_logits(bert, bert_training.Encoder(folder), pairs), expected, atol=1e-3
    )


def test_its_examples_are_balanced_and_come_from_nothing_that_is_trained_on_or_scored(real_data_dir):
    corpora = relevance_examples.read_corpora(real_data_dir)
    taught, held_out = (relevance_examples.examples(corpora, 2000, held) for held in (False, True))
    kinds = Counter(example.kind for example in taught)
    assert set(kinds) == {"real", *relevance_examples.MISTAKES}
    assert kinds["real"] == len(taught) // 2
    real = [{example[:2] for example in part if example.kind == "real"} for part in (taught, held_out)]
    assert not real[0] & real[1]
    styled = Counter(example.kind == "real" for example in taught if "thou" in example.reply.lower().split())
    assert 0.7 < styled[True] / styled[False] < 1.4  # So that style says nothing about the label.
    assert len(corpora.play_lines) == 1218  # The validation split.


def test_restyling_changes_whole_words_only():
    assert "art thou young" in archaic("Are you young and youthful?", Random(0))


def test_a_run_gains_relevance_with_intervals_and_floors(run_copy, small, mpdl, monkeypatch):
    judge = ("--set", "evaluation.relevance=true", "--set", f"evaluation.relevance_model={small / 'bert'}")
    scores = json.loads(mpdl("evaluate", run_copy, *judge, "--data-dir", small, "--json").out)
    monkeypatch.delattr(relevance_judge, "fine_tune")  # From here on it comes from the cache.
    rows = [json.loads(line) for line in (run_copy / "predictions.jsonl").read_text().splitlines()]
    judged = relevance_judge.relevance_judge(str(small / "bert"), small)
    contexts, most = [row["post"] for row in rows], max(len(row["pred_style1"]) for row in rows)
    replies = [[row["pred_style1"][n % len(row["pred_style1"])] for row in rows] for n in range(most)]
    assert scores["s1"]["relevance"] == pytest.approx(np.mean([judged(contexts, each) for each in replies]), abs=1e-2)
    assert scores["floors"]["s1"]["echo"]["relevance"] == pytest.approx(judged(contexts, contexts).mean(), abs=1e-2)
    for style in ("s0", "s1"):
        low, high = scores["intervals"][style]["relevance"]
        assert low <= scores[style]["relevance"] <= high
        assert [name for name, baseline in scores["floors"][style].items() if "relevance" in baseline] == list(
            TRIVIAL_BASELINES
        )
    assert "shuffled words" in (run_copy / "report.html").read_text()
    compared = mpdl("compare", run_copy, run_copy / "replies.jsonl", *judge, "--data-dir", small, "--json").out
    values = [system["relevance"]["value"] for system in json.loads(compared)["s1"].values()]
    assert values == pytest.approx([scores["s1"]["relevance"]] * 2, abs=1e-2)
    assert judged(["a"], [" "]).tolist() == [0]


def test_without_its_corpora_the_other_scores_are_kept_and_the_run_says_so(run_copy, mpdl):
    before = Result.open(run_copy).scores
    shown = mpdl("evaluate", run_copy, "--set", "evaluation.relevance=true")
    after = Result.open(run_copy).scores
    assert after["s1"] == before["s1"]
    for text in (shown.out, shown.err, after["left_out"], (run_copy / "report.html").read_text()):
        assert "Relevance is left out" in text


def test_a_run_from_before_the_judge_is_still_current(run_copy):
    for name, read, write in (("config.yaml", yaml.safe_load, yaml.safe_dump), ("scores.json", json.loads, json.dumps)):
        stored = read((run_copy / name).read_text())
        del stored["evaluation"]["relevance"], stored["evaluation"]["relevance_model"]
        (run_copy / name).write_text(write(stored))
    assert not mpdl_jax.load(run_copy).config.evaluation.relevance
    assert Result.open(run_copy).differences() == []


def test_the_python_call_finds_its_corpora_and_checks_its_arguments(small, monkeypatch):
    monkeypatch.setattr(relevance_judge, "locate_model", lambda name, option: small / "bert")
    with pytest.raises(mpdl_jax.UserError, match="commonsense_dialogues"):
        mpdl_jax.relevance(["a"], ["b"])
    monkeypatch.setenv("MPDL_DATA_DIR", str(small))
    found = mpdl_jax.relevance(WORDS[:3], WORDS[3:6])
    assert [type(score) for score in found] == [float] * 3
    assert found == pytest.approx(relevance_judge.relevance_judge("", small)(WORDS[:3], WORDS[3:6]).tolist())
    for contexts, replies, cause in (
        (["a"], [], "1 contexts and 0"),
        ("a", "b", "two lists"),
        ([1], ["b"], "two lists"),
    ):
        with pytest.raises(mpdl_jax.UserError, match=cause):
            mpdl_jax.relevance(contexts, replies)
