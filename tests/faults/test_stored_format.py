"""stored/format1 is a toy run. Every later release must open, resume and generate from it, so never rewrite it."""

import json
import shutil
from pathlib import Path

import pytest

import mpdl_jax
from tests.toy import read_log

STORED = Path(__file__).with_name("stored") / "format1"


def test_a_format_1_run_generates_resumes_and_reports(tmp_path, mpdl):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    model = mpdl_jax.load("run")
    for style, replies in expected["greedy_replies"].items():
        assert model.reply(expected["contexts"], style, decoding=mpdl_jax.Decoding()) == replies
    mpdl("train", "run/config.yaml", "--out", "run", "--steps", expected["next_step"]["step"])
    found = read_log(tmp_path / "run")[-1]
    assert {key: found[key] for key in expected["next_step"]} == pytest.approx(expected["next_step"], rel=1e-3)
    assert (tmp_path / "run/report.html").is_file()
