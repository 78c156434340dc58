"""What chat front ends send. The requests have the shape of Open WebUI 0.12's and SillyTavern 1.19's, in our words."""

import json
import socket

import httpx
import numpy as np
import pytest

import mpdl_jax
from data_pipeline.chat_template import SystemTurns, with_system_prompt
from mpdl_jax.inference.engine.penalties import Penalties
from mpdl_jax.inference.engine.sample import Sample
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.serving.conversation import conversation_of
from mpdl_jax.serving.loading import load_characters
from mpdl_jax.serving.middleware import MAX_REQUEST_BYTES
from mpdl_jax.serving.protocol import Message
from mpdl_jax.settings.config import Decoding
from tests.servers import client_of, listening, messages_of
from tests.toy import CONTEXTS, GREEDY, HANG_SECONDS

FANCY, ROUTE = "chat run:fancy", "/v1/chat/completions"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {"type": "object"}}}
CARD = [
    turn("system", "be a cat"),
    turn("system", "where dog", name="example_user"),
    turn("system", "the sun", name="example_assistant"),
    turn("assistant", "the moon"),
]
TAVERN = {
    "temperature": 1,
    "max_tokens": 300,
    "stream": True,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_p": 1,
}
ASKED = turn("user", "what red cat")
REQUESTS = {
    "Open WebUI's chat": {
        "messages": [ASKED],
        "stream": True,
        "tools": [TOOL],
        "stream_options": {"include_usage": True},
    },
    "with a tool choice": {"messages": [ASKED], "stream": True, "tools": [TOOL], "tool_choice": "auto"},
    "Open WebUI's title": {"messages": [turn("user", "name a title")], "stream": False, "max_tokens": 1000},
    "SillyTavern's chat": TAVERN | {"messages": [*CARD, ASKED]},
    "with a note at the end": TAVERN | {"messages": [*CARD, ASKED, turn("system", "be red")]},
    "SillyTavern's Continue": TAVERN | {"messages": [*CARD, ASKED, turn("assistant", "thou"), turn("system", "go on")]},
    "Continue as a prefill": TAVERN | {"messages": [*CARD, ASKED, turn("assistant", "thou")]},
    "with every slider moved": TAVERN
    | {"messages": [ASKED | {"name": "Ann"}], "top_k": 40, "min_p": 0.05, "repetition_penalty": 1.1, "seed": 3}
    | {"presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": {"9": -5}, "stop": list("123456")},
}


@pytest.fixture
def http(address):
    with httpx.Client(base_url=address, timeout=HANG_SECONDS, trust_env=False) as http:
        yield http


def greedy(http, messages, model=FANCY, **more):
    answer = http.post(ROUTE, json={"model": model, "messages": messages, "temperature": 0} | more).raise_for_status()
    return answer.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("model", [FANCY, "run:fancy"])
@pytest.mark.parametrize("name", REQUESTS)
def test_a_front_ends_request_is_answered(http, name, model):
    text = http.post(ROUTE, json=REQUESTS[name] | {"model": model}).raise_for_status().text
    events = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if "{" in line]
    choices = [choice for event in events for choice in event["choices"]]
    assert "".join(choice.get("delta", choice.get("message")).get("content", "") for choice in choices).strip()
    assert choices[-1]["finish_reason"] and ("This model calls no tools." in text) == ("tools" in REQUESTS[name])


@pytest.mark.parametrize(
    ("messages", "read"),
    [
        ([*CARD, ASKED], (["", "the moon", "what red cat"], "be a cat\nUser: where dog\nYou: the sun", "")),
        ([ASKED, turn("system", "be red")], (["what red cat"], "be red", "")),
        ([ASKED, turn("assistant", "a"), turn("system", "go on")], (["what red cat", "a", "go on"], "", "")),
        ([ASKED, turn("assistant", "a")], (["what red cat"], "", "a")),
        ([turn("system", "be a cat"), turn("system", "begin")], (["begin"], "be a cat", "")),
        ([turn("user", "a", name="Ann"), turn("user", "b", name="Bo")], (["Ann: a\nBo: b"], "", "")),
    ],
)
def test_every_message_has_its_place(messages, read):
    assert conversation_of([Message(**message) for message in messages]) == read


@pytest.mark.parametrize("model", [FANCY, "run:fancy"])
def test_a_continued_reply_is_the_rest_of_the_whole(http, model):
    start = greedy(http, [ASKED], model, max_tokens=2)
    assert start + greedy(http, [ASKED, turn("assistant", start)], model) == greedy(http, [ASKED], model) != start
    assert greedy(http, [ASKED, turn("assistant", f"{start} ")], model)[0] != " "


def test_a_bias_and_a_penalty_reach_the_reply(http, characters):
    ((cat,),) = characters[1].run.tokenizer.encode([" cat"])
    fields = {"logit_bias": {str(cat): 100}, "max_tokens": 80}
    assert greedy(http, [ASKED], **fields).split() == ["cat"] * 80
    assert 40 < greedy(http, [ASKED], **fields, frequency_penalty=2).count("cat") < 80


def test_the_penalties_are_transformers_and_openais(torch):
    from transformers import RepetitionPenaltyLogitsProcessor

    logits, said = np.array([2.0, -1.0, 0.5, 3.0]), [0, 1, 0]
    expected = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([said]), torch.tensor(logits)[None])[0]
    np.testing.assert_allclose(Penalties(repetition=1.3).applied(logits, said), expected)
    np.testing.assert_allclose(Penalties(0.5, 0.25).applied(logits, said), [1.0, -1.75, 0.5, 3.0])


def test_a_reply_is_not_cut_inside_a_character(characters):
    tokenizer = characters[0].run.tokenizer
    (tokens,) = tokenizer.encode(["cat 猫"])
    sample = Sample([], (), Decoding(), len(tokens) - 1, (), tokenizer, np.random.default_rng(0))
    for token in tokens[:-1]:
        sample.accept(np.eye(tokenizer.vocabulary_size)[token])
    assert (sample.text, sample.ending) == ("cat", "length")


def test_a_system_message_gets_the_templates_tokens_without_reading_the_tokenizer_again(chat_run, monkeypatch):
    template, prompts = RunFolder.open(chat_run).tokenizer.template, ["be a dog", 'say "é"\n\n1. x  12']
    turns, expected = (
        SystemTurns(chat_run, template),
        [with_system_prompt(chat_run, template, p).prefix for p in prompts],
    )
    monkeypatch.delattr("data_pipeline.chat_template.read_backend")
    assert list(map(turns.prefix, prompts)) == expected


def test_long_and_short_conversations_get_their_own_replies_in_the_default_room(chat_run, monkeypatch):
    monkeypatch.setattr("mpdl_jax.inference.engine.forward.USUAL_SLOTS", 48)
    (character,) = load_characters([RunFolder.open(chat_run)], None, None)
    chats = [[CONTEXTS[0]], [CONTEXTS[1], "the sun"] * 4 + [CONTEXTS[9]], [CONTEXTS[20]]]
    with listening([character]) as address, client_of(address) as client:
        answers = [client.chat.completions.create(model=FANCY, messages=messages_of(c), temperature=0) for c in chats]
    assert (
        character.scheduler.forward.slots > 1024 and answers[0].usage.total_tokens < 48 < answers[1].usage.total_tokens
    )
    expected = [text.strip() for text in mpdl_jax.load(chat_run).reply(chats, decoding=GREEDY)]
    assert [answer.choices[0].message.content for answer in answers] == expected


def test_the_oldest_turns_go_only_if_that_is_asked_for(http):
    request = {"model": FANCY, "messages": messages_of([CONTEXTS[0], "the sun"] * 40 + [CONTEXTS[1]])}
    assert http.post(ROUTE, json=request).json()["error"]["code"] == "context_length_exceeded"
    assert "forgotten" in http.post(ROUTE, json=request | {"truncation": "auto"}).json()["warnings"][0]


def test_a_client_in_docker_may_send_its_body_in_chunks(http):
    body = json.dumps({"model": FANCY, "messages": [ASKED]}).encode()
    headers = {"Content-Type": "application/json", "Host": "host.docker.internal:7860"}
    assert http.post(ROUTE, content=iter([body[:9], body[9:]]), headers=headers).status_code == 200
    assert http.post(ROUTE, content=iter([body, b" " * MAX_REQUEST_BYTES]), headers=headers).status_code == 413


def test_a_client_that_leaves_during_its_upload_logs_nothing(characters, capfd):
    with listening(characters) as address:
        with socket.create_connection(("127.0.0.1", httpx.URL(address).port)) as client:
            head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 99"
            client.sendall(f"{head}\r\nExpect: 100-continue\r\n\r\n".encode())
            assert b"100 Continue" in client.recv(99)
        assert client_of(address).models.list().data
    assert "Traceback" not in capfd.readouterr().err


def test_only_the_named_origins_are_let_in(characters, http, mpdl, toy_run):
    def allowed(address, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return http.options(address + ROUTE, headers=headers).headers.get("access-control-allow-origin")

    named, other = "http://localhost:3000", "http://localhost:4000"
    with listening(characters, "sesame", origins=[named]) as address:
        assert [allowed(address, named), allowed(address, other), allowed("", named)] == [named, None, None]
    assert "is no origin" in mpdl("serve", toy_run, "--allow-origin", "*", code=2).err
