"""Secrets are not trained on, and what is made for sharing names no file, path or contact."""

import json
import re
import shutil

import numpy as np
import pytest

import mpdl_jax
from data_pipeline.private import secret_in
from mpdl_jax.evaluation.report import examples
from mpdl_jax.inference.generator import Generated, Generator
from mpdl_jax.runs.folder import RunFolder
from tests.toy import config_file, dialogue_rows, read_log, styled

NAME = "WhatsApp Chat with Brida +1 555 555 0142.txt"
SECRETS = {
    "a password": [
        *("The password is Gull!Harbour77", "my password is swordfish", "wifi pw: bluehouse", "the PIN is 4821"),
        *("hunter2 is the password", "密码是abc123", "the password for the shop is tulip", "Gull!Harbour77"),
        *("my password is darling", "my pass is hunter2", "I changed the password to swordfish", "wifi is Harbour77"),
        "the password was swordfish",
    ],
    "a phone number": [
        *("Ring +1 555 555 0142", "call 555-0142", "(415) 555-2671", "I'm on 07700 900123 now", "0171 2345678"),
        *("我的手机13812345678", "+44\xa020\xa07946\xa00958", "tel:4155552671"),
        *("No.07700900123", "wa.me/447700900123", "It's 555-0142"),
    ],
    "an e-mail address": ["write to brida.holm@example.org.", "brida(at)example.org"],
    "a card or account number": [
        *("4111 1111 1111 1111 12/27", "378282246310005", "DE89 3704 0044 0532 0130 00", "card no.4111111111111111"),
        *("4111  1111  1111  1111", "de89 3704 0044 0532 0130 00"),
    ],
    "a key": ["AKIAIOSFODNN7EXAMPLE", "use hf_" + "abcDEF" * 6, "-----BEGIN RSA PRIVATE KEY-----"],
}
HARMLESS = [
    *("I forgot my password again", "my password is wrong", "What is the password?", "It costs 2.75 pounds"),
    *("on 2024-05-14 10:30", "1 000 000 000 stars", "In 1914-1918", "pi is 3.14159265358", "from 10.30 - 11.45"),
    *("See https://example.org/dQw4w9WgXcQ?t=10s", "@bob hi", "1 2 3 4 5 6 7 8 9 10", "4111 1111 1111 1112"),
    *("Tell me about 1939-1945", "The ring cost 1250000 crowns", "my password was changed", "from 500-1000 men"),
]


def test_secrets_are_found_and_everyday_numbers_are_not():
    assert {text: secret_in(text) for texts in SECRETS.values() for text in texts} == {
        text: kind for kind, texts in SECRETS.items() for text in texts
    }
    assert [text for text in HARMLESS if secret_in(text)] == []
    assert secret_in("tulipfield", "what's the wifi password?") and not secret_in("no idea, sorry", "the password?")
    assert not secret_in("Absolutely.", "Did you reset your password?")


@pytest.mark.parametrize("labels", [("", "", ""), ("Ansel: ", "Brida: ", "Brida: ")])
def test_a_password_that_answers_a_question_late_is_left_out(tmp_path, labels):
    said = ["what is the wifi password?", "hang on", "Tulip4477"]
    (tmp_path / "a.txt").write_text("".join(f"{label}{text}\n" for label, text in zip(labels, said, strict=True)))
    assert mpdl_jax.read(tmp_path / "a.txt", "text") == [(text,) for text in said[:2]]


def test_lines_of_name_and_text_are_taken_for_a_chat_unless_they_are_plainly_a_play(tmp_path):
    said = "Ansel: Has it left?\nBrida: Not yet.\n" * 3
    for text, style in ((said, "styled"), (f"ACT I\n{said}", "Brida")):
        (tmp_path / "Brida Holm.txt").write_text(text)
        config = mpdl_jax.load_config(
            "character", {"data.style_text": tmp_path / "Brida Holm.txt", "data.speaker": "Brida"}
        )
        assert config.data.styles[1] == style and config.style_index("Brida") == 1


def write_chat(path, pairs):
    said = (line for context, reply in pairs for line in (f"Ansel: {context}", f"Brida: {reply}"))
    path.write_text("".join(f"5/14/24, 9:00 AM - {line}\n" for line in said))
    return path


def test_records_with_secrets_are_left_out_and_counted_unless_they_are_to_be_kept(tmp_path, mpdl):
    pairs = [("The password?", "Gull77"), ("Well?", "Ring +1 555 555 0142"), ("Has it left?", "No."), ("Oh.", "Yes.")]
    command = ("data", write_chat(tmp_path / "chat.txt", pairs), "--speaker", "Brida", "--dump", "--kind")
    result = mpdl(*command, "text")
    assert result.out.split() == ['["No."]', '["Yes."]']
    assert "1 (holds a password" in result.err and "1 (holds a phone number" in result.err
    talk = mpdl(*command, "dialogue", "--history", 4).out
    assert "Has it left?" in talk and "Gull" not in talk and "555" not in talk
    assert len(mpdl(*command, "text", "--private", "keep").out.splitlines()) == 4


@pytest.fixture
def chat_run(toy, tmp_path, mpdl):
    pairs = [(context, styled(reply)) for context, reply in dialogue_rows()] + [("the cat", "see a@example.org")]
    chat, base = write_chat(tmp_path / NAME, pairs), shutil.copytree(toy.model.base, tmp_path / "bridas-base")
    command = ("train", "--style-text", chat, "--dialogue", chat, "--speaker", "Brida", "--base-model", base)
    command += ("--steps", 3, "--batch-size", 7, "--set", "data.max_tokens=9", "--set", "evaluation.relevance=false")
    assert "holds an e-mail address" in mpdl(*command, "--set", "generation.max_tokens=9").err
    return tmp_path / "runs/Brida"


def assert_nothing_private_is_shared(run, tmp_path, mpdl):
    mpdl("export", run, "ship/model")
    mpdl("export", run, "ship/model.gguf")
    report = re.sub(r"base64,[^\"]+", "", (run / "report.html").read_text())
    shared = {path.name: path.read_bytes() for path in (tmp_path / "ship").rglob("*") if path.is_file()}
    for name, content in (shared | {"report": report.encode()}).items():
        for private in ("brida", "whatsapp", "555 0142", "555_0142", "example.org", str(tmp_path.parent).lower()):
            assert private.encode() not in content.lower(), (name, private)
    assert not [text for pair in dialogue_rows() for text in (pair[0], styled(pair[1])) if text in report]
    assert report.count('class="reply"') > 12


def test_a_run_on_a_chat_shares_nothing_private(chat_run, tmp_path, mpdl, monkeypatch):
    assert RunFolder.open(chat_run).config.data.styles == ("everyday", "styled")
    assert "example.org" not in json.dumps(read_log(chat_run, "pseudo.jsonl"))
    assert_nothing_private_is_shared(chat_run, tmp_path, mpdl)

    def recite(self, contexts, *_):
        texts = ["Thanks, Brida", "thou see thy red moon", "Call 555-0142", *["I am a cat"] * len(contexts)]
        return Generated(texts[: len(contexts)], [True] * len(contexts))

    monkeypatch.setattr(Generator, "reply", recite)
    mpdl("report", chat_run)
    report = (chat_run / "report.html").read_text()
    assert report.count(examples.WITHHELD) == 2 * 3 and report.count("I am a cat") == 2 * (examples.EXAMPLES - 3)


def test_a_run_that_begins_with_a_chats_weights_shows_no_replies(chat_run, toy, mpdl, monkeypatch, tmp_path):
    monkeypatch.setattr(
        Generator, "reply", lambda _, asked, *__: Generated(["Brida"] * len(asked), np.ones(len(asked), bool))
    )
    mpdl(
        "train",
        config_file(tmp_path, toy, {"data.test": None}),
        "--base-model",
        "bridas-base",
        "--init-from",
        chat_run,
        "--steps",
        0,
    )
    report = (tmp_path / "runs/toy/report.html").read_text()
    assert "Brida" not in re.sub(r"base64,[^\"]+", "", report) and examples.UNCHECKED in report


def test_a_released_run_that_was_named_after_a_contact_shares_nothing_private(chat_run, tmp_path, mpdl):
    manifest, config = json.loads((chat_run / "run.json").read_text()), (chat_run / "config.yaml").read_text()
    (chat_run / "run.json").write_text(json.dumps(manifest | {"chat": None, "format": 2, "first_format": 2}))
    (chat_run / "config.yaml").write_text(config.replace("- styled", "- Brida"))
    mpdl("evaluate", chat_run)
    assert_nothing_private_is_shared(chat_run, tmp_path, mpdl)


def test_a_report_quotes_no_training_text_of_the_users_own(run_copy, mpdl):
    mpdl("report", run_copy)
    report = (run_copy / "report.html").read_text()
    assert not [text for _, reply in dialogue_rows() for text in (reply, styled(reply)) if text in report]
