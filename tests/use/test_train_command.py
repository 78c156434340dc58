import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import mpdl_jax
from mpdl_jax import load_config
from mpdl_jax.api.configs import configure
from mpdl_jax.api.facts import Machine
from mpdl_jax.cli.use import _decoding
from mpdl_jax.inference.settings import generation_with
from mpdl_jax.method.paper import paper_algorithm
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runs.logger import MetricsLogger
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import flatten, to_yaml
from mpdl_jax.settings.recipes import preset_names
from mpdl_jax.training.initialization import resolve
from tests.chat_models import write_chat_model
from tests.data.layouts import write_data_folder, write_gyafc
from tests.toy import ROOT, STEPS, finish, losses, read_log, start, transfer_rows, write_rows


@pytest.fixture
def short(toy):
    """A few steps of a tiny model, in the toy run's shapes."""
    settings = [
        "data.max_tokens=9",
        "generation.max_tokens=9",
        "machine.micro_batch_tokens=64",
        "evaluation.bert=false",
        "evaluation.max_contexts=16",
        "evaluation.max_rewrites=8",
    ]
    return [
        "--base-model",
        toy.model.base,
        "--steps",
        3,
        "--freeze-steps",
        1,
        "--batch-size",
        7,
        *(part for s in settings for part in ("--set", s)),
    ]


def test_there_are_seven_valid_presets():
    assert [load_config(name, {"data.style_text": "character.txt"}).name for name in preset_names()] == [
        "character",
        "sample",
        "sdgc",
        "shakespeare",
        "shakespeare_chat",
        "shakespeare_cpu",
        "tcfc_formal",
    ]


def test_every_setting_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = [key.split(".") for key in flatten(Config().model_dump())]
    names = {name for key in keys for name in (".".join(key[:2]), *key[2:])}  # A decoding's keys are listed once.
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("preset", ["tcfc_formal", "sdgc"])
def test_the_papers_presets_run_on_files_in_the_real_layouts(preset, tmp_path, mpdl, short):
    write_data_folder(tmp_path / "data")
    assert "dialogue: tcfc" in mpdl("prepare", preset, *short).out
    result = mpdl("train", preset, *short)
    run = tmp_path / "runs" / preset
    scores = json.loads((run / "scores.json").read_text())
    assert "BLEU-1" in result.out and not scores["sample"] and not scores["published"]
    assert "loss_dual_1" in read_log(run)[-1] and (run / "report.html").is_file()
    first = read_log(run, "predictions.jsonl")[0]
    assert len(first["pred_style1"]) == len(first["resp_style1"]) == (2 if preset == "tcfc_formal" else 1)


def test_without_data_the_sample_runs_and_everything_says_so(tmp_path, mpdl, short, toy_run):
    result = mpdl(
        "train",
        "tcfc_formal",
        *(str(option).replace("max_tokens=9", "max_tokens=31") for option in short),
        "--set",
        "machine.validate_every=0",
        "--freeze-steps",
        3,
    )
    assert "tcfc_formal_500k.txt" in result.err and "GYAFC-corpus" in result.err
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["sample"]
    for text in (
        result.err,
        result.out,
        *((tmp_path / "runs/sample" / name).read_text() for name in ("scores.json", "report.html")),
    ):
        assert "cannot be compared with the paper" in text
    pseudo = "".join(json.dumps(row | {"step": 3}) + "\n" for row in read_log(toy_run, "pseudo.jsonl"))
    (tmp_path / "runs/sample/pseudo.jsonl").write_text(pseudo)  # So short a run makes none.
    mpdl("report", "runs/sample")
    report = (tmp_path / "runs/sample/report.html").read_text()
    assert "Pseudo contexts: styled text" in report and " high</td>" in report
    assert "bleu1" in mpdl_jax.evaluate(tmp_path / "runs/sample", {"evaluation.split": "validation"})["s1"]
    validation = (ROOT / "data_pipeline/sample/validation.tsv").read_text()
    assert all(row["post"] in validation for row in read_log(tmp_path / "runs/sample", "replies.jsonl"))


def test_a_named_folder_or_some_of_the_files_is_an_error_not_the_sample(tmp_path, mpdl, monkeypatch):
    assert "empty/tcfc" in mpdl("train", "tcfc_formal", "--data-dir", "empty", code=2).err
    with monkeypatch.context() as patch:
        patch.setenv("MPDL_DATA_DIR", "named")
        assert "named/tcfc" in mpdl("train", "tcfc_formal", code=2).err
    write_gyafc(tmp_path / "data/GYAFC_Corpus")
    assert "tcfc_valid_1k.txt" in mpdl("train", "tcfc_formal", code=2).err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sampel"], "Did you mean sample"),
        (["sample", "--stepz", 3], "--stepz"),
        (["sample", "--set", "training.step=3"], "Did you mean training.steps"),
        (["sample", "--set", "training.steps=many"], "training.steps"),
        (["sample", "--set", "steps"], "KEY=VALUE"),
        (["sample", "--variant", "nope"], "no-dx"),
        (["sample", "--base-model", "./no/such/model"], "--base-model"),
        (["sample", "--transfer", "a.txt", "b.txt"], "a.txt"),
        (["missing.yaml"], "missing.yaml"),
        (["sample", "--processes", 2], "together"),
        ([], "--style-text"),
    ],
)
def test_a_mistake_is_a_short_error_before_any_training(tmp_path, mpdl, arguments, message):
    result = mpdl("train", *arguments, code=2)
    assert message in result.err and len(result.err.splitlines()) < 10
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def trained(monkeypatch):
    """The configs that `mpdl train` would have trained."""
    configs = []
    monkeypatch.setattr("mpdl_jax.training.loop.train", lambda config, *_, **__: configs.append(config))
    monkeypatch.setattr("mpdl_jax.runs.backup.back_up", lambda *_: True)
    monkeypatch.setattr("mpdl_jax.runs.backup._restore", lambda *_: None)
    return configs


def test_a_typed_setting_wins_over_a_variant(mpdl, trained):
    mpdl(
        "train",
        "sample",
        "--variant",
        "srjt",
        "--set",
        "method.dual_weight=1",
        "--set",
        "model.form=joint",
        "--no-eval",
    )
    mpdl("train", "sample", "--variant", "srjt", "--no-eval")
    assert [(c.name, c.method.dual, c.method.dual_weight, c.model.form) for c in trained] == [
        ("sample-srjt", "inverse", 1, "joint"),
        ("sample-srjt", "inverse", 0.5, "routed"),
    ]
    assert load_config("shakespeare_cpu", variants=["srjt"]).method.dual_weight == 0.5  # The preset has 1.


def test_a_run_that_has_begun_keeps_its_config_though_its_preset_has_changed(mpdl, tmp_path, trained):
    def dialogues(*options):
        mpdl("train", "sample", "--no-eval", *options)
        return [config.data.dialogue[0] for config in (trained[-1], load_config("sample"))]

    assert dialogues() == ["sample"] * 2
    old = shutil.copytree(ROOT / "tests/faults/stored/format1/run", tmp_path / "drive")
    (old / "config.yaml").write_text(to_yaml(load_config("sample", {"data.dialogue": "chitchat"})))
    assert dialogues("--backup", old) == ["chitchat", "sample"]
    shutil.copytree(old, tmp_path / "runs/sample")
    assert dialogues() == ["chitchat"] * 2 and trained[-1].name == "sample"


def test_the_command_python_and_a_file_that_extends_give_one_config(mpdl, tmp_path, trained):
    write_rows(tmp_path / "mine.txt", [(s1,) for _, s1 in transfer_rows()])
    (tmp_path / "mine.yaml").write_text("extends: character\ndata: {style_text: mine.txt}\ntraining: {steps: 16}")
    for arguments in (("--style-text", "mine.txt", "--steps", 16), ("mine.yaml",)):
        mpdl("train", *arguments, "--no-eval")
    in_python = load_config("character", {"data.style_text": "mine.txt", "training.steps": 16})
    configs = [to_yaml(config) for config in (*trained, resolve(in_python), resolve(load_config("mine.yaml")))]
    assert configs[0] == configs[1] == configs[2] == configs[3]
    assert (in_python.name, in_python.model.adapter_rank, in_python.method.freeze_steps) == ("mine", 16, 15)


def test_settings_are_merged_before_they_are_validated_and_mean_the_same_in_a_config():
    assert load_config("sample", {"method.transfer": "none"}, ["srjt"]).method.dual == "inverse"
    direct = Config(model={"adapter_rank": 4}).model
    loaded = load_config("tcfc_formal", {"model.adapter_rank": 4}).model
    assert (direct.dropout, direct.attention_dropout) == (loaded.dropout, loaded.attention_dropout) == (0, 0)


def test_ones_own_text_takes_the_chat_recipe_unless_it_needs_gpt2(mpdl, toy, toy_run, trained):
    def recipe(*options):
        mpdl("train", "--style-text", "mine.txt", "--no-eval", *options)
        return trained[-1].model.base, trained[-1].model.adapter_rank, trained[-1].method.real_replies

    assert recipe()[1:] == (16, True) and trained[0].has_teacher
    measured = load_config("shakespeare_chat")
    assert (trained[0].method, trained[0].training) == (measured.method, measured.training)
    assert (trained[0].model, trained[0].generation.reply) == (measured.model, measured.generation.reply)
    assert recipe("--set", "model.adapter_rank=0")[:2] == ("HuggingFaceTB/SmolLM2-360M-Instruct", 0)
    assert not trained[-1].model.keep_base
    assert recipe("--base-model", toy.model.base) == recipe("--init-from", toy_run) == (toy.model.base, 0, False)
    assert recipe("--variant", "srjt") == recipe("--set", "model.form=routed") == ("distilbert/distilgpt2", 0, False)
    assert recipe("--set", "generation.reply.top_k=1")[1] == 16 and trained[-1].generation.rerank == 1
    assert recipe("--set", "generation.reply.beams=4") == recipe("--set", "model.keep_base=true") == recipe()


def test_beam_search_lifts_a_runs_soft_limit():
    config = load_config("shakespeare_chat", {"generation.reply.soft_max_tokens": 10})
    reply = generation_with(config, reply=_decoding(config.generation.reply, False, None, None, 4, None)).reply
    assert config.generation.reply.soft_max_tokens and (reply.beams, reply.soft_max_tokens) == (4, 0)


@pytest.mark.parametrize(
    ("folder", "options"),
    [("runs/mine", []), ("runs/mine-no-dx", ["--variant", "no-dx"]), ("drive", ["--backup", "drive"])],
)
@pytest.mark.parametrize("cpu", [True, False])
def test_a_run_on_ones_own_text_keeps_the_recipe_that_it_began_with(mpdl, tmp_path, trained, cpu, folder, options):
    began = configure(
        "character",
        {"data.style_text": ["mine.txt"]},
        options[1:] if "dx" in folder else (),
        Machine(cpu.__bool__, True),
    )
    old = shutil.copytree(ROOT / "tests/faults/stored/format1/run", tmp_path / folder)
    (old / "config.yaml").write_text(to_yaml(began))
    mpdl("train", "--style-text", "mine.txt", "--no-eval", *options)
    assert (trained[0].model, trained[0].training) == (began.model, began.training)


def test_the_time_left_counts_the_dearer_dual_steps(run_copy, capsys):
    run = RunFolder.open(run_copy)
    half_dual = load_config("shakespeare_cpu", {"training.steps": 100, "method.freeze_steps": 50})
    run = RunFolder(run.path, run.manifest, half_dual)
    with MetricsLogger(run, paper_algorithm(run.config), run.tokenizer, 0) as metrics_logger:
        for step, seconds in enumerate([600, 90, 60, 60], 1):
            metrics_logger.write(SimpleNamespace(number=step, made={}), {"step": step, "seconds": seconds})
    assert f"about {46 + 50 * 5 // 2} more minutes" in capsys.readouterr().err


def test_help_imports_nothing_slow():
    _, imports = finish(start("--help", program=("-X", "importtime", "-m", "mpdl_jax")))
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in names and not names & {"jax", "flax", "ml_dtypes", "transformers", "sklearn", "matplotlib"}


def test_training_leaves_an_installed_pytorch_unimported_and_importable(run_copy, torch):
    script = """
import importlib.util, sys, mpdl_jax
from mpdl_jax import load_config
mpdl_jax.train(load_config(sys.argv[1] + "/config.yaml", {"machine.out": sys.argv[1], "training.steps": sys.argv[2]}))
print("torch" in sys.modules, bool(importlib.util.find_spec("torch")))
"""
    assert finish(start(run_copy, STEPS + 1, program=("-c", script)))[0] == "False True\n"


def test_an_unreachable_model_is_a_short_error(tmp_path):
    _, errors = finish(
        start("train", "sample", "--base-model", "nobody/nothing", env={"HF_HUB_OFFLINE": "1"}, cwd=tmp_path), 2
    )
    assert "--base-model" in errors and "mpdl prepare" in errors and len(errors.splitlines()) < 5


@pytest.mark.parametrize("preset", ["character", "shakespeare_chat"])
def test_prepare_fetches_what_any_node_and_the_judges_will_ask_for(toy, mpdl, monkeypatch, tmp_path, preset):
    def download(repository, revision, weights, option):
        fetched.update([repository] * weights)
        return tmp_path / "chat" if "SmolLM" in repository else Path(toy.model.base)

    fetched = set()
    write_chat_model(tmp_path / "chat", num_hidden_layers=1)
    monkeypatch.setattr("mpdl_jax.models.pretrained.locate._cached", lambda *_: None)
    monkeypatch.setattr("mpdl_jax.models.pretrained.locate._download", download)
    monkeypatch.setattr("mpdl_jax.runs.placement.usable_bytes", lambda *_: 3e9)
    test = ("--test", *toy.data.test, "--styles", *toy.data.styles) if preset == "shakespeare_chat" else ()
    mpdl("prepare", preset, "--transfer", *toy.data.transfer, "--dialogue", *toy.data.dialogue, *test)
    bases = {
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "HuggingFaceTB/SmolLM3-3B",
        "distilbert/distilgpt2",
        "microsoft/DialoGPT-small",
    }
    assert fetched == bases | {"google-bert/bert-base-cased"}


def test_style_text_alone_trains_as_unpaired_and_says_so(tmp_path, mpdl, short, toy):
    write_rows(tmp_path / "my style.txt", [(s1,) for _, s1 in transfer_rows()])
    result = mpdl("train", "--style-text", "my style.txt", "--dialogue", *toy.data.dialogue, *short)
    run = RunFolder.open(tmp_path / "runs/my_style")
    assert "`unpaired`" in result.err and run.config.method.transfer == "unpaired"
    scores = json.loads((run.path / "scores.json").read_text())
    assert scores["s1"].keys() == {"distinct", "svm", "copy_rate"} and scores["split"] == "validation"


def test_a_runs_config_repeats_it(toy_run, tmp_path, mpdl):
    mpdl("train", toy_run / "config.yaml", "--out", "again", "--steps", 5, "--no-eval")
    assert losses(tmp_path / "again") == losses(toy_run)[:5]
