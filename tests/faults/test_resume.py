import json
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import mpdl_jax
from mpdl_jax.runs import saving
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import with_overrides
from tests.accidents import flip_a_bit, go_on, steps_saved
from tests.faults.kill_and_resume import kill_and_resume
from tests.toy import (
    FREEZE_STEPS,
    NO_BYTECODE,
    STEPS,
    assert_same_run,
    config_file,
    finish,
    losses,
    read_log,
    start,
    stored_arrays,
    wait_until,
    write_rows,
)

FOREVER = 10**6


def test_a_run_killed_in_either_stage_and_in_a_save_ends_bit_identical(toy, tmp_path):
    assert kill_and_resume(tmp_path, toy, 3).keys() == {"in the freeze stage", "in a save", "in the dual stage"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits_and_a_second_process_is_refused(run_copy, mpdl, number):
    process = start(*go_on(run_copy, "--steps", FOREVER))
    wait_until(lambda: len(read_log(run_copy)) > STEPS + 2, process)
    assert "Another process" in mpdl(*go_on(run_copy), code=2).err
    process.send_signal(number)
    _, errors = finish(process, 128 + number, timeout=30)
    assert steps_saved(run_copy)[-1] == len(read_log(run_copy))
    assert "Traceback" not in errors and not (run_copy / "scores.json").exists()


def test_saves_happen_by_elapsed_time_and_machine_settings_are_kept(run_copy, toy, mpdl):
    mpdl(
        *go_on(
            run_copy,
            "--steps",
            STEPS + 3,
            "--set",
            "machine.save_minutes=0.00000001",
            "--set",
            "machine.keep_checkpoints=3",
            "--set",
            "machine.keep_best=false",
        )
    )
    assert steps_saved(run_copy) == [STEPS + 1, STEPS + 2, STEPS + 3]
    bare = mpdl_jax.Config(**toy.model_dump(exclude={"machine"}))
    mpdl_jax.train(with_overrides(bare, {"machine.out": str(run_copy), "training.steps": STEPS + 4}))
    assert RunFolder.open(run_copy).config.machine.keep_checkpoints == 3


def test_the_loss_scale_carries_over(toy, tmp_path):
    def train(name, steps):
        settings = {"machine.compute_type": "float16", "machine.validate_every": 0, "method.transfer_weight": 300.0}
        return mpdl_jax.train(
            with_overrides(toy, settings | {"training.steps": steps, "machine.out": str(tmp_path / name)})
        )

    train("resumed", 3)
    assert_same_run(train("resumed", 14), train("whole", 14))
    assert read_log(tmp_path / "whole")[0]["skipped"] and "skipped" not in read_log(tmp_path / "whole")[-1]
    assert stored_arrays(tmp_path / "whole")["optimizer.loss_scale"] < 2**14


@pytest.mark.parametrize("damage", [flip_a_bit, shutil.rmtree])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(run_copy, tmp_path, mpdl, damage):
    mpdl(*go_on(run_copy, "--steps", STEPS + 5))
    whole = shutil.copytree(run_copy, tmp_path / "whole")
    damage(run_copy / f"checkpoints/{STEPS + 5}/backward")
    errors = mpdl(*go_on(run_copy)).err
    assert "is damaged" in errors and f"Resuming after step {STEPS}" in errors
    assert_same_run(run_copy, whole)


def test_with_no_whole_checkpoint_nothing_is_written_over(run_copy, mpdl):
    for step in steps_saved(run_copy):
        flip_a_bit(run_copy / f"checkpoints/{step}/forward")
    assert "is damaged" in mpdl(*go_on(run_copy), code=2).err
    assert len(read_log(run_copy)) == STEPS


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_write_that_fails_leaves_the_last_good_checkpoint(run_copy, toy_run):
    """The kernel refuses large files here, as a full disk would."""
    for large in ("metrics.jsonl", "pseudo.jsonl", "report.html"):
        (run_copy / large).unlink()
    shutil.rmtree(run_copy / "figures")
    process = start(*go_on(run_copy, "--steps", STEPS + 1), env=NO_BYTECODE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (40_000, 40_000))
    _, errors = finish(process, 2)
    assert "Cannot save step" in errors and "Free some disk space" in errors and "Traceback" not in errors
    assert steps_saved(run_copy) == [FREEZE_STEPS, STEPS]
    np.testing.assert_equal(stored_arrays(run_copy), stored_arrays(toy_run))


FAILING_SAVES = """
import pathlib, resource, sys, time
import jax.numpy as jnp
from data_pipeline.errors import UserError
from mpdl_jax.runs.saving import Saver

arrays = {str(number): jnp.arange(2000.0 * (1 + number % 8)) for number in range(40)}
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
for attempt in range(8):
    try:
        saver = Saver(pathlib.Path(sys.argv[1], str(attempt)), keep=1)
        saver.save(1, {"forward": arrays})
        saver.wait()
    except UserError:
        print("refused")
    time.sleep(0.1)
"""


def test_writes_still_under_way_when_one_fails_print_no_traceback(tmp_path):
    done = subprocess.run([sys.executable, "-c", FAILING_SAVES, tmp_path], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["refused"] * 8
    assert "Traceback" not in done.stderr


def test_a_background_save_that_fails_is_noticed_and_deletes_nothing(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    saver, items = saving.Saver(tmp_path, keep=1), {"forward": {"weight": np.ones(3)}}
    saver.save(1, items)
    saver.wait()
    monkeypatch.setattr(saving, "checksums", full_disk)
    for step in range(2, 6):
        saver.save(step, items)
        with pytest.raises(mpdl_jax.UserError, match="No space left"):
            for _ in range(10**8):
                saver.check()
        assert Checkpoints(tmp_path).newest_whole(["forward"]) == 1


def test_space_is_checked_before_training(toy, tmp_path, mpdl, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert "1 MB free" in mpdl("train", config_file(tmp_path, toy), code=2).err
    assert not read_log(tmp_path / "runs/toy")


def test_a_streak_of_updates_that_are_not_finite_stops_without_saving(run_copy, toy_run, mpdl):
    config = (run_copy / "config.yaml").read_text()
    (run_copy / "config.yaml").write_text(config.replace("transfer_weight: 0.9", "transfer_weight: 3.0e+38"))
    errors = mpdl(*go_on(run_copy, "--steps", FOREVER, "--save-every", 1), code=2).err
    assert "update was skipped" in errors and "16 updates in a row" in errors
    skipped = read_log(run_copy)[STEPS:]
    assert len(skipped) == 16 and all(
        row["skipped"] and row["gradient_norm"] is None and row["loss_dia"] < 3 for row in skipped
    )
    np.testing.assert_equal(stored_arrays(run_copy), stored_arrays(toy_run))


def test_another_experiment_is_refused_by_its_difference_but_files_may_move(run_copy, toy, tmp_path, mpdl):
    assert "seed was 0, and is now 1" in mpdl(*go_on(run_copy, "--seed", 1), code=2).err
    assert "training.steps was" in mpdl(*go_on(run_copy, "--steps", 5), code=2).err
    assert (
        "dialogue has another checksum"
        in mpdl(*go_on(run_copy, "--dialogue", write_rows(tmp_path / "new.tsv", [("a", "b")])), code=2).err
    )
    moved = (
        "--dialogue",
        shutil.copy(*toy.data.dialogue, tmp_path),
        "--base-model",
        shutil.copytree(toy.model.base, tmp_path / "base"),
    )
    assert "already complete" in mpdl(*go_on(run_copy, *moved)).err


def test_a_folder_that_is_not_a_run_is_never_written_over(toy, tmp_path, mpdl):
    given = config_file(tmp_path / "mine", toy)
    assert "is not a run" in mpdl("train", given, "--out", "mine", code=2).err
    assert list((tmp_path / "mine").iterdir()) == [given]


@pytest.mark.parametrize("broken", ["evaluate.answer", "report.page._draw"])
def test_a_failure_in_evaluation_or_the_report_loses_no_training(run_copy, mpdl, monkeypatch, broken):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(f"mpdl_jax.evaluation.{broken}", lambda *_: 1 / 0)
        mpdl("train", run_copy / "config.yaml", "--out", run_copy, "--steps", STEPS + 1)
    before = losses(run_copy)
    assert "already complete" in mpdl("train", run_copy / "config.yaml", "--out", run_copy).err
    assert losses(run_copy) == before and json.loads((run_copy / "scores.json").read_text())["step"] == STEPS + 1
