"""The API, through OpenAI's own client."""

import http.client
import json
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import jax
import numpy as np
import openai
import pytest

import mpdl_jax
from mpdl_jax.inference.engine.sample import Sample
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.serving.loading import load_characters
from mpdl_jax.serving.middleware import MAX_REQUEST_BYTES
from mpdl_jax.settings.config import Decoding
from mpdl_jax.terminal import printable
from tests.accelerators.cards import pretend
from tests.servers import CONTEXT, client_of, free_port, listening, messages_of
from tests.toy import CHAT, CONTEXTS, GREEDY, HANG_SECONDS, start

FANCY, RANDOM = "chat run:fancy", "untrained:plain"


@pytest.fixture
def client(address):
    with client_of(address) as client:
        yield client


def ask(client, model, turns, system=None, extra=None, **fields):
    messages = [{"role": "system", "content": system}] * bool(system) + messages_of(turns)
    return client.chat.completions.create(model=model, messages=messages, extra_body=extra, **fields)


def said(*arguments, **fields):
    return ask(*arguments, **fields).choices[0].message.content


def eventually(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_each_style_of_each_run_is_a_model_and_runs_on_one_base_share_it(client, characters):
    names = [f"{run}:{style}" for run in ("run", "chat run", "untrained") for style in ("plain", "fancy")]
    assert [model.id for model in client.models.list()] == names
    assert client.models.retrieve(FANCY).id == FANCY
    assert characters[1].generator.weights.base is characters[2].generator.weights.base
    assert characters[0].scheduler is not characters[1].scheduler is characters[2].scheduler


def test_requests_at_once_get_the_replies_that_each_run_gives_alone(client, characters):
    asked = [(one, style, turns) for one in characters for style in ("plain", "fancy") for turns in CONTEXTS[:40:8]]
    asked += [(one, "fancy", CHAT) for one in characters[1:]]
    with ThreadPoolExecutor(len(asked)) as pool:
        served = list(pool.map(lambda one: said(client, f"{one[0].name}:{one[1]}", one[2], temperature=0), asked))
    models = {one: mpdl_jax.load(one.run.path) for one in characters}
    assert served == [models[one].reply([turns], style, decoding=GREEDY)[0].strip() for one, style, turns in asked]


def test_a_system_message_is_a_persona_and_strength_mixes_the_styles(client, characters, mpdl, tmp_path):
    (tmp_path / "in").write_text("where cat\n")
    alone = mpdl("generate", characters[2].run.path, "--input", "in", "--greedy", "--persona", "be a dog").out
    answer = ask(client, "untrained:fancy", "where cat", "be a dog", temperature=0)
    assert printable(answer.choices[0].message.content) == alone.strip()
    assert answer.choices[0].message.content != said(client, RANDOM, "where cat", temperature=0)
    assert said(client, FANCY, CONTEXTS[0], temperature=0, extra={"strength": 0}).startswith("I ")
    unread = ask(client, "run:fancy", CHAT, "be a dog", temperature=0)
    assert unread.choices[0].message.content == said(client, "run:fancy", CHAT[-1], temperature=0)
    assert len(unread.warnings) == 2 and "warnings" not in answer.model_extra


@pytest.mark.parametrize("more", [{}, {"stop": ["e ", "aa"]}, {"extra": {"rerank": 3}}])
def test_a_stream_has_the_text_of_the_whole_answer(client, more):
    fields = {"seed": 5, "n": 3, "temperature": 1.5, "top_p": 0.95, "max_tokens": 20} | more
    whole = ask(client, RANDOM, CHAT, **fields)
    *chunks, last = ask(client, RANDOM, CHAT, stream=True, stream_options={"include_usage": True}, **fields)
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert last.usage == whole.usage and len({choice.message.content for choice in whole.choices}) == 3
    assert whole.choices[0].message.content != said(client, RANDOM, CHAT, **fields | {"seed": 6})


def test_limits_stops_and_usage(client, characters):
    full = ask(client, FANCY, CONTEXTS[0], temperature=0)
    words, template = full.choices[0].message.content.split(), characters[1].run.tokenizer.template
    assert (full.choices[0].finish_reason, full.usage.completion_tokens) == ("stop", 5)
    assert full.usage.total_tokens == 5 + len(template.prefix) + 3 + len(template.suffix)
    (cut,) = ask(client, FANCY, CONTEXTS[0], temperature=0, max_completion_tokens=2).choices
    assert (cut.message.content.split(), cut.finish_reason) == (words[:2], "length")
    (stopped,) = ask(client, FANCY, CONTEXTS[0], temperature=0, stop=f"{words[2][1:]} {words[3][0]}").choices
    assert (stopped.message.content.split(), stopped.finish_reason) == ([*words[:2], words[2][0]], "stop")


def test_reranking_keeps_the_styled_candidate(client):
    def styled(rerank):
        answer = ask(client, "run:fancy", CONTEXTS[0], n=8, seed=0, temperature=2, extra={"rerank": rerank})
        return sum(choice.message.content.count("th") for choice in answer.choices)

    assert styled(8) > styled(1)


@pytest.mark.parametrize("rules", [{"min_tokens": 12}, {"min_tokens": 12, "no_repeat_ngram": 2}])
def test_the_hosts_sampling_follows_the_decoders_rules(chat_run, rules):
    settings = {"generation.max_tokens": 16} | {f"generation.reply.{k}": v for k, v in Decoding(**rules)}
    with listening(load_characters([RunFolder.open(chat_run, settings)], None, CONTEXT)) as address:
        served = [ask(client_of(address), FANCY, text).choices[0].message.content for text in CONTEXTS[:4]]
    decoded = mpdl_jax.load(chat_run).reply(CONTEXTS[:4], decoding=Decoding(**rules), max_tokens=16)
    assert served == [text.strip() for text in decoded]


def test_the_hosts_sampling_bans_stops_and_draws_as_asked(characters):
    tokenizer = characters[0].run.tokenizer
    end = tokenizer.end_id

    def decoded(likeliest, seed=0, most=8, **rules):
        logits = np.full(tokenizer.vocabulary_size, -50.0)
        logits[likeliest] = np.log([0.5, 0.3, 0.2])
        sample = Sample([], (), Decoding(**rules), most, (), tokenizer, np.random.default_rng(seed), lambda: None)
        while not sample.ending:
            sample.accept(logits)
        return sample.tokens

    assert decoded([end, 70, 71], min_tokens=4, no_repeat_ngram=2) == [70, 70, 71, 70]
    sample = Sample([], (), Decoding(soft_max_tokens=2), 99, (), tokenizer, np.random.default_rng(0), lambda: None)
    for token in tokenizer.encode(["It is 2.5 a cat. It is not."])[0]:
        sample.ending or sample.accept(np.eye(tokenizer.vocabulary_size)[token])
    assert (sample.text, sample.ending) == ("It is 2.5 a cat.", "stop")
    drawn = Counter(decoded([70, 71, 72], most=1500, top_k=0, top_p=0.85, temperature=0.5))
    assert drawn.keys() == {70, 71} and drawn[70] / 1500 == pytest.approx(25 / 34, abs=0.04)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}, "tool_choice"),
        ({"logit_bias": {"99999": 5}}, "logit_bias"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": 0, "extra_body": {"rerank": 2}}, "rerank"),
        ({"n": 9, "extra_body": {"rerank": 9}}, "n"),
        ({"messages": messages_of("a " * CONTEXT)}, "messages"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"messages": []}, "messages"),
        ({"messages": messages_of(" ")}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "system", "content": "</s>"}, *messages_of("a")]}, "messages"),
    ],
)
def test_a_bad_request_raises_the_clients_own_error(client, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**{"model": FANCY, "messages": messages_of("a")} | fields)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


def test_what_asks_for_nothing_is_taken_and_unknown_names_are_not(client):
    earlier = ask(client, FANCY, CONTEXTS[0], frequency_penalty=0, logprobs=False, user="me").choices[0].message
    messages = [earlier.model_dump(), {"role": "user", "content": [{"type": "text", "text": CONTEXTS[0]}]}]
    assert client.chat.completions.create(model=FANCY, messages=messages).choices[0].finish_reason
    with pytest.raises(openai.NotFoundError, match=FANCY):
        ask(client, "gpt", "a")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.completions.create(model=FANCY, prompt="a")


def test_a_crowd_shares_passes_and_the_rest_are_told_at_once(client, held):
    def outcome(number):
        try:
            return ask(client, (FANCY, RANDOM)[number % 2], CONTEXTS[number % 60], max_tokens=4).object
        except openai.RateLimitError:
            return "busy"

    with ThreadPoolExecutor(200) as pool:
        asked = [pool.submit(outcome, number) for number in range(200)]
        first = as_completed(asked, HANG_SECONDS)
        assert [next(first).result() for _ in range(152)] == ["busy"] * 152
        held.allow.set()
    assert Counter(one.result() for one in asked) == {"busy": 152, "chat.completion": 48}
    assert len(held.passes) < 48 and max(len({token.tag for token in tokens}) for tokens in held.passes) == 2


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_costing_time(address, characters, held, stream):
    scheduler, connection = characters[1].scheduler, http.client.HTTPConnection(address.removeprefix("http://"))
    body = {"model": RANDOM, "messages": messages_of("a"), "max_tokens": 60, "stream": stream, "temperature": 0}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    eventually(lambda: any(not sample.ending for sample in scheduler._running))
    (sample,) = scheduler._running
    connection.close()
    eventually(lambda: sample.cancelled)
    held.allow.set()
    eventually(lambda: not scheduler._running)
    assert len(held.passes) == 1 and scheduler._slots.free == CONTEXT


def test_replies_that_outgrow_the_room_take_turns_and_stay_the_same(client, held):
    def long_reply(message):
        return ask(client, RANDOM, message, temperature=0, max_tokens=100).choices[0].message.content

    held.allow.set()
    messages = ["a", "the cat", "you know", "gold sun"]
    alone = [long_reply(message) for message in messages]
    held.passes.clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(long_reply, messages)) == alone
    assert sum(map(len, held.passes)) > 4 * 100 > CONTEXT  # Some were read twice.
    assert any(len(tokens) in (3, 4) for tokens in held.passes[5:])  # More ran than their max_tokens had room for.


def test_a_reply_that_fails_is_an_error_also_in_a_stream_and_spares_the_others(client, characters, monkeypatch):
    forward = type(characters[1].scheduler.forward)

    def overflowing(self, tokens, *rest, plain=forward._batch):
        """One run's activations are NaN from the first layer on, in the cache that all share."""
        batch = plain(self, tokens, *rest)
        batch.tags[batch.tags[:, : batch.tags.shape[1] // 2].any(1)] = np.nan
        return batch

    monkeypatch.setattr(forward, "_batch", overflowing)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ask, client, RANDOM, "a", temperature=0, max_tokens=100)
        with pytest.raises(openai.InternalServerError):
            ask(client, FANCY, "a", temperature=2)
        with pytest.raises(openai.APIError, match="not finite"):
            list(ask(client, FANCY, "a", temperature=2, stream=True))
        assert other.result().usage.completion_tokens == 100
    assert other.result().choices[0].message.content == said(client, RANDOM, "a", temperature=0, max_tokens=100)


@pytest.mark.parametrize("moment", ["before the pass", "in the pass", "when the logits are read"])
def test_after_a_device_error_the_server_frees_its_cache_and_recovers(client, characters, monkeypatch, moment):
    forward, error = type(characters[1].scheduler.forward), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
    program, caches = forward._program, []

    class Unreadable:
        def __array__(self, *args, **kwargs):
            raise error

    def fail(self, weights, cache, batch):
        caches.append(cache)
        if moment != "before the pass":
            caches.append(program(self, weights, cache, batch)[1])
        if moment == "when the logits are read":
            return Unreadable(), caches[-1]
        del caches[1:]
        raise error

    before = said(client, FANCY, CONTEXTS[0], temperature=0)
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(forward, "_program", fail)
        ask(client, FANCY, "a")
    assert {array.is_deleted() for array in jax.tree.leaves(caches)} == {True}
    assert said(client, FANCY, CONTEXTS[0], temperature=0) == before


def test_a_conversations_history_is_read_once(client, held):
    held.allow.set()
    first = said(client, FANCY, "do you know the gold sun", temperature=0)
    held.passes.clear()
    answer = ask(client, FANCY, ["do you know the gold sun", first, "where cat"], max_tokens=1)
    assert sum(map(len, held.passes)) < answer.usage.prompt_tokens / 2


def test_nothing_compiles_after_start_up(toy_run, chat_run, caplog):
    jax.clear_caches()
    characters = load_characters([RunFolder.open(run) for run in (toy_run, chat_run)], None, CONTEXT)
    jax.config.update("jax_log_compiles", True)
    try:
        with listening(characters) as address, client_of(address) as client:
            for model in ("run:fancy", FANCY, "chat run:plain"):
                ask(client, model, CHAT, "be a dog", n=5, top_p=0.3, max_tokens=30, extra={"rerank": 7, "strength": 2})
                ask(client, model, "the cat " * 20, temperature=2, max_tokens=40, extra={"rerank": 2})
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)


@pytest.mark.parametrize("card", ["t4", "h100"])
def test_a_cards_sixteen_bits_give_the_same_replies(chat_run, monkeypatch, card):
    wanted = mpdl_jax.load(chat_run).reply(CONTEXTS[:40:4], decoding=GREEDY)
    pretend(monkeypatch, card)
    characters = load_characters([RunFolder.open(chat_run)], None, CONTEXT)
    assert characters[0].generator.weights.base.head.values.dtype.itemsize == 2
    with listening(characters) as address, client_of(address) as client:
        served = [said(client, FANCY, context, temperature=0) for context in CONTEXTS[:40:4]]
    assert [text.split()[2:] for text in served] == [text.split()[2:] for text in wanted]  # The verbs are a tie.


def test_a_pipeline_is_served_with_its_own_decoding(toy_run):
    characters = load_characters([RunFolder.open(toy_run, {"method.dual": "none"})], None, CONTEXT)
    with listening(characters) as address, client_of(address) as client:
        assert said(client, "run:fancy", "what red cat", seed=0).endswith("thy red moon")
        cut = ask(client, "run:fancy", "what red cat", temperature=0.5, max_tokens=2)
        assert (cut.choices[0].message.content.split()[0], cut.choices[0].finish_reason) == ("thou", "length")
        assert "`temperature` was not used" in cut.warnings[0]


def status(address, path, headers, method="POST"):
    connection = http.client.HTTPConnection(address.removeprefix("http://"), timeout=20)
    connection.request(method, path, headers=headers)
    return connection.getresponse().status


@pytest.mark.parametrize("path", ["/v1/rewrites", "/v1/chat/completions"])
def test_large_requests_and_other_sites_are_refused(address, path):
    assert status(address, path, {"Content-Length": str(MAX_REQUEST_BYTES + 1)}) == 413
    assert status(address, path, {"Host": "other.invalid"}) == 400


def test_the_command_serves_others_only_with_a_key(mpdl, toy_run, tmp_path):
    assert "needs a key" in mpdl("serve", toy_run, "--host", "0.0.0.0", code=2).err
    port, twin = free_port(), shutil.copytree(toy_run, tmp_path / "run")
    server = start("serve", toy_run, twin, "--port", port, "--context", CONTEXT, env={"MPDL_API_KEY": "sesame"})
    try:
        address = server.stdout.readline().strip()
        assert address == f"http://127.0.0.1:{port}", server.stderr.read()
        assert said(client_of(address, "sesame"), "run.2:fancy", "what red cat", temperature=0).endswith("moon")
        with pytest.raises(openai.AuthenticationError):
            client_of(address, "barley").models.list()
        assert status(address, "/", {}, "GET") == 401
        assert status(address, "/", {"Authorization": "Basic OnNlc2FtZQ=="}, "GET") == 200
        assert "another --port" in mpdl("serve", toy_run, "--port", port, code=2).err
    finally:
        server.kill()
        server.communicate()
