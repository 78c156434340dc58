"""Grids, a researcher's own file, the tracker and today's baselines."""

import json
import re
from collections import defaultdict

import pytest

import mpdl_jax
from experiments.ablation.studies import System
from mpdl_jax.runs.folder import RunFolder
from tests.teacher.mock import completion, mock_teacher
from tests.toy import SHORT, losses, styled

OWN = """
import os

from mpdl_jax.method import X_TO_S, Pairs, Term, paper_algorithm

def algorithm(config):
    own = paper_algorithm(config)
    own.terms["echo"] = Term(lambda batch, made: [Pairs(X_TO_S, batch.y_tra, batch.s_tra)], config.own.get("echo", 1))
    return own

def callback(row):
    if row["step"] == 2 and os.path.exists("fuse") and len(os.listdir("runs")) == 3:
        os.remove("fuse")
        raise OSError("broken off")

metrics = {"words": lambda contexts, replies, references: [len(reply.split()) for reply in replies]}
"""


@pytest.fixture
def tracked(tmp_path, monkeypatch):
    """Reads what Weights & Biases has been given, by the id of each entry."""
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path))

    def records(data):
        """LevelDB's log: blocks of 32 KiB, with a head of seven bytes before the file and before each part."""
        place, whole = 7, b""
        while (place := place + (left := -place % 2**15) * (left < 7)) + 7 <= len(data):
            size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            whole, place = whole + data[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):
                yield Record.FromString(whole)
                whole = b""

    def read():
        entries = defaultdict(list)
        for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb")):
            entries[path.stem] += records(path.read_bytes())
        return entries

    yield read
    __import__("wandb").teardown()


def test_a_grid_with_an_own_term_is_broken_off_and_gives_its_tables_with_each_run_tracked_once(
    ablate, tracked, tmp_path
):
    (tmp_path / "mine.py").write_text(OWN)
    (tmp_path / "fuse").touch()
    grids = ["--grid", "own.echo=0,1", "--grid", "training.learning_rate=1e-3,0.2", "--choose-by", "words"]
    command = [
        *grids,
        "--seeds",
        2,
        "--extend",
        "mine.py",
        "--set",
        "machine.wandb=toys",
        "--set",
        "evaluation.max_contexts=6",
    ]
    _, first = ablate(*command, "--task", "0/2", code=1)
    _, second = ablate(*command)
    assert len(set(first)) == 4 and len(set(second)) >= 5 and not (tmp_path / "fuse").exists()
    assert losses(tmp_path / "runs/toy-mine-echo0-learning_rate0.2") != losses(
        tmp_path / "runs/toy-mine-echo1-learning_rate0.2"
    )

    validation, test = (
        json.loads((tmp_path / f"runs/tables/toy-mine+grid{end}.json").read_text()) for end in ("-validation", "")
    )
    assert len(validation["s1"]) == 4 and {
        seed["evaluation"]["split"] for own in validation["made_from"].values() for seed in own
    } == {"validation"}
    assert list(test["s1"]) == [max(validation["s1"], key=lambda name: validation["s1"][name]["words"]["value"])]
    assert sum('"split": "test"' in path.read_text() for path in tmp_path.glob("runs/*/scores.json")) == 2
    assert "own.echo=1" in (tmp_path / "runs/tables/toy-mine+grid-effects.md").read_text()
    assert (tmp_path / "runs/tables/toy-mine+grid-own-echo.png").is_file()

    assert "split: test" in (tmp_path / "runs/toy-mine-echo0-learning_rate0.2/config.yaml").read_text()
    (tmp_path / "mine.py").write_text(OWN.replace('terms["echo"]', 'terms["other"]'))
    assert "term other was None" in ablate(*command, code=2)[0].err

    entries = tracked()
    assert len(entries) == 8 == len({record.run.display_name for own in entries.values() for record in own} - {""})
    for own in entries.values():
        assert {record.history.step.num for record in own if record.HasField("history")} == {1, 2, 3, 4}
        assert "validation/s1/words" in str(own) and "learning_rate" in str(own)
        assert str(tmp_path) not in str([record for record in own if record.HasField("run")])


def test_the_tracker_gets_sample_replies(toy, tracked, tmp_path):
    mpdl_jax.train(toy, SHORT | {"machine.wandb": "toys", "machine.validate_every": 4}, out=tmp_path / "run")
    (table,) = tmp_path.glob("wandb/offline-*/files/media/table/*.json")
    assert {row[1] for row in json.loads(table.read_text())["data"]} == {"plain", "fancy"}


def test_a_grid_of_decodings_trains_once_and_a_lost_sweep_comes_back_from_its_backup(ablate, tmp_path):
    command = [
        "--grid",
        "generation.reply.temperature=0.5,1.5",
        "--backup",
        "copies",
        "--set",
        "evaluation.max_contexts=6",
    ]
    ablate(*command)
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["tables", "toy"]
    (tmp_path / "runs").rename(tmp_path / "lost")
    ablate(*command)
    assert (tmp_path / "runs/toy/metrics.jsonl").read_text() == (tmp_path / "lost/toy/metrics.jsonl").read_text()


@pytest.mark.parametrize(
    ("grid", "said"),
    [
        ("training.rate=1,2", "no setting"),
        ("seed=1,2", "--seeds"),
        ("method.dual_weight=1", "KEY=A,B"),
        ("method.dual_weight=1,x", "number"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(ablate, grid, said):
    result, trained = ablate("--grid", grid, code=2)
    assert said in result.err and not trained


def test_long_settings_and_paths_get_short_names_of_their_own():
    points = [(("own.long", "x" * 120), ("data.style_text", f"/home/ann/{name}/mum.txt")) for name in "ab"]
    first, second = (System(settings=point) for point in points)
    assert first.suffix != second.suffix and first.name != second.name and "ann" not in first.name + first.suffix
    assert mpdl_jax.load_config("sample", {"own.weight": "1e-3"}).own == {"weight": 0.001}


def test_plain_lora_and_another_prompted_model_get_rows(ablate, tmp_path):
    with mock_teacher(lambda _: completion(styled("I see the red dog"))) as rival:
        command = ["--lora", "--rival", rival.url, "--rival-model", "big"]
        assert f"to {rival.url}" in ablate(*command)[0].err
        asked = len(rival.answered)
        assert ablate(*command)[1] == [] and len(rival.answered) == asked
    assert re.search(r"- thou \w+ thy", rival.answered[0]["messages"][0]["content"])
    table = json.loads((tmp_path / "runs/tables/toy-lora+rival.json").read_text())["s1"]
    assert (
        list(table) == ["mpdl", "lora", "prompted big at an address"] and table[list(table)[2]]["svm"]["value"] == 100
    )
    assert RunFolder.open(tmp_path / "runs/toy-lora").config.model.adapter_rank == 16
    assert not (tmp_path / "runs/toy-lora/pseudo.jsonl").read_text()
