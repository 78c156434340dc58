"""--init-from, the best checkpoint, --step, and scoring from Python."""

import json
import shutil

import numpy as np
import pytest

import mpdl_jax
from mpdl_jax.runs.best import Best
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import RunFolder
from tests.toy import CONTEXTS, FREEZE_STEPS, STEPS, config_file, dialogue_rows, read_log, stored_arrays, write_rows


def test_init_from_takes_the_weights_and_begins_the_rest_anew(run_copy, toy, tmp_path, mpdl):
    given = config_file(tmp_path, toy, {"model.base": "not/needed", "training.learning_rate": 0.006})
    dialogue = write_rows(tmp_path / "new.tsv", dialogue_rows()[::2])
    command = ("train", given, "--init-from", "run", "--dialogue", dialogue, "--out", "new", "--no-eval", "--steps")
    assert f"at step {STEPS}" in mpdl(*command, 0).err
    old, new = stored_arrays(run_copy), stored_arrays(tmp_path / "new")
    assert all(np.array_equal(new[name], old[name]) for name in old if not name.startswith("optimizer"))
    assert new["optimizer.towers.count"] == 0
    assert "adapter_rank=0" in mpdl(*command, 0, "--out", "other", "--set", "model.adapter_rank=2", code=2).err
    first_loss = read_log(run_copy)[0]["loss"]
    shutil.rmtree(run_copy)
    mpdl(*command, 2)
    assert read_log(tmp_path / "new")[0]["loss"] < first_loss / 4
    assert "not a folder" in mpdl(*command, 2, "--out", "other", code=2).err


def test_the_best_checkpoint_outlives_rotation_and_resuming(run_copy, mpdl, monkeypatch):
    def train(steps):
        often = ("--set", "machine.validate_every=1", "--set", "machine.keep_checkpoints=1")
        mpdl("train", run_copy / "config.yaml", "--out", run_copy, "--no-eval", "--steps", steps, *often)
        return Checkpoints.of(run_copy).steps()

    losses = iter([0.3, 0.1, 0.2, 0.4, 0.5, 0.05])
    monkeypatch.setattr("mpdl_jax.training.validation.validation_losses", lambda *_: {"validation_dia": next(losses)})
    assert train(STEPS + 4) == [STEPS + 2, STEPS + 4]
    assert train(STEPS + 5) == [STEPS + 2, STEPS + 5]
    assert f"Step {STEPS + 2} is the best" in mpdl("export", run_copy, "out", "--step", "best").err
    assert f"for {STEPS + 2} steps" in (run_copy.parent / "out/README.md").read_text()
    assert train(STEPS + 6) == [STEPS + 6]


def test_a_step_of_the_freeze_is_the_best_only_until_the_dual_stage(toy_run):
    best = Best(RunFolder.open(toy_run), [])
    for step, loss, expected in ((1, 2.0, 1), (2, 1.0, 2), (3, np.nan, 2), (400, 5.0, 400), (401, 6.0, 400)):
        best.consider({"step": step, "validation_dia": loss})
        assert best.step == expected


def test_step_chooses_the_checkpoint_and_python_scores_as_the_command_does(run_copy, tmp_path, mpdl):
    (tmp_path / "in.txt").write_text("\n".join(CONTEXTS))
    earlier = mpdl("generate", run_copy, "--input", "in.txt", "--step", FREEZE_STEPS).out.splitlines()
    assert earlier == mpdl_jax.load(run_copy, FREEZE_STEPS).reply(CONTEXTS) != mpdl_jax.load(run_copy).reply(CONTEXTS)
    for wrong in ("7", "newest"):
        assert (
            f"{FREEZE_STEPS}, {STEPS}" in mpdl("generate", run_copy, "--input", "in.txt", "--step", wrong, code=2).err
        )
    printed = json.loads(mpdl("evaluate", run_copy, "--json", "--step", FREEZE_STEPS).out)
    assert printed["step"] == FREEZE_STEPS and printed == mpdl_jax.evaluate(run_copy, step=FREEZE_STEPS)
    with pytest.raises(mpdl_jax.UserError, match="fixed by training"):
        mpdl_jax.evaluate(run_copy, {"model.form": "routed"})
