"""Cases that could give a wrong result with exit code 0."""

import io
import json
import re
import resource
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import mpdl_jax
from data_pipeline.files import stream_lines
from data_pipeline.prepare import prepare
from mpdl_jax.inference.export import gguf_file
from mpdl_jax.inference.probe import Probe
from mpdl_jax.inference.weights import Weights
from mpdl_jax.runs.best import Best
from mpdl_jax.runs.checkpoints import Checkpoints
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.serving.loading import load_characters
from mpdl_jax.settings.loading import with_overrides
from tests.accidents import command
from tests.servers import client_of, listening
from tests.toy import (
    CONTEXTS,
    NO_BYTECODE,
    config_file,
    dialogue_rows,
    finish,
    read_log,
    start,
    styled,
    transfer_rows,
    write_rows,
)

CODE_PAGES = {
    "cp1251": "Привет, как дела?\nСегодня хорошая погода.",
    "koi8_r": "Привет, как дела?\nСегодня хорошая погода.",
    "gbk": "今天的雾真大。\n我们等一会儿再走吧。",
    "big5": "今天的霧真大。\n我們等一會兒再走吧。",
    "cp932": "今日は霧が深いですね。\nもう少し待ちましょう。",
    "cp949": "오늘은 안개가 짙네요.\n조금만 기다립시다.",
    "cp1250": "Dzień dobry, jak się masz?\nŻółta łódź płynie po jeziorze.",
    "cp1253": "Καλημέρα, τι κάνεις;\nΟ καιρός είναι καλός.",
    "cp1252": "It’s a café.\ndéjà vu",
}


@pytest.mark.parametrize("encoding", CODE_PAGES)
def test_a_code_page_is_read_right_from_a_file_and_from_a_pipe(tmp_path, mpdl, encoding):
    lines, content = CODE_PAGES[encoding].split("\n"), f"{CODE_PAGES[encoding]}\n".encode(encoding)
    (tmp_path / "a.txt").write_bytes(content)
    assert [json.loads(row)[0] for row in mpdl("data", "a.txt", "--kind", "text", "--dump").out.splitlines()] == lines
    assert list(stream_lines(io.BytesIO(content), "input")) == lines


@pytest.mark.parametrize("encoding", CODE_PAGES)
def test_a_few_lines_in_a_code_page_are_not_drowned_by_english(encoding):
    lines = ["This line is plain English, like most of the file."] * 40 + CODE_PAGES[encoding].split("\n")
    assert list(stream_lines(io.BytesIO("\n".join([*lines, ""]).encode(encoding)), "input")) == lines


def test_utf8_is_not_garbled_by_more_stray_bytes_than_it_has_accents(tmp_path, mpdl):
    (tmp_path / "a.txt").write_bytes("It is a café.\n".encode() + b"He said \x93hello\x94.\n")
    assert "line 2: the text is UTF-8" in mpdl("data", "a.txt", "--kind", "text", code=2).err
    with pytest.raises(mpdl_jax.UserError, match="line 20002: this is UTF-8"):
        list(stream_lines(io.BytesIO(b"\xa35 for tea\n" + b"plain\n" * 20000 + "a café\n".encode()), "input"))


def test_an_option_with_two_values_is_refused(mpdl):
    assert "--speaker is given twice" in mpdl("train", "--speaker", "A", "--speaker=B", code=2).err


@pytest.mark.parametrize("text", ["It’s a café", "Привет, как дела?", "Hello there.\n" * 9000 + "naïve"], ids=len)
def test_utf8_with_a_stray_byte_is_refused_at_its_line(tmp_path, mpdl, text):
    (tmp_path / "a.txt").write_bytes(content := text.encode() + b"\nsee \x92 here\n")
    place = f"line {text.count(chr(10)) + 2}: the text is UTF-8, but the byte 0x92 after 'see '"
    assert place in mpdl("data", "a.txt", "--kind", "text", code=2).err
    with pytest.raises(mpdl_jax.UserError, match=place):
        list(stream_lines(io.BytesIO(content), "input"))


@pytest.fixture
def broken_weights(monkeypatch):
    """One number in each matrix of the stored towers is NaN."""

    def restore(self, *arguments, plain=Checkpoints.restore):
        return jax.tree.map(
            lambda array: array.at[0, 0].set(np.nan) if array.ndim == 2 else array, plain(self, *arguments)
        )

    monkeypatch.setattr(Checkpoints, "restore", restore)


def test_numbers_that_are_not_finite_give_an_error_and_no_text(run_copy, broken_weights, tmp_path, mpdl):
    (tmp_path / "in.txt").write_text("what red cat\n")
    for options in (["generate"], ["generate", "--greedy"], ["generate", "--beam", 2], ["rewrite"]):
        result = mpdl(*options, run_copy, "--input", "in.txt", code=2)
        assert "not finite" in result.err and not result.out
    assert "not finite" in mpdl("evaluate", run_copy, code=2).err + mpdl("export", run_copy, "out", code=2).err
    assert "not finite" in mpdl("serve", run_copy, "--port", 17861, code=2).err


def test_the_server_fails_a_greedy_reply_whose_logits_are_not_finite(toy_run):
    (character,) = load_characters([RunFolder.open(toy_run)], None, 128)
    weights = character.scheduler.forward._weights
    character.scheduler.forward._weights = jax.tree.map(lambda array: array * np.nan, weights)
    with listening([character]) as address, pytest.raises(Exception, match=r"500.*not finite"):
        messages = [{"role": "user", "content": "what red cat"}]
        client_of(address).chat.completions.create(model="run:fancy", messages=messages, temperature=0)


def test_generation_computes_in_the_runs_type(toy_run):
    weights = Weights(RunFolder.open(toy_run, {"machine.compute_type": "bfloat16"}))
    assert "bfloat16" in {str(array.dtype) for array in jax.tree.leaves(weights.tower(0))}


def test_the_advice_for_a_peft_adapter_gives_a_base_that_has_it(toy, tmp_path, mpdl, torch):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base = shutil.copytree(toy.model.base, tmp_path / "base")
    lora = peft.LoraConfig(
        target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), lora)
    adapted.save_pretrained("trainer/checkpoint-500")
    shutil.copytree("trainer/checkpoint-500", shutil.copytree(base, "both"), dirs_exist_ok=True)
    (tmp_path / "trainer/checkpoint-60").mkdir()
    train = ("train", config_file(tmp_path, toy), "--steps", 0, "--no-eval", "--base-model")
    expected = adapted.merge_and_unload().transformer.h[0].attn.c_attn.weight.detach().numpy()
    for folder in ("both", "trainer/checkpoint-500", "trainer"):
        (advice,) = re.findall(r"^  python (-c .*)", mpdl(*train, folder, code=2).err, re.M)
        script, *arguments = shlex.split(advice)[1:]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["-c", *arguments])
            exec(script, {})
        mpdl(*train, "merged", "--out", "run")
        found = RunFolder.open(tmp_path / "run").base().tensors["h.0.attn.c_attn.weight"]
        np.testing.assert_allclose(found, expected, atol=1e-6)
        shutil.rmtree("merged"), shutil.rmtree("run")


def test_a_trainers_folder_is_answered_with_its_newest_checkpoint(toy, tmp_path, mpdl):
    for step in (60, 500):
        shutil.copytree(toy.model.base, tmp_path / f"out/checkpoint-{step}")
    assert (
        f"--base-model {tmp_path}/out/checkpoint-500."
        in mpdl("train", config_file(tmp_path, toy), "--base-model", "out", code=2).err
    )


def test_a_run_whose_local_base_has_moved_resumes_without_the_hub(toy, tmp_path, mpdl, monkeypatch):
    shutil.copytree(toy.model.base, tmp_path / "base")
    train = ("train", config_file(tmp_path, toy), "--base-model", "base", "--no-eval", "--steps")
    mpdl(*train, 0)
    (tmp_path / "base").rename(tmp_path / "elsewhere")
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: pytest.fail("The hub was asked."))
    mpdl(*train, 1)


def test_a_short_run_does_not_keep_the_base_unless_it_is_told_to():
    def keeps(**typed):
        changes = {key.replace("__", "."): value for key, value in typed.items()}
        return mpdl_jax.load_config("shakespeare_chat", changes, teacher="none").model.keep_base

    assert keeps() and keeps(training__steps=200) and keeps(training__steps=24, model__keep_base=True)
    assert not keeps(training__steps=24) and not keeps(training__batch_size=2) and not keeps(method__freeze_steps=60)


def test_a_setting_that_is_given_twice_must_agree(toy, tmp_path, mpdl):
    train = ("train", config_file(tmp_path, toy), "--no-eval")
    for twice in (
        ("--set", "seed=1", "--set", "seed=2"),
        ("--set", "training.steps=1", "--steps", 2),
        ("--set", "training={steps: 1}", "--set", "training.steps=2"),
        ("--set", "data.dialogue=a.tsv", "--dialogue", "b.tsv"),
    ):
        assert "is given twice" in mpdl(*train, *twice, code=2).err
    mpdl(*train, "--set", "training.steps=0", "--set", "training.steps=0", "--steps", 0)
    (tmp_path / "a.yaml").write_text("training:\n  steps: 3\nseed: 1\ntraining:\n  batch_size: 2\n")
    assert "line 4: training is given twice" in mpdl("train", "a.yaml", code=2).err


@pytest.mark.parametrize("name", ["a.tsv", "a.jsonl"])
def test_a_style_column_is_never_read_as_one_style(tmp_path, mpdl, name):
    def read(labels, *options, code=0):
        rows = [{"style": label, "text": f"It is line {number}."} for number, label in enumerate(labels)]
        write_rows(tmp_path / "a.tsv", [rows[0], *(row.values() for row in rows)])
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return mpdl("data", name, "--kind", "text", "--dump", *options, code=code)

    three = ["pirate", "robot", "poet", "Pirate"]
    assert "3 styles: pirate (2), robot (1), poet (1). Choose one with --styles everyday" in read(three, code=2).err
    chosen = read(three, "--styles", "everyday", "pirate")
    assert re.findall(r"\d", chosen.out) == ["0", "3"] and "2 (of another style" in chosen.err
    assert re.findall(r"\d", read(["informal", "formal"]).out) == ["1"]
    assert len(read(["pirate"] * 2).out.splitlines()) == 2


def test_a_test_file_with_three_styles_is_refused(tmp_path, mpdl):
    write_rows(tmp_path / "a.tsv", [(label, "How so?", "Just so.") for label in ("informal", "formal", "shakespeare")])
    assert "'formal' and 'shakespeare' would be one style" in mpdl("data", "a.tsv", "--kind", "test", code=2).err


def test_with_style_text_alone_validation_measures_the_styled_replies(toy, tmp_path):
    text = write_rows(tmp_path / "mine.txt", [pair[1:] for pair in transfer_rows()])
    settings = {"data.transfer": None, "data.style_text": text, "machine.out": str(tmp_path / "run")}
    settings |= {"training.steps": 60, "method.freeze_steps": 0, "machine.validate_every": 20}
    run = mpdl_jax.train(with_overrides(toy, settings))
    losses = {row["step"]: row["validation_style"] for row in read_log(run) if "validation_dia" in row}
    assert losses[60] < losses[20]

    rows = [{"step": 1, "validation_dia": 1.0}, *({"step": n, "validation_dia": 9.0 - 2 * n} for n in (2, 3))]
    rows[1]["validation_style"], rows[2]["validation_style"] = 2.0, 2.5
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert Best(RunFolder.open(run), None).step == 2


def test_a_speakers_held_out_lines_are_not_trained_on_as_replies(toy, toy_run, tmp_path):
    (tmp_path / "play.txt").write_text("".join(f"ANN: {c}\nMOLE: {styled(r)}\n\n" for c, r in dialogue_rows()))
    config = with_overrides(toy, {"data.style_text": str(tmp_path / "play.txt"), "data.speaker": "Mole"})
    data = prepare(config.data, RunFolder.open(toy_run).tokenizer, tmp_path, 0)
    held_out = set(data.validation.style_text.texts())
    assert held_out and not held_out & set(data.train.styled_pairs[1].texts())
    assert set(data.validation.styled_pairs[1].texts()) == held_out


def test_test_text_that_was_trained_on_is_named_in_the_scores_and_the_tables(toy_run, tmp_path, mpdl):
    scores = json.loads((toy_run / "scores.json").read_text())
    assert {overlap["role"] for overlap in scores["overlaps"]} == {"dialogue", "transfer"}
    mpdl("compare", toy_run, toy_run / "replies.jsonl", "--out", "table")
    for path in (toy_run / "report.html", *tmp_path.glob("table.*")):
        assert "also in the dialogue training data" in path.read_text(), path
        assert str(toy_run.parent) not in path.read_text().replace("\\_", "_"), path


def test_a_run_without_the_style_discriminator_reranks_without_it(run_copy, monkeypatch):
    (run_copy / "config.yaml").write_text(
        (run_copy / "config.yaml").read_text().replace("use_dy: true", "use_dy: false")
    )
    monkeypatch.setattr(Probe, "logits", lambda _, name, *__: pytest.fail(f"{name} was asked."))
    assert all(mpdl_jax.load(run_copy).reply(CONTEXTS[:4], rerank=4))


def test_transformers_decodes_an_export_with_the_runs_settings(run_copy, tmp_path, mpdl, torch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    config = (run_copy / "config.yaml").read_text().replace("beams: 1", "beams: 3")
    config = config.replace("min_tokens: 1", "min_tokens: 7").replace("no_repeat_ngram: 0", "no_repeat_ngram: 4")
    (run_copy / "config.yaml").write_text(config)
    mpdl("export", run_copy, "out")
    tokenizer, oracle = AutoTokenizer.from_pretrained("out"), AutoModelForCausalLM.from_pretrained("out")
    settings = oracle.generation_config
    assert (settings.num_beams, settings.min_new_tokens, settings.no_repeat_ngram_size) == (3, 7, 4)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "what red cat"}], return_tensors="pt")
    assert oracle.generate(**inputs).shape[1] - inputs["input_ids"].shape[1] > 7
    mpdl("export", run_copy, "rewriter", "--rewrite")
    assert "no_repeat" not in (tmp_path / "rewriter/generation_config.json").read_text()


def test_two_exports_at_once_get_a_modelfile_each(toy_run, tmp_path, monkeypatch):
    def meanwhile(model, tensors=gguf_file._tensors):
        monkeypatch.setattr(gguf_file, "_tensors", tensors)
        assert command("export", toy_run, tmp_path / "b.gguf", "--format", "gguf") is None
        return tensors(model)

    monkeypatch.setattr(gguf_file, "_tensors", meanwhile)
    assert command("export", toy_run, tmp_path / "a.gguf", "--format", "gguf") is None
    for name in "ab":
        recipe = re.search(r"--file (\S+)", (tmp_path / f"{name}.md").read_text())[1]
        assert f'FROM "./{name}.gguf"' in (tmp_path / recipe).read_text()


def test_a_quote_in_an_exports_name_breaks_no_command(toy_run, tmp_path, mpdl):
    mpdl("export", toy_run, name := "Long John's `$x`.gguf", "--format", "gguf")
    (line,) = re.findall(r"llama-server .*", Path(name).with_suffix(".md").read_text())
    said = subprocess.run(["sh", "-c", line.replace("llama-server --model", "ls")], capture_output=True, text=True)
    assert said.stdout == f"{name}\n"
    assert "Name it the one.gguf" in mpdl("export", toy_run, 'the "one".gguf', "--format", "gguf", code=2).err


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.parametrize("name", ["model", "model.gguf"])
def test_an_export_to_a_full_disk_says_so_and_leaves_nothing(toy_run, tmp_path, name):
    process = start(
        "export", toy_run, tmp_path / name, "--format", "gguf" if "." in name else "transformers", env=NO_BYTECODE
    )
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (40_000, 40_000))
    _, errors = finish(process, 2)
    assert "Free some disk space" in errors and "Traceback" not in errors and not list(tmp_path.iterdir())
