"""A script, several files, and the options that settle a refusal, in `mpdl train`."""

import json
import shutil

import mpdl_jax
from data_pipeline.prepare import prepare
from mpdl_jax.cli import use
from mpdl_jax.entry_point import SEPARATOR, join_files
from mpdl_jax.method import X_TO_S, paper_algorithm
from mpdl_jax.method.batch import draw_batch
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import with_overrides
from tests.toy import ROOT, config_file, dialogue_rows, styled, write_rows

PAIRS = [(context, styled(reply)) for context, reply in dialogue_rows()[::3]]
SCRIPT = "".join(f"ANN: {context}\nMOLE: [Bows] {reply}\nANN: I see the cat\n\n" for context, reply in PAIRS)


def test_a_speaker_of_a_script_trains_and_chats(toy, tmp_path, mpdl, monkeypatch):
    (tmp_path / "play.txt").write_text(SCRIPT)
    command = ("train", "--style-text", "play.txt", "--dialogue", *toy.data.dialogue, "--base-model", toy.model.base)
    command += ("--steps", 3, "--batch-size", 7, "--set", "data.max_tokens=9", "--set", "evaluation.relevance=false")
    assert "Choose one of: ANN (128), MOLE (64)" in mpdl(*command, "--speaker", "Rat", "--no-eval", code=2).err
    said = mpdl(*command, "--speaker", "Mole", "--set", "evaluation.bert=false").err
    assert f"context: {PAIRS[0][0]}  |  reply: {PAIRS[0][1]}" in said and f"text: {PAIRS[0][1]}" in said
    assert said.count("read as: ") == 3 and said.count("  text: ") == 3
    assert mpdl_jax.load(tmp_path / "runs/Mole").config.data.styles == ("everyday", "Mole")
    monkeypatch.setattr(use, "typed_lines", lambda: ["where red cat"])
    assert mpdl("chat", "runs/Mole").out.strip()


def test_the_speakers_replies_are_trained_in_the_style_and_not_as_everyday_ones(toy, toy_run, tmp_path):
    (tmp_path / "play.txt").write_text(SCRIPT)
    config = with_overrides(toy, {"data.dialogue": str(tmp_path / "play.txt"), "data.speaker": "mole"})
    tokenizer = RunFolder.open(toy_run).tokenizer
    corpora = prepare(config.data, tokenizer, tmp_path, 0).train
    assert set(corpora.replies.texts()) == {"I see the cat"}
    assert set(corpora.style_text.texts()) <= {reply for _, reply in PAIRS}
    losses = paper_algorithm(config).terms["dia"].pairs(draw_batch(config, corpora, tokenizer, 1), {})
    (found,) = [pairs for pairs in losses if pairs.mapping == X_TO_S]
    assert set() < set(zip(*map(tokenizer.decode, found[1:3]), strict=True)) <= set(PAIRS)


def test_a_corpus_option_may_be_repeated_or_list_its_files():
    given = ["train", "--style-text", "a", "b", "sample", "--seed", "1", "--style-text=c", "--test", "d", "e"]
    assert join_files(given) == [
        "train",
        "--style-text",
        SEPARATOR.join("abc"),
        "sample",
        "--seed",
        "1",
        "--test",
        "d",
        "e",
    ]


def test_what_settles_a_refusal_can_be_given_for_each_corpus(toy, tmp_path, mpdl):
    talk = write_rows(tmp_path / "talk.tsv", [("Antwort", "Frage"), *((b, a) for a, b in dialogue_rows())])
    command = ("prepare", config_file(tmp_path, toy), "--no-eval", "--dialogue", talk)
    assert "--columns" in mpdl(*command, code=2).err
    first = "context: what red cat  |  reply: I like the red dog"
    assert first in mpdl(*command, "--columns", "Frage,Antwort").out
    command += ("--transfer", *toy.data.transfer)
    assert "--set data.reading.CORPUS.columns=Frage,Antwort" in mpdl(*command, "--columns", "Frage,Antwort", code=2).err
    assert first in mpdl(*command, "--set", "data.reading.dialogue.columns=Frage,Antwort").out


def test_a_released_run_says_when_its_file_may_now_be_read_differently(tmp_path, mpdl, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/faults/stored/format1", tmp_path / "old"))
    manifest = json.loads((path := tmp_path / "old/run/run.json").read_text())
    manifest["checksums"]["dialogue"] = "0" * 64
    path.write_text(json.dumps(manifest))
    assert "this release reads it differently" in mpdl("evaluate", "run", code=2).err
