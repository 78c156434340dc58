"""Results say what made them, and no command loses one."""

import json
import random
import shutil

import pytest

import mpdl_jax
from experiments.ablation import runs
from experiments.ablation.studies import System
from mpdl_jax.evaluation.comparison.systems import read_replies, warnings_about
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import with_overrides
from tests.accidents import train_until
from tests.toy import SHORT, STEPS, config_file, labelled_rows, read_log, write_rows


def scores_of(folder):
    return json.loads((folder / "scores.json").read_text())


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_scores_from_mid_training_or_an_edited_test_finish_no_run(toy, tmp_path, mpdl, ablate):
    test, run = write_rows(tmp_path / "test.tsv", labelled_rows()), tmp_path / "runs/toy"
    sweep = ("--no-dx", "--test", test, "--steps", 14)
    train_until(4, with_overrides(toy, SHORT | {"training.steps": 14, "data.test": test, "machine.out": str(run)}))
    done = len(read_log(run))
    assert f"step {done}, where the run has 14" in mpdl("evaluate", run).out
    result, trained = ablate(*sweep)
    assert trained == ["toy", "toy-no-dx"] and "(step 14, seed 0)" in result.out and "were made with" not in result.out
    (earlier,) = (run / "results").iterdir()
    assert f"step {done}, where the run has 14" in mpdl("compare", run, earlier, "--json").err

    first, config = (tmp_path / "runs/tables/toy-no-dx.md").read_text(), (run / "config.yaml").read_text()
    write_rows(tmp_path / "test.tsv", labelled_rows()[2:])
    assert "other test data" in mpdl("compare", run, tmp_path / "runs/toy-no-dx").err
    result, _ = ablate(*sweep, "--set", "generation.strength=0.5")
    assert "21 contexts" in result.out and "generation.strength=0.5, where the run has 1.0" in result.out
    assert (run / "config.yaml").read_text() == config
    assert [path.read_text() for path in tmp_path.glob("runs/tables/earlier-tables/*/*.md")] == [first]


def test_other_settings_keep_the_earlier_results_and_are_named_wherever_they_show(run_copy, toy_run, mpdl):
    named = "seed=5, where the run has 0"
    result = mpdl("evaluate", run_copy, "--set", "seed=5")
    (earlier,) = (run_copy / "results").iterdir()
    assert named in result.out and earlier.name in result.err
    assert all((earlier / n).read_bytes() == (toy_run / n).read_bytes() for n in ("scores.json", "report.html"))
    shutil.rmtree(run_copy / "checkpoints")
    assert named in mpdl("report", run_copy).err and named in (run_copy / "report.html").read_text()
    assert mpdl("compare", run_copy / "predictions.jsonl", earlier, "--json").err.count("were made with") == 1
    assert named in mpdl("rating-sheet", run_copy, "--out", "sheet.csv").err

    before = everything_in(run_copy)
    assert "checkpoints are gone" in mpdl("train", toy_run / "config.yaml", "--seed", 1, "--out", run_copy, code=2).err
    assert everything_in(run_copy) == before


def test_results_that_cannot_be_kept_are_not_replaced(run_copy, mpdl, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    before = everything_in(run_copy)
    monkeypatch.setattr(shutil, "copy2", full_disk)
    assert "nothing was replaced" in mpdl("evaluate", run_copy, "--set", "seed=5", code=2).err
    assert everything_in(run_copy) == before


def test_a_finished_runs_config_stays_and_its_backup_has_everything(run_copy, toy_run, tmp_path, mpdl):
    command = ("train", toy_run / "config.yaml", "--backup", "drive")
    mpdl(*command, "--out", run_copy, "--set", "generation.reply.top_k=3")
    assert (run_copy / "config.yaml").read_text() == (toy_run / "config.yaml").read_text()
    assert scores_of(tmp_path / "drive")["differences"] == ["generation.reply.top_k=3, where the run has 20"]
    assert [scores_of(folder) for folder in tmp_path.glob("drive/results/*")] == [scores_of(toy_run)]
    assert mpdl_jax.load(tmp_path / "drive").reply(["what red cat"]) == mpdl_jax.load(toy_run).reply(["what red cat"])

    before, smaller = everything_in(tmp_path / "drive"), ("--set", "data.dialogue_size=50", "--out", "other")
    assert "dialogue_size" in mpdl(*command, *smaller, code=2).err
    mpdl("train", toy_run / "config.yaml", *smaller, "--steps", 1, "--no-eval")
    assert "dialogue_size" in mpdl(*command, *smaller, "--steps", STEPS + 1, code=2).err
    assert everything_in(tmp_path / "drive") == before


def test_a_run_without_checkpoints_still_owns_its_backup(run_copy, tmp_path, mpdl):
    shutil.rmtree(run_copy / "checkpoints")
    for _ in range(2):
        assert "no checkpoint" in mpdl("evaluate", run_copy, "--backup", "drive", code=2).err
    assert (tmp_path / "drive/scores.json").is_file()


def test_a_sweep_with_another_test_file_scores_its_runs_again_and_trains_none(toy, run_copy, tmp_path):
    shutil.copy(toy.data.test[0], tmp_path / "same.tsv")
    (tmp_path / "other.tsv").write_text("".join((tmp_path / "same.tsv").read_text().splitlines(True)[:8]))
    same, other = (
        runs.plan(
            lambda _, name=name: with_overrides(toy, {"name": "run", "data.test": str(tmp_path / name)}),
            {},
            [System()],
            1,
            tmp_path,
        )[0]
        for name in ("same.tsv", "other.tsv")
    )
    assert same.folder == other.folder == run_copy
    assert (same.is_finished(True), other.is_finished(True)) == (True, False)
    assert runs.execute(other, [other], True)
    assert (same.is_finished(True), other.is_finished(True)) == (True, True)


def test_a_mistyped_length_can_be_lowered(toy, tmp_path, mpdl):
    own = {
        key: getattr(toy.data, key[5:]) for key in ("data.dialogue", "data.transfer", "data.test", "data.max_tokens")
    }
    own |= {"model.base": toy.model.base, "training.batch_size": 7, "machine.out": "run", "machine.validate_every": 0}
    train_until(1, mpdl_jax.load_config("sample", own | {"training.steps": 100_000}))
    for _ in range(2):
        mpdl_jax.train(mpdl_jax.load_config("sample", own | {"training.steps": 9}))
    log = read_log(tmp_path / "run")
    assert len(log) == 9 and "loss_dual_1" in log[-1]
    assert any(change.key == "method.freeze_steps" for change in RunFolder.open(tmp_path / "run").manifest.changes)


@pytest.mark.parametrize("seed", [0, 1])
def test_no_sequence_of_commands_mislabels_or_loses_a_result(seed, toy, tmp_path, mpdl, ablate):
    """The test's own record of what made each result is the oracle. Each edit shortens the test by one context."""
    rng, rows, run, steps = random.Random(seed), labelled_rows(), tmp_path / "runs/toy", 12
    settings = SHORT | {"training.steps": steps, "data.test": write_rows(tmp_path / "test.tsv", rows)}
    config, options = with_overrides(toy, settings | {"machine.out": str(run)}), ("--test", settings["data.test"])
    train = ("train", config_file(tmp_path / "given", toy, settings), "--out", run)
    made, tables = {}, set()  # scores.json's text -> (step, seed, strength, contexts)

    def note(seed=0, strength=1.0):
        truth = (len(read_log(run)), seed, strength, len(rows) // 2)
        assert made.setdefault((run / "scores.json").read_text(), truth) == truth

    train_until(1, config)
    actions = ["stop", "evaluate", "evaluate", "edit", "back up", "sweep"]
    for action in rng.sample(actions, 6) + rng.sample([*actions[1:], "train", "lose"], 7):
        strength = rng.choice([1.0, 0.5])
        if action == "stop":
            train_until(len(read_log(run)) + 1, config)
        elif action == "train":
            mpdl(*train, "--set", f"generation.strength={strength}")
            note(strength=strength)
        elif action == "evaluate":
            mpdl("evaluate", run, "--set", f"seed={(other := rng.choice([0, 5]))}")
            note(other, RunFolder.open(run).config.generation.strength)
        elif action == "edit":
            write_rows(tmp_path / "test.tsv", rows := rows[2:])
        elif action in ("back up", "lose"):
            for _ in range(1 + (action == "lose")):
                mpdl(*train, "--no-eval", "--backup", "drive")
                if action == "lose" and not (tmp_path / "lost").exists():
                    run.rename(tmp_path / "lost")
        else:
            ablate("--no-dx", *options, "--steps", steps, "--set", f"generation.strength={strength}")
            note(strength=strength)
            table = json.loads((tmp_path / "runs/tables/toy-no-dx.json").read_text())
            assert table["s1"]["mpdl"]["bleu1"]["value"] == scores_of(run)["s1"]["bleu1"]
            assert made[(run / "scores.json").read_text()] == (steps, 0, strength, len(rows) // 2)
            tables.add((tmp_path / "runs/tables/toy-no-dx.tex").read_text())

        kept = {path.read_text(): path.parent for path in run.rglob("scores.json")}
        assert kept.keys() == made.keys(), action
        assert {path.read_text() for path in tmp_path.glob("runs/tables/**/*.tex")} == tables
        wanted = (steps, 0, RunFolder.open(run).config.generation.strength, len(rows) // 2)
        for text, folder in kept.items():
            scores, said = json.loads(text), " ".join(warnings_about({"": [read_replies(folder)]}))
            shown = (scores["step"], scores["seed"], scores["generation"]["strength"], scores["contexts"]["s1"])
            assert shown == made[text], action
            for word, was, now in zip(("step ", "seed=", "strength=", "test data"), made[text], wanted, strict=True):
                assert (word in said) == (was != now), (action, said)
