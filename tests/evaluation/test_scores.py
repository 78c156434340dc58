import json
import shutil

import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, corpus_bleu, sentence_bleu

from data_pipeline.errors import UserError
from mpdl_jax.evaluation.judges.style import Judge
from mpdl_jax.evaluation.metrics import functions as metrics
from mpdl_jax.evaluation.metrics.scorer import Scorer
from mpdl_jax.evaluation.predictions import Row, as_scored, clean_up, group, read_predictions, write_predictions
from mpdl_jax.models.pretrained import load_tokenizer
from mpdl_jax.runs.folder import RunFolder
from tests.toy import CONTEXTS, everyday_replies, labelled_rows, styled

IDS = st.lists(st.integers(0, 4), max_size=7)
SMOOTH = SmoothingFunction().method1


@pytest.fixture(scope="module")
def scorer(toy_run):
    judge = Judge(lambda texts: np.array(["thou" in text for text in texts]), {})
    return Scorer(RunFolder.open(toy_run).tokenizer, {"svm": judge, "bert": judge})


def rows_for(reply):
    """One reference for some contexts, and two for others."""
    references = [
        [styled(text) for text in everyday_replies(context)[: 1 + n % 2]] for n, context in enumerate(CONTEXTS)
    ]
    return [
        Row(context, ([], group), ([], [reply(context, group)]))
        for context, group in zip(CONTEXTS, references, strict=True)
    ]


@settings(max_examples=300)
@given(st.lists(st.tuples(IDS, st.lists(IDS.filter(bool), min_size=1, max_size=3)), min_size=1, max_size=5))
def test_bleu_equals_nltk(rows):
    replies, references = zip(*rows, strict=True)
    ours = metrics.References(references)
    for order, weights in ((1, [1, 0, 0, 0]), (2, [0, 1, 0, 0])):
        assert ours.bleu(replies, order)(np.ones((1, len(rows))))[0] == pytest.approx(
            100 * corpus_bleu(references, replies, weights, SMOOTH)
        )
    assert ours.sentence_bleu1(replies) == pytest.approx(
        [100 * sentence_bleu(group, reply, [1, 0, 0, 0], SMOOTH) for reply, group in rows]
    )


def test_the_reference_values_on_sdgc(real_data_dir, hub, monkeypatch):
    """They are NLTK's on the file as it is written, where six contexts have spaces that our readers remove."""
    monkeypatch.setattr("mpdl_jax.evaluation.predictions.restore", str)
    records = [line.split("\t") for line in (real_data_dir / "sdgc/SDGC_1000_test.txt").read_text().splitlines()]
    rows = group(
        Row(c, ([r] * (s == "0"), [r] * (s == "1")), ([c] * (s == "0"), [c] * (s == "1"))) for s, c, r in records
    )
    scores = Scorer(load_tokenizer(str(hub("distilgpt2")))).scores(rows)
    found = [
        [*(scores[key][name] for name in ("bleu1", "bleu2", "distinct")), scores["floors"][key]["human"]["distinct"]]
        for key in ("s0", "s1")
    ]
    np.testing.assert_allclose(found, [[19.815, 5.051, 57.060, 60.148], [13.851, 1.965, 57.060, 65.779]], atol=0.01)


def test_floors_cannot_fool_the_added_scores(scorer):
    constant, echo, perfect = (
        scorer.scores(rows_for(reply))["s1"]
        for reply in (lambda *_: "thou see thy red sun", lambda context, _: context.upper(), lambda _, group: group[-1])
    )
    assert (constant["bleu1_lift"], echo["copy_rate"], perfect["copy_rate"]) == (0, 100, 0)
    assert constant["bleu1"] > 40
    assert (perfect["bleu1"], perfect["sacrebleu"], perfect["j"], echo["j"]) == (100, 100, 100, 0)
    assert perfect["bleu1_lift"] > 20


def test_sacrebleu_equals_the_library(scorer):
    rows = rows_for(lambda _, group: group[0].replace("red", "blue") + " aye")
    references = [[row.references[1][n] if n < len(row.references[1]) else None for row in rows] for n in (0, 1)]
    scores = scorer.scores(rows)
    assert scores["s1"]["sacrebleu"] == pytest.approx(
        sacrebleu.corpus_bleu([row.predictions[1][0] for row in rows], references).score, abs=1e-3
    )
    assert "nrefs:var" in scores["sacrebleu_signature"]["s1"]
    assert all(low <= scores["s1"][name] <= high for name, (low, high) in scores["intervals"]["s1"].items())


def test_empty_predictions_score_zero(scorer):
    assert set(scorer.scores(rows_for(lambda *_: ""))["s1"].values()) == {0}


def test_several_predictions_are_scored_by_position_and_averaged(scorer):
    good, bad = rows_for(lambda _, group: group[0]), rows_for(lambda *_: "no cat")
    both = [
        row._replace(predictions=([], row.predictions[1] + other.predictions[1]))
        for row, other in zip(good, bad, strict=True)
    ]
    each = [scorer.scores(rows)["s1"] for rows in (good, bad)]
    assert scorer.scores(both)["s1"] == pytest.approx(
        {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}, abs=1e-3
    )


def test_fewer_predictions_than_references_is_an_error(tmp_path):
    rows = rows_for(lambda *_: "no")
    rows[4].predictions[1].clear()
    write_predictions(tmp_path / "p.jsonl", rows)
    with pytest.raises(UserError, match="line 5: a reference without"):
        read_predictions(tmp_path / "p.jsonl")


def test_the_clean_up_is_srjts():
    assert clean_up("I do not , ca n't . it 's a ' b") == "I don't, can't. it's a'b"


@given(
    st.lists(st.sampled_from([" ", " ", *"a.,'\"(", "do not", "n't", "&amp;", "#39;", "\n"]), max_size=12).map("".join)
)
def test_text_that_was_cleaned_once_scores_the_same_again(text):
    assert as_scored(as_scored(text)) == as_scored(text)


def test_a_runs_predictions_score_the_same_as_a_file(run_copy, toy, tmp_path, mpdl):
    scores = json.loads(mpdl("evaluate", run_copy, "--json").out)
    assert scores == json.loads((run_copy / "scores.json").read_text())
    assert (
        scores["s1"]["svm"] > 90 and scores["rewrite"]["s1"]["bleu"] > 90 > scores["rewrite"]["s1"]["bleu_of_copying"]
    )
    assert scores["reference_perplexity"]["s1"] < 2 and not scores["published"]
    options = (
        "--base-model",
        toy.model.base,
        "--transfer",
        *toy.data.transfer,
        "--set",
        "evaluation.bert=false",
        "--json",
    )
    lines = tmp_path / "lines.txt"
    rows = {row.context: row for row in read_predictions(run_copy / "replies.jsonl")}
    lines.write_text("".join(f"{rows[context].predictions[style][0]}\n" for style, context, _ in labelled_rows()))
    for given_as in (
        ("--predictions", shutil.copy(run_copy / "predictions.jsonl", tmp_path), *options),
        ("--predictions", lines, "--test", *toy.data.test, *options),
        (run_copy, "--predictions", shutil.copy(run_copy / "replies.jsonl", tmp_path), "--json"),
    ):
        alone = json.loads(mpdl("evaluate", *given_as).out)
        assert (alone["s0"], alone["s1"], alone["intervals"]) == (scores["s0"], scores["s1"], scores["intervals"])
    assert alone["floors"] == scores["floors"]
    assert "difference" in mpdl("compare", run_copy, run_copy / "predictions.jsonl").out
