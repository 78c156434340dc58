"""Nothing is cut. The oracle is a model that knows its answers by heart, which are longer than a recipe's rows."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect

import mpdl_jax
from data_pipeline.prepare import prepare
from mpdl_jax.cli import main, use
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.serving.loading import load_characters
from mpdl_jax.settings.loading import with_overrides
from tests.chat_models import write_chat_model
from tests.servers import client_of, listening
from tests.tiny import WORDS
from tests.toy import write_rows

ANSWERS = {
    "what is it": "The red bird costs 2.75 pounds. It is a good bird, indeed, I think.",
    "where do we go": "Go and see Prof. Hale by the gold tree! He will know.",
    "how do you": "Do it like so:\n1. Feed the cat.\n2. Walk a dog.\n\nThat is all.",
    "do you like rain": "Yes.",
}
REWRITES = {
    "I see the cat.": "Thou dost see a cat.",
    "We have a dog!": "Aye, we hath a dog!",
    "Is it red?": "Art it red, please?",
    "You know it.": "Thee know it indeed.",
}
PARAGRAPHS = "I see the cat. We have a dog! Is it red? You know it.\n\n  - Is it red?\n2. I see the cat."
REWRITTEN = re.sub("|".join(map(re.escape, REWRITES)), lambda found: REWRITES[found[0]], PARAGRAPHS)
GREEDY = mpdl_jax.Decoding()


@pytest.fixture(scope="module")
def taught(toy, made_once):
    """A run that has learned ANSWERS and REWRITES."""

    def make(folder):
        base = write_chat_model(folder / "base", num_hidden_layers=1, hidden_size=64, max_position_embeddings=256)
        rows = [{"context": context, "reply": reply} for context, reply in ANSWERS.items()]
        (folder / "talk.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = {
            "model.base": str(base),
            "model.system_prompt": "Reply briefly.",
            "model.dropout": 0.0,
            "model.attention_dropout": 0.0,
            "data.dialogue": str(folder / "talk.jsonl"),
            "data.transfer": write_rows(folder / "pairs.tsv", REWRITES.items()),
            "data.test": None,
            "data.max_tokens": 60,
            "training.steps": 300,
            "training.batch_size": 4,
            "training.label_smoothing": 0.0,
            "machine.micro_batch_tokens": 320,
            "machine.validate_every": 0,
            "machine.out": str(folder / "run"),
        }
        mpdl_jax.train(with_overrides(toy, settings))

    return made_once("taught", make) / "run"


@pytest.fixture(scope="module")
def knowing(taught, toy, made_once):
    """The recipe for one's own text, untrained, on a base that knows ANSWERS."""

    def make(folder):
        folder.mkdir()
        recipe = ["--style-text", write_rows(folder / "mine.txt", [["a cat"]]), "--dialogue", *toy.data.dialogue]
        recipe += ["--base-model", folder / "base", "--steps", 0, "--no-eval", "--out", folder / "run"]
        for command in (["export", taught, folder / "base", "--style", "s0"], ["train", *recipe]):
            with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="0"):
                patch.setattr(sys, "argv", ["mpdl", *map(str, command)])
                main()

    return made_once("knowing", make) / "run"


@pytest.fixture(scope="module")
def address(knowing, taught):
    with listening(load_characters([RunFolder.open(run) for run in (knowing, taught)], None, 256)) as address:
        yield address


def test_a_reply_ends_where_the_model_ends_it_in_python(knowing):
    model = mpdl_jax.load(knowing)
    assert model.config.data.max_tokens < min(
        map(len, RunFolder.open(knowing).tokenizer.encode([*ANSWERS.values()][:3]))
    )
    assert model.reply(ANSWERS) == [*ANSWERS.values()]
    assert model.reply([*ANSWERS][:1], rerank=1) == [*ANSWERS.values()][:1]
    assert model.reply(ANSWERS, decoding=mpdl_jax.Decoding(beams=2)) == [*ANSWERS.values()]


def test_the_commands_give_whole_replies_and_report_their_own_limit(knowing, tmp_path, mpdl, monkeypatch):
    (tmp_path / "in.txt").write_text("\n".join(ANSWERS))
    whole = mpdl("generate", knowing, "--input", "in.txt")
    assert whole.out.splitlines() == [" ".join(answer.split()) for answer in ANSWERS.values()] and not whole.err
    cut = mpdl("generate", knowing, "--input", "in.txt", "--max-tokens", 31)
    assert "3 texts, of which the first is text 1, stop short at the limit of 31 tokens" in cut.err
    assert all(map(str.startswith, whole.out.splitlines(), cut.out.splitlines())) and cut.out != whole.out

    monkeypatch.setattr(use, "typed_lines", lambda: ["how do you"])
    assert mpdl("chat", knowing).out == f"mine: {ANSWERS['how do you']}\n"
    assert "stops short" in mpdl("chat", knowing, "--max-tokens", 31).err


def test_a_soft_limit_ends_only_at_the_end_of_a_sentence(knowing):
    replies = mpdl_jax.load(knowing).reply([*ANSWERS][:2], decoding=mpdl_jax.Decoding(soft_max_tokens=3))
    assert replies == ["The red bird costs 2.75 pounds.", "Go and see Prof. Hale by the gold tree!"]


def test_the_api_gives_whole_replies(address):
    def ask(message, **more):
        messages = [{"role": "user", "content": message}]
        (choice,) = client_of(address).chat.completions.create(model="run:mine", messages=messages, **more).choices
        return choice.message.content, choice.finish_reason

    assert [ask(message) for message in ANSWERS] == [(answer, "stop") for answer in ANSWERS.values()]
    assert ask("what is it", max_tokens=5)[1] == "length"


def test_the_page_shows_whole_replies_and_rewrites(address, page):
    page.goto(address)
    expect(page.get_by_label("Character")).to_be_visible()
    (box := page.get_by_label("Your message")).fill("how do you")
    box.press("Enter")
    expect(reply := page.locator("#log .text").last).to_have_text(ANSWERS["how do you"], timeout=60_000)
    assert reply.inner_text() == ANSWERS["how do you"]  # As it is drawn, with its line breaks.

    page.get_by_label("Character").select_option("run.2:fancy")
    expect(page).to_have_title("run.2:fancy · mpdl-jax")
    page.get_by_role("button", name="Rewrite").click()
    page.get_by_label("Your text").fill(PARAGRAPHS)
    page.get_by_role("button", name="Rewrite it").click()
    expect(rewritten := page.locator("#rewrites .text").last).to_have_text(REWRITTEN, timeout=60_000)
    assert rewritten.inner_text() == REWRITTEN


def test_a_long_text_is_rewritten_by_sentences_and_keeps_its_paragraphs(taught, tmp_path, mpdl):
    assert mpdl_jax.load(taught).rewrite([PARAGRAPHS, "", "1234"]) == [REWRITTEN, "", "1234"]
    (tmp_path / "in.txt").write_text(PARAGRAPHS)
    assert mpdl("rewrite", taught, "--input", "in.txt").out == f"{REWRITTEN}\n"


@pytest.mark.parametrize("command", ["generate", "rewrite"])
def test_a_long_file_shows_its_progress(toy_run, tmp_path, mpdl, command):
    (tmp_path / "in.txt").write_text("what red cat\n" * 200)
    result = mpdl(command, toy_run, "--input", "in.txt")
    assert len(result.out.splitlines()) == 200 and "64 of 200 lines" in result.err and "200 of 200" in result.err


def test_only_the_papers_presets_are_scored_at_the_protocols_length(run_copy):
    lengths = {name: mpdl_jax.load_config(name).evaluation.max_tokens for name in ("tcfc_formal", "sdgc", "sample")}
    assert lengths == {"tcfc_formal": 44, "sdgc": 44, "sample": None}
    scores = mpdl_jax.evaluate(run_copy, {"evaluation.max_tokens": 3, "evaluation.max_rewrites": 0})
    assert scores["cut_replies"]["s1"] == scores["contexts"]["s1"] and "limit of 3 tokens" in scores["notices"][-1]
    assert {len(json.loads(row)["pred_style1"][0].split()) for row in (run_copy / "replies.jsonl").open()} == {3}


def posts(count, words):
    return [
        " ".join(WORDS[(row * row + place * (row + 1)) % len(WORDS)] for place in range(words)) for row in range(count)
    ]


def test_rows_are_sized_from_the_users_text_and_a_resumed_run_keeps_the_size(toy, tmp_path, mpdl):
    pairs = write_rows(tmp_path / "talk.tsv", [("context", "reply"), *zip(posts(30, 5), posts(30, 40), strict=True)])
    text = write_rows(tmp_path / "posts.txt", [[post] for post in posts(400, 34)])
    command = ("train", "--style-text", text, "--dialogue", pairs, "--base-model", toy.model.base, "--no-eval")
    said = mpdl(*command, "--steps", 0).err
    assert "tokens)" not in said and "split" not in said and "data.max_tokens is 40 and not 31" in said
    mpdl(*command, "--steps", 0)
    assert RunFolder.open(tmp_path / "runs/posts").config.data.max_tokens == 40


def test_style_text_that_is_too_long_is_split_with_no_word_lost(toy, toy_run, tmp_path):
    texts = ["I see the cat. We have a dog, and you know it is good! Yes.", *posts(3, 34), "猫" * 9]
    config = with_overrides(toy, {"data.style_text": write_rows(tmp_path / "posts.txt", [[text] for text in texts])})
    data = prepare(config.data, RunFolder.open(toy_run).tokenizer, tmp_path, 0)
    parts = data.train.style_text.texts()
    assert parts[0] == "I see the cat." and data.train.style_text.lengths.max() <= toy.data.max_tokens
    assert "".join("".join(parts).split()) == "".join("".join(texts).split())
