"""The whole job in one Python process, from lists in memory."""

import json
import subprocess
from collections import namedtuple

import pytest

import mpdl_jax
from tests.servers import client_of
from tests.toy import CONTEXTS, GREEDY, dialogue_rows, labelled_rows, losses, styled, transfer_rows


def test_the_whole_job_runs_from_lists_without_a_subprocess(toy, tmp_path, monkeypatch, mpdl):
    import matplotlib.font_manager  # noqa: F401  Its first import asks another program for the fonts.

    monkeypatch.setattr(subprocess.Popen, "__init__", lambda _, command, *__, **___: pytest.fail(f"ran {command}"))
    dialogue = mpdl_jax.read(({"context": context, "reply": reply} for context, reply in dialogue_rows()), "dialogue")
    assert dialogue == dialogue_rows()
    corpora = {"dialogue": dialogue, "transfer": transfer_rows(), "test": labelled_rows()}
    options = corpora | {"base_model": toy.model.base, "batch_size": 7, "freeze_steps": 2, "styles": ("plain", "fancy")}
    settings = {"data.max_tokens": 9, "generation.max_tokens": 9, "machine.micro_batch_tokens": 64}
    settings |= {"evaluation.relevance": False, "training.warmup_steps": 1, "training.decay_steps": 9}
    prepared = mpdl_jax.prepare("character", settings, no_eval=True, **options)
    assert sum(c.train_rows + c.validation_rows for c in prepared if c.role == "dialogue") == len(dialogue)

    run = mpdl_jax.train("character", settings, steps=3, out="mine", **options)
    scores = mpdl_jax.evaluate(run)
    assert scores["s1"] == json.loads((run / "scores.json").read_text())["s1"] and (run / "report.html").is_file()
    table = mpdl_jax.compare({"ours": run, "copied": [reply for *_, reply in labelled_rows()]})
    assert table.figures["s1"]["copied"]["bleu1"]["value"] == pytest.approx(100)
    assert "\\begin{tabular}" in table.latex() and "copied" in table.latex()
    assert (mpdl_jax.export(run, "shipped", style="fancy") / "model.safetensors").is_file()

    # The run holds its corpora, so its folder alone is enough.
    moved = run.rename(tmp_path / "moved")
    mpdl("train", moved, "--steps", 4, "--no-eval")
    assert losses(moved) == losses(mpdl_jax.train("character", settings, steps=4, out="whole", **options))


def test_a_discriminator_weighs_any_sentence(toy_run):
    model, everyday = mpdl_jax.load(toy_run), [reply for reply, _ in transfer_rows()[:8]]
    assert 0 <= max(model.weigh(everyday)) < min(model.weigh(map(styled, everyday))) <= 1
    assert len(model.weigh(CONTEXTS[:3], "context")) == 3
    with pytest.raises(mpdl_jax.UserError, match="It has: style, context"):
        model.weigh(everyday, "other")


def test_a_server_runs_beside_the_program_that_started_it(toy_run):
    server = mpdl_jax.serve(toy_run, port=0, wait=False)
    try:
        messages = [{"role": "user", "content": CONTEXTS[0]}]
        answer = client_of(server.url).chat.completions.create(model="run:fancy", messages=messages, temperature=0)
    finally:
        server.close()
    assert [answer.choices[0].message.content] == mpdl_jax.load(toy_run).reply(CONTEXTS[:1], decoding=GREEDY)


def test_tuples_are_rows_of_a_table():
    pairs, row = [("Hi you", "Hello there"), ("Who is it?", "A friend")], namedtuple("Row", "reply context")
    with_ids = [(number, *pair) for number, pair in enumerate(pairs)]
    with pytest.raises(mpdl_jax.UserError, match="the fields are 1, 2, 3"):
        mpdl_jax.read(with_ids, "dialogue")
    assert mpdl_jax.read(with_ids, "dialogue", columns="2,3") == pairs
    assert mpdl_jax.read(with_ids, "test") == with_ids
    assert mpdl_jax.read(pairs, "transfer", columns="2,1") == [pair[::-1] for pair in pairs]
    assert mpdl_jax.read([("context", "reply"), *pairs], "dialogue", header=True) == pairs
    assert mpdl_jax.read([row(reply, context) for context, reply in pairs], "dialogue") == pairs


def test_a_mistaken_argument_is_a_clear_error_and_none_is_dropped():
    for arguments, options in [(({"seed": 1},), {}), (("sample", ["seed=1"]), {}), (("sample",), {"dialogue": []})]:
        with pytest.raises(mpdl_jax.UserError):
            mpdl_jax.load_config(*arguments, **options)
    for records in (iter([]), [b"some bytes"], None):
        with pytest.raises(mpdl_jax.UserError, match=r"no records|no text"):
            mpdl_jax.read(records, "text")
    assert not any(mpdl_jax.load_config("sample", variants=v).method.use_dx for v in ("no-dx", iter(["no-dx"])))
    assert mpdl_jax.load_config(mpdl_jax.load_config("sample"), seed=3).seed == 3


def test_prepare_applies_its_options_to_a_config(toy):
    prepared = mpdl_jax.prepare(toy, no_eval=True, dialogue=iter(dialogue_rows()[:60]))
    assert [c.train_rows + c.validation_rows for c in prepared if c.role == "dialogue"] == [60]
