import pytest

import mpdl_jax
from experiments.tune_decoding import VALIDATION_LINES, main, validation_rows
from mpdl_jax.settings.loading import with_overrides
from tests.data.layouts import write_shakespeare
from tests.toy import write_rows


def test_it_scores_validation_data_and_leaves_the_run_alone(mpdl, toy, tmp_path):
    write_shakespeare(tmp_path / "shakespeare")
    with pytest.raises(mpdl_jax.UserError, match="1,218 lines, not 4"):
        validation_rows(tmp_path)
    for side in ("modern", "original"):
        write_rows(
            tmp_path / f"shakespeare/valid.{side}.nltktok", [(f"{side[0]} {n}",) for n in range(VALIDATION_LINES)]
        )
    assert validation_rows(tmp_path)[0].references == ([], ["o 4"])

    settings = {"data.transfer": "shakespeare", "training.steps": 1, "machine.data_dir": str(tmp_path)}
    run = mpdl_jax.train(with_overrides(toy, settings | {"machine.out": str(tmp_path / "run")}))
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert "fancy, 229 validation contexts" in mpdl(run, program=main).out
    assert mpdl(run, "--everyday", program=main).out.count("  →") == 40
    assert "3 (validation)" in mpdl(run, "--rewrite", "--set", "evaluation.max_rewrites=3", program=main).out
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}


def test_a_run_on_another_corpus_is_refused(mpdl, toy_run):
    assert "did not train on the `shakespeare` corpus" in mpdl(toy_run, program=main, code=2).err


def test_the_contexts_line_up_with_the_real_split(real_data_dir):
    replies = {row.context: row.references[1] for row in validation_rows(real_data_dir)}
    assert len(replies) == 229 and "Count" in replies["What would happen if you married the countess?"][0]
