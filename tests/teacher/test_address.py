"""A teacher at an address: a real server, and one that fails in each way."""

import gc

import jax
import pytest

import mpdl_jax
from mpdl_jax.inference.prompting import remote
from mpdl_jax.inference.prompting.journal import Journal
from mpdl_jax.inference.prompting.requests import Answer, Request
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.teacher.stage import find_teacher
from tests.servers import llama_cpp
from tests.teacher.mock import completion, mock_teacher

HELLO, KEY = Request("Be brief.", ("Hello",), 9), "sk-not-a-real-key"


def ask(server, path, *requests):
    return Journal(path / "answers.jsonl", remote.RemoteModel(server.url, "mock"), "mock").ask(requests or [HELLO])


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (completion("<think>Hm.</think> Aye."), Answer("Aye.")),
        (completion("<think>Hm, so", "length"), Answer("", "length")),
        (completion(None), Answer("")),
        (completion(None, refusal="No."), Answer("", "refused")),
        (completion("So", "content_filter"), Answer("So", "refused")),
        ((400, {"error": {"code": "content_filter", "message": ""}}), Answer("", "refused")),
    ],
)
def test_an_answer_says_how_it_ended(sent, expected, tmp_path):
    with mock_teacher(lambda _: sent) as server:
        assert ask(server, tmp_path) == [expected]


def test_a_rate_limit_an_error_and_a_lost_connection_are_waited_out(tmp_path):
    answers = iter([(429, {}), None, (503, {}), completion("Aye.")])
    with mock_teacher(lambda _: next(answers)) as server:
        assert ask(server, tmp_path) == [Answer("Aye.")]


@pytest.mark.parametrize(
    ("sent", "advice"),
    [
        ((401, {"error": {"message": f"{KEY} is wrong"}}), "MPDL_TEACHER_KEY"),
        ((404, {}), "--teacher-model"),
        ((429, {}), "rate limit"),
        ((500, {}), "its server"),
        ((307, {}), "answers 307"),
        ((200, {"choices": []}), "no chat completion"),
        ((200, "a page"), "no chat completion"),
        (None, "cannot be reached"),
    ],
)
def test_a_lasting_failure_is_explained_and_keeps_what_was_answered(sent, advice, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RETRIES", 0)
    monkeypatch.setenv("MPDL_TEACHER_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another")
    requests = [HELLO._replace(seed=seed) for seed in range(3)]
    with mock_teacher(lambda asked: sent if asked["seed"] == 1 else completion("Aye.")) as server:
        with pytest.raises(mpdl_jax.UserError, match=advice) as failure:
            ask(server, tmp_path, *requests)
        assert KEY not in str(failure.value) and server.keys == {f"Bearer {KEY}"}
        server.answer, server.answered = lambda _: completion("Nay."), []
        assert [answer.text for answer in ask(server, tmp_path, *requests)] == ["Aye.", "Nay.", "Aye."]
        assert len(server.answered) == 1


@pytest.mark.parametrize("address", ["http://me:secret@127.0.0.1/v1", "http://127.0.0.1/v1?key=secret"])
def test_an_address_may_hold_no_secret(address):
    with pytest.raises(mpdl_jax.UserError, match="MPDL_TEACHER_KEY") as refusal:
        mpdl_jax.load_config("sample", teacher=address)
    assert "secret" not in str(refusal.value)


def test_llama_cpps_server_gives_the_answers_of_the_same_model_in_this_process(chat, chat_run, tmp_path):
    for path in (tmp_path / "model", tmp_path / "model.gguf"):
        mpdl_jax.export(chat_run, path, style="s1")
    requests = [
        Request("thou art a cat", (f"where {colour} cat",), most) for colour in ("red", "blue") for most in (2, 9)
    ]
    local = find_teacher(with_overrides(chat, {"teacher.name": str(tmp_path / "model")}))
    ours = Journal(tmp_path / "local.jsonl", local, "local").ask(requests)
    assert [answer.ending for answer in ours] == ["length", "stop"] * 2
    held = len(jax.live_arrays())
    local.close()
    gc.collect()
    assert len(jax.live_arrays()) <= held - 9  # Its weights, which training must not find on the device.
    with llama_cpp(tmp_path / "model.gguf") as client:
        address = remote.RemoteModel(f"{client.base_url}/v1", None)
        assert Journal(tmp_path / "remote.jsonl", address, "remote").ask(requests) == ours
