"""No backup mixes runs, and no command loses the last good checkpoint."""

import errno
import fcntl
import hashlib
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import mpdl_jax
from mpdl_jax.runs import lock
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import with_overrides
from tests.accidents import command, flip_a_bit, go_on, steps_saved, train_until
from tests.toy import FREEZE_STEPS, SHORT, STEPS, config_file, read_log

STRAYS = (".DS_Store", "desktop.ini", "._manifest.ocdbt", "notes (conflicted copy).txt")


def at_once(*commands):
    gate = threading.Barrier(len(commands))
    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(lambda arguments: gate.wait() * 0 or command(*arguments), commands))


def add_strays(folder):
    for inside in [folder, *(path for path in folder.rglob("*") if path.is_dir())]:
        for name in STRAYS:
            (inside / name).write_bytes(b"\0\5\26\7")


def contents(run):
    """A digest of each checkpoint, by its step."""

    def digest(folder):
        files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name not in STRAYS)
        return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()

    return {int(folder.name): digest(folder) for folder in run.glob("checkpoints/[0-9]*")}


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_no_sequence_of_commands_and_accidents_mixes_runs_or_loses_the_last_good_checkpoint(
    seed, toy, tmp_path, monkeypatch
):
    """The oracle is the test's own record of the bytes that each run saved, and of those that it spoiled."""
    monkeypatch.setattr("mpdl_jax.evaluation.report.page.write_report", lambda *_: None)
    rng, drive, settings = random.Random(seed), tmp_path / "drive", SHORT | {"evaluation.max_contexts": 2}
    given, length = config_file(tmp_path, toy, settings), 2

    def train(number):
        return "train", given, "--seed", number, "--steps", length, "--out", tmp_path / f"run{number}", "--no-eval"

    errors = at_once(*[(*train(number), "--backup", drive) for number in (0, 1)])
    assert errors.count(None) == 1, errors
    owner = errors.index(None)
    run, spoiled, saved = tmp_path / f"run{owner}", set(), set()

    def good(folder):
        return [step for step, digest in contents(folder).items() if digest in saved]

    actions = ["train", "stop", "evaluate", "damage run", "damage backup", "settings", "stray", "lose", "rival", "both"]
    for action in ["train", *rng.sample(actions * 2, 20), "train"]:
        saved |= set(contents(run).values()) - spoiled
        before, error, backs_up = (max(good(run) + good(drive)), max(good(drive), default=0)), None, False
        if action in ("train", "both", "lose"):
            if action == "lose":
                assert command(*train(owner), "--backup", drive) is None
                shutil.rmtree(run)
            length += 1
            others = [("evaluate", run, "--backup", drive), (*train(1 - owner), "--backup", drive)] * (action == "both")
            error, *_ = at_once((*train(owner), "--backup", drive), *others)
            assert error is None or (others and "Another process" in error), (action, error)
            backs_up = error is None
        elif action == "stop" and max(good(run), default=0) >= before[1]:
            length += 4
            changes = {"seed": owner, "training.steps": length, "machine.out": str(run)}
            train_until(max(good(run)) + 1, with_overrides(toy, settings | changes))
        elif action == "evaluate":
            assert command("evaluate", run, "--backup", drive) is None
            backs_up = True
        elif action == "rival":
            assert "holds another" in command(*train(1 - owner), "--backup", drive)
        elif action == "stray":
            add_strays(rng.choice([run, drive]))
        elif action == "settings" and set(contents(run).values()) & set(contents(drive).values()):
            (drive / rng.choice(["tokenizer.json", "metrics.jsonl", "embeddings.safetensors"])).write_text("{")
        elif action.startswith("damage") and len(good(folder := run if "run" in action else drive)) > 1:
            step = max(good(folder))
            flip_a_bit(folder / f"checkpoints/{step}" / rng.choice(["forward", "backward", "optimizer"]))
            spoiled.add(contents(folder)[step])
            continue

        saved |= set(contents(run).values()) - spoiled
        assert max(good(run) + good(drive)) >= before[0] and max(good(drive), default=0) >= before[1], action
        assert set(contents(drive).values()) <= saved | spoiled and RunFolder.open(drive).config.seed == owner, action
        if backs_up:
            assert sorted(good(drive)) == sorted(contents(drive)) and max(good(drive)) == max(good(run)), action
            assert len(good(drive)) == min(2, len(set(good(run) + good(drive)))), action
            for name in ("tokenizer.json", "embeddings.safetensors", "metrics.jsonl"):
                assert (drive / name).read_bytes() == (run / name).read_bytes(), (action, name)
    assert mpdl_jax.load(drive).reply(["what red cat"]) == mpdl_jax.load(run).reply(["what red cat"])


def test_a_damaged_checkpoint_never_replaces_a_good_backup(run_copy, tmp_path, mpdl):
    mpdl(*go_on(run_copy, "--backup", "drive"))
    good = contents(tmp_path / "drive")
    mpdl(*go_on(run_copy, "--steps", STEPS + 1))
    flip_a_bit(run_copy / f"checkpoints/{STEPS + 1}/forward")
    assert "is damaged" in mpdl("evaluate", run_copy, "--backup", "drive").err
    assert contents(tmp_path / "drive") == good and sorted(good) == [FREEZE_STEPS, STEPS]


def test_a_run_and_its_backup_repair_each_other(run_copy, toy_run, tmp_path, mpdl):
    mpdl(*go_on(run_copy, "--backup", drive := tmp_path / "drive"))
    flip_a_bit(drive / f"checkpoints/{STEPS}/forward")
    (drive / "config.yaml").write_text("[")
    flip_a_bit(run_copy / f"checkpoints/{FREEZE_STEPS}/optimizer")
    (run_copy / "embeddings.safetensors").write_bytes((toy_run / "embeddings.safetensors").read_bytes()[:-1] + b"\7")
    assert "fails its checksum" in mpdl("evaluate", run_copy, code=2).err
    said = mpdl(*go_on(run_copy, "--backup", drive)).err
    assert "backup's checkpoint" in said and said.count("copied back") == 2
    assert contents(drive) == contents(run_copy) == contents(toy_run)
    for name in ("config.yaml", "embeddings.safetensors"):
        assert (drive / name).read_bytes() == (run_copy / name).read_bytes() == (toy_run / name).read_bytes()


def test_a_backup_that_another_machine_took_meanwhile_is_left_alone(run_copy, toy, tmp_path, mpdl):
    other = mpdl_jax.train(with_overrides(toy, SHORT | {"seed": 1, "machine.out": "other"})).absolute()
    copy = f"shutil.copytree({str(other)!r}, 'drive', dirs_exist_ok=True)"
    (tmp_path / "meanwhile.py").write_text(f"import shutil\ndef callback(row): {copy}")
    said = mpdl(*go_on(run_copy, "--steps", STEPS + 1, "--backup", "drive", "--extend", "meanwhile.py"), code=2).err
    assert "seed was 1" in said and contents(tmp_path / "drive") == contents(other)
    assert RunFolder.open(tmp_path / "drive").config.seed == 1


def test_stray_files_damage_nothing(run_copy, toy_run, tmp_path, mpdl):
    add_strays(run_copy)
    assert mpdl_jax.load(run_copy).reply(["what red cat"]) == mpdl_jax.load(toy_run).reply(["what red cat"])
    (tmp_path / "drive").mkdir()
    (tmp_path / "drive/.DS_Store").touch()
    said = mpdl(*go_on(run_copy, "--steps", STEPS + 1, "--backup", "drive")).err
    assert f"Resuming after step {STEPS}" in said and "damaged" not in said


@pytest.mark.parametrize("address", ["file://host/x", "tape://bucket/x"])
def test_an_unknown_address_is_refused_wherever_a_path_is_written(run_copy, tmp_path, mpdl, address):
    for arguments in (
        go_on(run_copy, "--backup", address),
        ("train", run_copy / "config.yaml", "--out", address),
        ("evaluate", run_copy, "--backup", address),
        ("export", run_copy, address),
        ("compare", run_copy, run_copy, "--out", address),
        ("rating-sheet", run_copy, "--out", f"{address}/sheet.csv"),
    ):
        assert "starts an address" in mpdl(*arguments, code=2).err
    assert list(tmp_path.iterdir()) == [run_copy]


@pytest.mark.parametrize("cause", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_still_keeps_a_second_run_out(run_copy, monkeypatch, cause):
    def no_locks(*_):
        raise OSError(cause, "No locks")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2, raising=False)
    with lock.claimed(run_copy):
        assert "Another process" in at_once(go_on(run_copy))[0]
    assert command(*go_on(run_copy)) is None


def test_a_sweep_keeps_the_best_checkpoint(tmp_path, ablate, monkeypatch):
    losses = iter([5.0, 1.0, 4.0, 6.0] * 2)
    monkeypatch.setattr("mpdl_jax.training.validation.validation_losses", lambda *_: {"validation_dia": next(losses)})
    ablate("--no-dx", "--no-eval", "--freeze-steps", 0, "--set", "machine.validate_every=1")
    run = tmp_path / "runs/toy-no-dx"
    assert (
        len(read_log(run)) == 4 and steps_saved(run) == [2, 4] and not Checkpoints(run / "checkpoints").has_optimizer()
    )


@pytest.mark.parametrize("lost", ["run.json", "config.yaml", "checkpoints"])
def test_what_a_run_has_lost_comes_back_from_its_backup(toy_run, run_copy, tmp_path, mpdl, lost):
    again = ("train", toy_run / "config.yaml", "--out", run_copy, "--backup", tmp_path / "copy", "--no-eval")
    mpdl(*again)
    shutil.rmtree(run_copy / lost) if lost == "checkpoints" else (run_copy / lost).write_text("{")
    mpdl(*again)
    assert steps_saved(run_copy)[-1] == RunFolder.open(run_copy).config.training.steps == STEPS
    assert contents(run_copy)[STEPS] == contents(toy_run)[STEPS]
