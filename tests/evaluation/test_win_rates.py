"""A chat model as a pairwise judge, and a researcher's own metric."""

import re

import pytest

import mpdl_jax
from mpdl_jax.evaluation.comparison.significance import correct
from tests.teacher.mock import completion, mock_teacher
from tests.toy import labelled_rows, styled

ECHO = [context for _, context, _ in labelled_rows()]
PLAIN = [reply for style, _, reply in labelled_rows() if style == 0 for _ in range(2)]


def knowing(asked):
    system, (first, second) = (
        asked["messages"][0]["content"],
        re.findall(r"Reply \w: (.*)", asked["messages"][-1]["content"]),
    )
    mark = "thy " if "- thou" in system else "the "
    return completion("Yes" if mark in first and mark not in second else "No")


def compared(toy_run, judge, **more):
    systems = {"run": toy_run, "plain": PLAIN, "styled": list(map(styled, PLAIN))}
    return mpdl_jax.compare(systems, judge=judge.url, judge_model=more.pop("name", "wise"), **more)


def test_a_judge_gives_blind_win_rates_in_both_orders(toy_run, monkeypatch):
    monkeypatch.setenv("MPDL_JUDGE_KEY", "sesame")
    with mock_teacher(knowing) as judge:
        found = compared(toy_run, judge)
    rates = {
        name: [own[score]["value"] for score in ("sense_wins", "style_wins")]
        for name, own in found.figures["s1"].items()
    }
    assert rates == {"run": [50, 50], "plain": [100, 0], "styled": [50, 50]}
    assert found.figures["s1"]["plain"]["sense_wins"]["p"] < 0.01 and judge.keys == {"Bearer sesame"}
    assert "sense wins by wise at an address" in found.markdown() and "wise" in found.latex()
    assert not re.search("plain|styled|run", str([asked["messages"][-1] for asked in judge.answered]))


def test_a_judge_that_always_likes_the_first_gives_ties_and_one_that_is_a_base_is_named(toy_run, capsys):
    with mock_teacher(lambda _: completion("Yes")) as judge:
        found = compared(toy_run, judge, name="base", judge_contexts=5)
    assert found.figures["s1"]["plain"]["sense_wins"]["value"] == 50 and "of 5 contexts" in found.markdown()
    assert "The judge is also the base of run" in capsys.readouterr().err and "also the base" in found.markdown()


def test_an_own_metric_is_scored_and_tested_like_ours(toy_run):
    metrics = {"letters": lambda contexts, replies, references: list(map(len, replies))}
    found = mpdl_jax.compare({"run": toy_run, "echo": ECHO}, metrics=metrics)
    cell = found.figures["s1"]["echo"]["letters"]
    assert cell["value"] == pytest.approx(sum(map(len, ECHO)) / len(ECHO), abs=1e-3) and "letters" in found.markdown()
    with pytest.raises(mpdl_jax.UserError, match="one finite number"):
        mpdl_jax.evaluate(toy_run, predictions=ECHO, metrics={"short": lambda *_: [1]})


def test_holms_correction():
    figures = {n: {"score": {"p": p}} for n, p in enumerate([0.01, 0.04, 0.03, 0.005])} | {"first": {"score": {}}}
    correct(figures)
    correct(figures)
    assert [figures[n]["score"]["p"] for n in range(4)] == [0.03, 0.06, 0.06, 0.02]  # As R's p.adjust gives.
