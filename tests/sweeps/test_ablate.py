import csv
import json
import re
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import mpdl_jax
from experiments.ablation import results, runs
from experiments.ablation.full_model import full_model
from experiments.ablation.studies import System, additions, table
from experiments.sfusion.model import fusion_loss
from mpdl_jax.evaluation.comparison.table import Comparison
from mpdl_jax.runs.checkpoints import OPTIMIZER
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import to_yaml, with_overrides
from mpdl_jax.settings.variants import WITHOUT_ADDITIONS
from mpdl_jax.training.initialization import resolve
from tests.tiny import write_tiny_bert
from tests.toy import ROOT, SHORT, config_file, finish, losses, read_log, start, stored_arrays, wait_until


def planned(source, typed, systems, root):
    return runs.plan(lambda _: full_model(source, typed, root), typed, systems, 1, root)


def test_the_script_shares_the_freeze_survives_a_stop_and_reuses_its_runs(toy, tmp_path, ablate):
    def script():
        return start(
            "--no-dx",
            "--preset",
            config_file(tmp_path, toy, SHORT),
            program=[ROOT / "experiments/ablate.py"],
            cwd=tmp_path,
        )

    process = script()
    wait_until((tmp_path / "runs/toy").exists, process)
    process.terminate()
    _, first_errors = process.communicate(timeout=120)
    assert process.returncode in (128 + signal.SIGTERM, -signal.SIGTERM)
    output, errors = finish(script())
    assert "freeze stage once" in first_errors and "freeze stage once" not in errors
    assert "no-dx" in output and "difference" in output and "95% from" in output

    alone = mpdl_jax.train(
        with_overrides(toy, SHORT | {"method.use_dx": False, "machine.out": str(tmp_path / "alone")})
    )
    forked = tmp_path / "runs/toy-no-dx"
    assert losses(forked) == losses(alone)
    np.testing.assert_equal(
        stored_arrays(forked), {k: v for k, v in stored_arrays(alone).items() if not k.startswith(OPTIMIZER)}
    )
    assert not list(forked.rglob(OPTIMIZER))
    again, trained = ablate("--no-dx")
    assert again.out == output and again.err.count("already finished") == 2 and not trained


def test_every_table_and_the_figure_build(ablate, tmp_path):
    judge = ("--set", f"evaluation.bert_model={write_tiny_bert(tmp_path / 'bert')}")
    _, trained = ablate(
        "--table", 6, "--table", 8, "--table", 9, "--table", 10, "--figure", 6, "--s2s-bt", "--sfusion", *judge
    )
    assert len(trained) == len(set(trained)) == 19 + 2  # Two freeze stages are shared.
    expected_rows = {"table6": 3, "table8": 12, "table9": 6, "table10": 2, "figure6": 5, "s2s-bt+sfusion": 6}
    for name, count in expected_rows.items():
        stem = tmp_path / f"runs/tables/toy-{name}"
        header, *rows = csv.reader(stem.with_suffix(".csv").read_text().splitlines())
        assert len(rows) == count and ("J" in header) == (name == "table10")
        assert all(row[0] in stem.with_suffix(suffix).read_text() for row in rows for suffix in (".md", ".tex"))
        assert list(stem.parent.glob(f"{stem.name}-*.pdf"))
    log = read_log(tmp_path / "runs/toy-sfusion")
    assert log[-1]["loss_reply"] < log[0]["loss_reply"] / 2


def test_seeds_tasks_a_dry_run_and_a_failure(ablate, tmp_path):
    assert "4 runs" in ablate("--no-dx", "--no-dy", "--seeds", 2, "--dry-run")[0].out
    assert not (tmp_path / "runs").exists()
    shares = [ablate("--no-dx", "--no-dy", "--seeds", 2, "--task", f"{task}/2")[1] for task in (0, 1)]
    assert [[name for name in names if "freeze" not in name] for names in shares] == [
        ["toy", "toy-seed1"],
        ["toy-no-dx-no-dy", "toy-no-dx-no-dy-seed1"],
    ]
    result, trained = ablate("--no-dx", "--no-dy", "--seeds", 2)
    assert "±" in result.out and not trained

    result, trained = ablate("--tra-size", 9999, "--pipeline", code=1)
    assert "toy-tra9999" in result.err and trained == ["toy-tra9999", "toy-pipeline"]
    assert list(json.loads((tmp_path / "runs/tables/toy-tra9999+pipeline.json").read_text())["s1"]) == [
        "mpdl",
        "pipeline",
    ]


def test_other_settings_get_another_folder(toy_run):
    def folder(typed):
        return planned(toy_run / "config.yaml", {"name": "run"} | typed, [System()], toy_run.parent)[0].folder

    assert folder({}) == toy_run != folder({"training.steps": 7})


def test_a_released_sweep_finds_its_run_under_any_hashed_name(tmp_path):
    old = shutil.copytree(ROOT / "tests/faults/stored/format2/run", tmp_path / "toy-c880e183")
    paths = (old / "config.yaml").read_text()  # A real run has absolute ones.
    (old / "config.yaml").write_text(re.sub(r"- (\w+\.tsv)", rf"- {tmp_path}/\1", paths))
    (tmp_path / "toy").mkdir()
    assert planned(old / "config.yaml", {}, [System()], tmp_path)[0].folder == old


def test_a_shared_freeze_that_has_begun_is_found_under_any_hashed_name(toy_run, tmp_path):
    (run,) = planned(toy_run / "config.yaml", {}, [System(("no-dx",))], tmp_path)
    assert runs._trunk_for(run).name != "freeze-e842552d"
    assert runs._trunk_for(run) != shutil.copytree(toy_run, tmp_path / "freeze-e842552d") == runs._trunk_for(run)


def test_a_chat_run_does_not_hold_a_sweep_that_needs_gpt2_to_its_recipe(toy, tmp_path):
    typed = {"data.style_text": [toy.data.transfer[0]], "name": "mine"}
    old = shutil.copytree(ROOT / "tests/faults/stored/format3/run", tmp_path / "mine")
    (old / "config.yaml").write_text(to_yaml(resolve(mpdl_jax.load_config("character", typed))))
    assert full_model("character", typed, tmp_path).model.adapter_rank == 16
    assert full_model("character", typed, tmp_path, routed=True).model.adapter_rank == 0
    assert full_model("character", typed | {"model.base": toy.model.base}, tmp_path).model.adapter_rank == 0


def test_a_typed_setting_beats_a_sweeps_variant(toy_run, tmp_path, capsys):
    (run,) = planned(toy_run / "config.yaml", {"model.form": "joint"}, [System(("srjt",))], tmp_path)
    assert (run.config.model.form, run.config.method.dual) == ("joint", "inverse")
    assert "typed model.form" in capsys.readouterr().err


def test_scores_of_another_test_file_do_not_finish_a_run(toy, run_copy):
    run = runs.Run(System(), toy, run_copy)
    assert run.is_finished(scored=True)
    scores = json.loads((run_copy / "scores.json").read_text())
    (run_copy / "scores.json").write_text(json.dumps(scores | {"test_checksum": "another"}))
    assert scores["test_checksum"] and not run.is_finished(scored=True)


def test_published_values_stand_beside_ours():
    study = table(9, lambda _: 104_000)
    figures = {"s1": {system.name: {"bleu1": {"value": 1.0}} for system in study.systems}}
    (drawn,) = results.for_study(study, Comparison("", ("a", "b"), figures), True, ()).tables()
    assert drawn.rows[-2:] == [["tra20000", "1.00"], ["tra20000 (published)", "14.8"]]


def test_ones_own_files_take_the_recipe_of_mpdl_train(toy, tmp_path, ablate, mpdl):
    options = ("--transfer", *toy.data.transfer, "--dialogue", *toy.data.dialogue, "--base-model", toy.model.base)
    options += ("--styles", "plain", "pirate", "--steps", 3, "--batch-size", 7, "--set", "data.max_tokens=9")
    mpdl("train", *options, "--no-eval")
    config = RunFolder.open(tmp_path / "runs/transfer").config
    assert (config.method.freeze_steps, config.training.decay_steps) == (2, 4)  # Of 60 and 100, in 90 steps.
    result, trained = ablate(*options, "--seeds", 2, "--task", "0/2", "--no-eval", preset=False)
    assert "runs/transfer: already finished" in result.err and "plain and pirate" in result.err and not trained


def test_a_schedule_follows_the_steps_unless_it_was_typed():
    config = mpdl_jax.load_config("tcfc_formal", {"training.steps": 80, "training.warmup_steps": 3})
    assert (config.method.freeze_steps, config.method.dual_ramp_steps, config.training.warmup_steps) == (3, 7, 3)


def test_a_sweep_of_format_1_keeps_its_recipe(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"data.transfer": [toy.data.transfer[0]], "training.steps": 9}
    folder = shutil.copytree(ROOT / "tests/faults/stored/format1/run", tmp_path / "runs/tcfc_formal")
    released = resolve(with_overrides(mpdl_jax.load_config("tcfc_formal"), options))
    (folder / "config.yaml").write_text(to_yaml(released))
    for preset in ("character", "tcfc_formal"):
        (run,) = planned(preset, options, [System()], Path("runs"))
        assert (run.folder.name, run.config.method.freeze_steps) == ("tcfc_formal", 300)


def test_sfusions_fusion_term_equals_its_plain_form():
    x, y, s = np.random.default_rng(0).normal(size=(3, 5, 4))

    def distance(a, b):
        return np.sqrt(np.mean((a - b) ** 2))

    pull = np.mean([(distance(a, b) + min(distance(a, c) for c in s)) / 2 for a, b in zip(x, y, strict=True)])
    spread = min(np.mean([sorted(distance(a, b) for b in points)[1] for a in points]) for points in (x, y, s))
    assert jax.jit(fusion_loss)(x, y, s) == pytest.approx(pull - spread, abs=1e-5)


def test_the_additions_study_has_a_row_for_each_one_that_the_recipe_uses():
    def rows(*source):
        return [system.name for system in additions(mpdl_jax.load_config(*source)).systems]

    assert rows("tcfc_formal") == ["mpdl", "pipeline", "no-dx", "no-dy"]
    assert rows("shakespeare_chat")[4:] == [name for name in WITHOUT_ADDITIONS if name != "no-context-weight"]
    assert "no-clearest-pairs" not in rows("character", {"data.style_text": ["mine.txt"]})
    sweep = planned("shakespeare_chat", {}, additions(mpdl_jax.load_config("shakespeare_chat")).systems, Path("none"))
    (shared,) = runs.sharing_the_freeze(sweep)
    assert {run.system.name for run in sweep if run not in shared} == {
        *("no-dual", "no-teacher", "no-choice"),
        *("no-keep-base", "no-clearest-pairs", "no-dy-on-pairs"),
    }
