import itertools
import json
import random

import pytest

import mpdl_jax
from mpdl_jax.runs.folder import FORMAT
from tests.faults import fuzz
from tests.toy import STEPS


def test_damaged_corpora_give_records_or_a_clear_error(tmp_path):
    assert list(fuzz.findings(itertools.islice(fuzz.corpus_cases(tmp_path, random.Random(0)), 3000))) == []


def test_damaged_checkpoints_give_weights_or_a_clear_error(tmp_path, torch):
    assert list(fuzz.findings(itertools.islice(fuzz.checkpoint_cases(tmp_path, random.Random(0)), 600))) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: !!python/object/apply:os.mkdir [ran]", "not valid YAML"),
        ("name: ../ran", "name"),
        ("machine: {out: ../ran}", "outside the working folder"),
        ("a: &a [1, 1]\nb: [*a, *a]", "aliases"),
        ("a: " + "[" * 5000, "deep nesting"),
    ],
    ids=range(5),
)
def test_a_strangers_config_runs_no_code_and_writes_nowhere(tmp_path, mpdl, text, message):
    (tmp_path / "config.yaml").write_text(text)
    assert message in mpdl("train", "config.yaml", code=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


@pytest.mark.parametrize("name", ["metrics.jsonl", ".lock", "scores.json", "report.html", "figures/losses.png"])
def test_a_link_in_a_strangers_run_is_never_written_through(run_copy, tmp_path, mpdl, name):
    (tmp_path / "outside").write_text("")
    (run_copy / name).unlink()
    (run_copy / name).symlink_to(tmp_path / "outside")
    assert "is a link" in mpdl("train", run_copy / "config.yaml", "--out", run_copy, "--steps", STEPS + 1, code=2).err
    if name not in ("metrics.jsonl", ".lock"):
        mpdl("evaluate", run_copy)
    assert (tmp_path / "outside").read_text() == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format=FORMAT + 1), f"format {FORMAT + 1}"),
        (lambda manifest: manifest.pop("checksums"), "damaged"),
        (lambda manifest: manifest["architecture"].update(n_embd=2**20), "larger model"),
        (lambda manifest: manifest["architecture"].update(n_layer=3), "Cannot read the checkpoint"),
    ],
)
def test_a_newer_or_forged_manifest_is_refused(run_copy, change, message):
    change(manifest := json.loads((run_copy / "run.json").read_text()))
    (run_copy / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(mpdl_jax.UserError, match=message):
        mpdl_jax.load(run_copy).reply(["hi"])
