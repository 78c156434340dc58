"""Several target styles in one run."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import logit

import mpdl_jax
from mpdl_jax.runs.folder import TEACHER, RunFolder
from mpdl_jax.runs.sharing import shareable
from mpdl_jax.serving.loading import load_characters
from mpdl_jax.settings.loading import with_overrides
from tests.chat_models import write_chat_model
from tests.servers import CONTEXT, client_of, listening, messages_of
from tests.teacher.mock import mock_teacher
from tests.toy import (
    CONTEXTS,
    GREEDY,
    SHORT,
    STYLED,
    assert_same_run,
    config_file,
    everyday_replies,
    losses,
    read_log,
    transfer_rows,
    write_rows,
)

WORDS = {
    "fancy": STYLED,
    "royal": {"I": "we", "the": "a", "cat": "yes", "dog": "no", "bird": "not", "fish": "is"},
    "blunt": {"I": "you", "the": "it", "cat": "are", "dog": "do", "bird": "how", "fish": "what"},
}
ASKED = CONTEXTS[::5]


def said(style, text):
    return " ".join(WORDS[style].get(word, word) for word in text.split())


def pairs_of(style, folder):
    return write_rows(folder / f"{style}.tsv", [(plain, said(style, plain)) for plain, _ in transfer_rows()])


def lines_of(style, folder):
    return write_rows(folder / f"{style}.txt", [(f"Well, {said(style, plain)}.",) for plain, _ in transfer_rows()])


@pytest.fixture(scope="module")
def three(toy, made_once):
    def make(folder):
        files, alone = {style: pairs_of(style, folder) for style in WORDS}, with_overrides(toy, {"data.transfer": None})
        settings = {"training.steps": 900, "method.freeze_steps": 660, "machine.out": str(folder / "run")}
        mpdl_jax.evaluate(mpdl_jax.train(alone, settings | {"machine.save_every": 900}, style_of=files))

    return made_once("three styles", make) / "run"


@pytest.mark.parametrize("style", WORDS)
def test_each_style_is_spoken_rewritten_and_weighed_with_its_own_words_alone(three, style):
    model, plain = mpdl_jax.load(three), [everyday_replies(context)[0] for context in ASKED]
    for context, reply in zip(ASKED, model.reply(ASKED, style, decoding=GREEDY), strict=True):
        assert reply in [said(style, text) for text in everyday_replies(context)]
    assert model.rewrite(plain, style) == [said(style, text) for text in plain]
    assert model.rewrite([said(style, text) for text in plain], "everyday") == plain
    weights = {one: np.mean(model.weigh([said(one, text) for text in plain], style=style)) for one in WORDS}
    assert max(weights, key=weights.get) == style


def test_a_mix_lies_between_its_styles(three, mpdl):
    def reply(style, **more):
        return mpdl_jax.load(three).reply(ASKED, style, decoding=GREEDY, **more)

    assert reply("fancy=99+royal=1") == reply("s1") != reply("fancy=1+royal=99") == reply("s2")
    model = mpdl_jax.load(three)
    ends = [model.weigh(ASKED, style=style) for style in ("fancy", "royal")]
    np.testing.assert_allclose(logit(model.weigh(ASKED, style="fancy+royal")), logit(ends).mean(0), atol=1e-3)
    assert reply("blunt", strength=0) == reply("everyday")
    assert "Or mix two" in mpdl("generate", three, "--style", "fancy+everyday", code=2).err
    assert "above 0" in mpdl("generate", three, "--style", "fancy=-1+royal", code=2).err


def test_each_style_has_its_scores_its_report_and_its_place_in_a_backup(three, mpdl, tmp_path):
    run = shutil.copytree(three, tmp_path / "run")
    for style, folder in zip(WORDS, (run, run / "styles/royal", run / "styles/blunt"), strict=True):
        scores = json.loads((folder / "scores.json").read_text())
        assert scores["styles"][1] == style and scores["s1"]["svm"] > 90 and scores["differences"] == []
        assert said(style, "the") in (folder / "replies.jsonl").read_text() and (folder / "report.html").is_file()
    assert "styles/blunt/report.html" in (run / "report.html").read_text()
    assert str(three.parent) not in (run / "report.html").read_text()
    mpdl("evaluate", run, "--style", "royal", "--set", "seed=1", "--backup", "copy")
    (earlier,) = (tmp_path / "copy/styles/royal/results").iterdir()
    table = json.loads(mpdl("compare", run / "styles/royal", earlier, "--json").out)
    assert "Replies in blunt" in mpdl("compare", run, "copy", "--style", "blunt").out
    assert table["s1"]["royal"]["svm"]["value"] > 90 and not (run / "results").exists()


def test_each_style_is_served_and_exported(three, torch, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    styles = ["everyday", *WORDS, "royal=9+blunt=1"]
    expected = [mpdl_jax.load(three).reply(ASKED[:1], style, decoding=GREEDY)[0] for style in styles]
    with listening(load_characters([RunFolder.open(three)], None, CONTEXT)) as address, client_of(address) as client:
        assert [model.id for model in client.models.list()] == [f"run:{style}" for style in styles[:4]]
        asked = {"messages": messages_of(ASKED[0]), "temperature": 0}
        answers = [client.chat.completions.create(model=f"run:{style}", **asked) for style in styles]
    assert [answer.choices[0].message.content for answer in answers] == expected
    folder = mpdl_jax.export(three, tmp_path / "blunt", style="blunt")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages_of(ASKED[0]), return_tensors="pt", return_dict=True)
    made = AutoModelForCausalLM.from_pretrained(folder).generate(**ids, do_sample=False, max_new_tokens=9)
    assert tokenizer.decode(made[0, ids["input_ids"].shape[1] :], skip_special_tokens=True).strip() == expected[3]


def test_one_style_of_is_the_plain_run_to_the_bit(toy, tmp_path):
    config = with_overrides(toy, SHORT | {"data.styles": ["everyday", "fancy"], "data.transfer": None})
    plain = mpdl_jax.train(config, transfer=toy.data.transfer, out=tmp_path / "plain")
    assert_same_run(plain, mpdl_jax.train(config, style_of={"fancy": toy.data.transfer}, out=tmp_path / "named"))


def test_text_beside_pairs_resumes_exactly_and_a_further_style_compiles_nothing(toy, mpdl, tmp_path, caplog):
    more = ["--style-of", f"royal={lines_of('royal', tmp_path)}", "--style-of", f"blunt={pairs_of('blunt', tmp_path)}"]
    given = config_file(tmp_path, toy, SHORT | {"training.steps": 7, "method.freeze_steps": 3})
    more = ["--style-of", f"fancy={toy.data.transfer[0]}", *more]
    assert "no transfer pairs for royal" in mpdl("train", given, *more, "--out", "whole", "--no-eval").err
    schedule = ("--set", "training.warmup_steps=50", "--freeze-steps", 3)
    mpdl("train", given, *more, "--out", "parts", "--no-eval", "--steps", 5, *schedule)
    mpdl("train", "parts", "--no-eval", "--steps", 7)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    log = read_log(tmp_path / "whole")
    assert [row["style"] for row in log] == [1, 2, 3, 1, 2, 3, 1]
    assert "another experiment" in mpdl("train", given, *more[:2], *more[4:], *more[2:4], "--out", "whole", code=2).err

    def compiled_after(row):
        jax.config.update("jax_log_compiles", 4 < row["step"] < 7)

    config = with_overrides(RunFolder.open(tmp_path / "whole").config, {"machine.out": str(tmp_path / "watched")})
    mpdl_jax.train(config, callbacks=[compiled_after])
    assert "Compiling" not in caplog.text


def test_a_teacher_writes_for_each_style_and_its_files_train_the_same_run_again(chat, tmp_path):
    settings = SHORT | {"teacher.messages": 16, "data.max_tokens": 24, "evaluation.max_contexts": 4}
    with mock_teacher() as teacher:
        run = mpdl_jax.train(
            with_overrides(chat, settings | {"model.keep_base": True}),
            style_of={"also": chat.data.transfer, "too": chat.data.transfer},
            transfer=chat.data.transfer,
            teacher=teacher.url,
            out=tmp_path / "run",
        )
    assert sorted(path.parent.name for path in run.rglob("teacher.jsonl")) == ["also", "run", "too"]
    assert "rival" in mpdl_jax.evaluate(run, style="too")

    own = {name: [*chat.data.transfer, run / "styles" / name / TEACHER] for name in ("also", "too")}
    again = mpdl_jax.train(
        with_overrides(chat, settings | {"model.keep_base": True}),
        style_of=own,
        transfer=chat.data.transfer,
        styled_dialogue=run / TEACHER,
        out=tmp_path / "again",
    )
    assert losses(again) == losses(run)


def test_a_further_style_shows_no_more_of_a_chat_than_the_first(three):
    run = RunFolder.open(three, {"name": "Ann", "teacher.persona": "You are Ann.", "own.list": "/home/ann/words"})
    run = replace(run, manifest=run.manifest.model_copy(update={"chat": True}))
    shown = shareable(run.of_style(1)).config
    assert "ann" not in shown.model_dump_json().lower() and shown.data.styles[1] == "royal"


def test_a_character_gives_each_style_as_many_steps_as_it_would_get_alone(toy, tmp_path):
    files = {style: lines_of(style, tmp_path) for style in WORDS}
    one, three = (
        mpdl_jax.load_config("character", style_of=dict(list(files.items())[:n]), base_model=toy.model.base)
        for n in (1, 3)
    )
    assert (three.training.steps, three.method.freeze_steps) == (3 * one.training.steps, 3 * one.method.freeze_steps)
    assert three.name == "fancy+royal+blunt" and three.data.more_styles[0].style_text == (files["royal"],)


def test_a_run_that_starts_from_a_smollm3_keeps_its_pace_and_its_base(chat, tmp_path):
    base = write_chat_model(tmp_path / "base", model_type="smollm3", num_hidden_layers=1, pad_token_id=None)
    first = mpdl_jax.train(with_overrides(chat, {"model.base": str(base)}), steps=0, out=tmp_path / "first")
    fresh, further, other = (
        mpdl_jax.load_config("character", transfer=chat.data.transfer, **start)
        for start in ({"base_model": base}, {"init_from": first}, {"base_model": chat.model.base})
    )
    assert further.training == fresh.training != other.training and further.model.base == str(base)
