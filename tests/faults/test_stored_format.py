"""stored/ has a toy run of each format. Every release must open and resume them, so never rewrite a released one."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import mpdl_jax
from mpdl_jax.runs.folder import FORMAT, read_manifest
from mpdl_jax.runs.results import Result
from mpdl_jax.runtime.flat import named_arrays
from tests.toy import read_log
from tests.training.steps import trained

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_generates_resumes_and_reports(number, tmp_path, mpdl):
    shutil.copytree(STORED / f"format{number}", tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    model = mpdl_jax.load("run")
    for style, replies in expected["greedy_replies"].items():
        assert model.reply(expected["contexts"], style, decoding=mpdl_jax.Decoding()) == replies
    mpdl("train", "run/config.yaml", "--out", "run", "--steps", expected["next_step"]["step"])
    found = read_log(tmp_path / "run")[-1]
    assert {key: found[key] for key in expected["next_step"]} == pytest.approx(expected["next_step"], rel=1e-3)
    assert (tmp_path / "run/report.html").is_file()
    assert read_manifest(tmp_path / "run").format == FORMAT


def test_a_runs_folder_is_enough_to_go_on(tmp_path, mpdl):
    shutil.copytree(STORED / "format2", tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())["next_step"]
    mpdl("train", "run", "--steps", expected["step"], "--no-eval")
    assert {key: read_log(tmp_path / "run")[-1][key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_format_1s_shared_adam_state_is_split_with_nothing_lost(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format1", tmp_path / "copy"))
    old = ocp.PyTreeCheckpointer().restore(Path("run/checkpoints/500/optimizer").resolve())
    new = named_arrays(trained(Path("run")).learner.state.optimizer)
    assert old.pop("discriminators.count") == new.pop("discriminators.style.count") == 500
    assert new.pop("discriminators.context.count") == 500 - 350
    assert (new.pop("applied_in_a_row"), new.pop("skipped_in_a_row")) == (old.pop("streak"), 0)
    renamed = {re.sub(r"^discriminators\.(mu|nu)\.(\w+)", r"discriminators.\2.\1", name): old[name] for name in old}
    np.testing.assert_equal(*jax.device_get((new, renamed)))


@pytest.mark.parametrize("number", [1, 2])
def test_a_released_run_keeps_its_rows_and_its_scores_stay_current(number, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / f"format{number}", tmp_path / "copy"))
    config = mpdl_jax.load("run").config
    assert (config.data.private, config.data.version, config.evaluation.max_tokens) == ("keep", 1, 9)
    assert [found for found in Result.open(Path("run")).differences() if "max_tokens" in found] == []


def test_a_released_run_whose_file_was_misread_replies_and_says_how_to_go_on(tmp_path, mpdl):
    shutil.copytree(STORED / "format2", tmp_path, dirs_exist_ok=True)
    whole = (tmp_path / "dialogue.tsv").read_bytes()
    (tmp_path / "dialogue.tsv").write_bytes(whole + "café\tit’s ".encode() + b"\x92\n")
    assert mpdl_jax.load("run").reply(["what red cat"]) != [""]
    said = mpdl("train", "run/config.yaml", "--out", "run", "--steps", 600, code=2).err
    assert "the byte 0x92" in said and "--init-from run and another --out" in said
    (tmp_path / "dialogue.tsv").write_bytes(whole + "café\tit’s\n".encode())
    assert "--init-from run and another --out" in mpdl("evaluate", "run", code=2).err
    mpdl("train", "run/config.yaml", "--init-from", "run", "--out", "next", "--steps", 1, "--no-eval")
