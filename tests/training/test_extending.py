"""The worked example of docs/extending.md, taken from that page."""

import re
import runpy
from dataclasses import replace

import numpy as np
import pytest

import mpdl_jax
from mpdl_jax.evaluation.report import figures
from mpdl_jax.evaluation.report.page import _pseudo_tables
from mpdl_jax.method import X_TO_S, X_TO_Y, Chain, Discriminator, Pairs, Term, paper_algorithm
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import with_overrides
from tests import plain
from tests.toy import ROOT, assert_same_run, config_file, read_log
from tests.training.steps import NO_DROPOUT, trained


def test_the_worked_example_is_logged_plotted_and_resumed(toy, toy_run, tmp_path, mpdl, monkeypatch):
    (tmp_path / "mine.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[1]
    )
    mine, rows = runpy.run_path(str(tmp_path / "mine.py")), []
    settings = {"model.init_from": str(toy_run), "method.freeze_steps": 2, "training.steps": 6, "machine.out": "whole"}
    config = with_overrides(toy, settings | NO_DROPOUT | {"machine.validate_every": 0})
    whole = mpdl_jax.train(config, algorithm=mine["algorithm"](config), callbacks=[rows.append])
    assert rows == read_log(whole) and ["loss_self_training" in row for row in rows] == [False] * 2 + [True] * 4
    last = rows[-1]
    weights = {"dia": 1, "tra": 0.9, "dual_1": 0.7, "dual_2": 0.7, "self_training": 0.2, "entropy": 0.01}
    assert last["loss"] == pytest.approx(sum(weight * last[f"loss_{name}"] for name, weight in weights.items()))
    assert last["weight_y"] == 1 and 0 < last["weight_direct"] < 1

    trainer = trained(toy_run, NO_DROPOUT)
    batch, tower = trainer.batch(1), plain.PlainTower(trainer.learner.state.towers.forward, trainer.tokenizer.end_id)
    log_probs = np.concatenate([tower.log_probs(x, y, plain.REPLY_S0) for x, y in zip(batch.x, batch.y, strict=True)])
    assert rows[0]["loss_entropy"] == pytest.approx((np.exp(log_probs) * log_probs).sum(1).mean(), rel=1e-4)

    command, curves, draw = ("train", config_file(tmp_path, config), "--out", "parts"), [], figures._curve
    assert mpdl(*command, "--extend", "mine.py", "--steps", 4, "--no-eval").out.startswith("1 -")
    assert "algorithm was a script's own" in mpdl(*command, code=2).err
    monkeypatch.setattr(
        figures, "_curve", lambda axes, log, key, *rest: curves.append(key) or draw(axes, log, key, *rest)
    )
    mpdl(*command, "--extend", "mine.py")
    assert_same_run(tmp_path / "parts", whole, mine["algorithm"](config).discriminators)
    assert {"loss_self_training", "loss_entropy", "weight_direct"} <= set(curves)
    assert "The chain direct" in [table.title for table in _pseudo_tables(RunFolder.open(tmp_path / "parts"), 10**6)]
    assert mpdl_jax.load(whole).reply(["what red cat"], rerank=2) != [""]

    changed = mine["algorithm"](config)
    changed.terms["entropy"] = replace(changed.terms["entropy"], weight=0.5)
    with pytest.raises(mpdl_jax.UserError, match=r"term entropy was of weight 0.01, and is now of weight 0.5"):
        mpdl_jax.train(config, algorithm=changed)


def test_a_callback_that_fails_loses_no_training(toy, tmp_path):
    def callback(metrics):
        if metrics["step"] == 3:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        mpdl_jax.train(with_overrides(toy, {"machine.out": str(tmp_path)}), callbacks=[callback])
    assert Checkpoints.of(tmp_path).steps() == [len(read_log(tmp_path))] and len(read_log(tmp_path)) < 9


@pytest.mark.parametrize(
    ("kind", "name", "piece", "message"),
    [
        ("terms", "my term", Term(list), "cannot name"),
        ("terms", "dia", Term(list, chains=("z",)), "reads the chain 'z'"),
        ("terms", "dia", Term(lambda batch, _: Pairs(X_TO_Y, batch.x, batch.y)), "list of Pairs"),
        ("terms", "dia", Term(lambda batch, _: [Pairs(X_TO_Y, batch.x, batch.y[1:])]), "as many sources"),
        ("terms", "dia", Term(lambda *_: [Pairs(X_TO_Y, ["a"], ["b"])]), "token ids"),
        ("chains", "y", Chain("contexts", (X_TO_S,)), "x_fresh"),
        ("chains", "y", Chain("x", X_TO_S), "tuple of mappings"),
        ("chains", "y", Chain("x", (X_TO_S,), "nobody"), "context, style"),
        ("chains", "y", Chain("x", (X_TO_S,), lambda *_: [1.0]), "7 finite numbers"),
        ("discriminators", "style", Discriminator(list, network=list), "another name"),
        ("discriminators", "style", Discriminator(lambda batch, _: (batch.x, batch.y), batches=1), "Raise its"),
    ],
    ids=range(11),
)
def test_a_piece_that_does_not_fit_is_named(toy, tmp_path, kind, name, piece, message):
    config = with_overrides(toy, {"method.freeze_steps": 0, "training.steps": 1, "machine.out": str(tmp_path)})
    algorithm = paper_algorithm(config)
    getattr(algorithm, kind)[name] = piece
    with pytest.raises(mpdl_jax.UserError, match=message):
        mpdl_jax.train(config, algorithm=algorithm)
