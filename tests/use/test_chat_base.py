"""A whole run with adapters on a tiny chat model."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mpdl_jax
from data_pipeline.prepare import prepare
from mpdl_jax.cli import use
from mpdl_jax.inference.generator import Generator
from mpdl_jax.inference.model import Model
from mpdl_jax.inference.weights import Weights
from mpdl_jax.method import paper_algorithm
from mpdl_jax.method.batch import draw_batch
from mpdl_jax.models.pretrained import load_tokenizer
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.settings.variants import variant_settings
from tests.accelerators.cards import pretend
from tests.chat_models import write_chat_model
from tests.model.towers import assert_close
from tests.tiny import WORDS
from tests.toy import (
    CHAT,
    CHAT_STEPS,
    CONTEXTS,
    GREEDY,
    SHORT,
    assert_same_run,
    config_file,
    everyday_replies,
    finish,
    read_log,
    start,
    stored_arrays,
    styled,
)
from tests.training.steps import take_step, trained


def transformers_replies(folder, conversations, system=()):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model, replies = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder), []
    for turns in conversations:
        messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
        inputs = tokenizer.apply_chat_template([*system, *messages], add_generation_prompt=True, return_tensors="pt")
        made = model.generate(inputs["input_ids"], do_sample=False, min_new_tokens=0, max_new_tokens=9)
        replies.append(tokenizer.decode(made[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return replies


def test_before_any_step_it_gives_the_bases_own_greedy_replies(chat, tmp_path, mpdl, torch):
    mpdl("train", config_file(tmp_path, chat), "--steps", 0, "--no-eval", "--out", "run")
    asked, system = (
        [*([context] for context in CONTEXTS[:40:15]), CHAT],
        {"role": "system", "content": "thou art a cat"},
    )
    expected = transformers_replies(chat.model.base, asked, [system])
    model = mpdl_jax.load(tmp_path / "run")
    assert model.reply(asked, "s0", decoding=GREEDY) == model.reply(asked, "s1", decoding=GREEDY) == expected
    with pytest.raises(mpdl_jax.UserError, match="odd number of turns"):
        model.reply([CHAT[:2]])


def test_it_learns_every_mapping_that_a_user_gets(chat_run):
    model, everyday = mpdl_jax.load(chat_run), [everyday_replies(context)[0] for context in CONTEXTS[:16]]

    def share_right(found, expected):
        return np.mean([text.split()[-2:] == other.split()[-2:] for text, other in zip(found, expected, strict=True)])

    fancy = list(map(styled, everyday))
    assert share_right(model.reply(CONTEXTS[:16], "s0", decoding=GREEDY), everyday) > 0.8
    assert share_right(model.reply(CONTEXTS[:16], "s1", decoding=GREEDY), fancy) > 0.6  # A guess gets 0.25.
    assert share_right(model.rewrite(everyday, "s1", decoding=GREEDY), fancy) > 0.8
    assert share_right(model.rewrite(fancy, "s0", decoding=GREEDY), everyday) > 0.8
    assert model.reply(CONTEXTS[:16], strength=0, decoding=GREEDY) == model.reply(CONTEXTS[:16], "s0", decoding=GREEDY)


def test_it_stores_only_what_was_trained_and_is_scored_in_gpt2s_tokens(chat_run, toy, tmp_path, mpdl):
    assert all(
        "adapters" in name for name in stored_arrays(chat_run) if name.startswith(("forward", "optimizer.towers.mu"))
    )
    assert not (chat_run / "embeddings.safetensors").exists()
    run = shutil.copytree(chat_run, tmp_path / "run")
    scores = mpdl_jax.evaluate(run, {"generation.rerank": 2})
    alone = json.loads(
        mpdl("evaluate", "--predictions", run / "predictions.jsonl", "--base-model", toy.model.base, "--json").out
    )
    assert all(scores["s1"][key] == alone["s1"][key] for key in ("bleu1", "bleu2", "distinct"))
    assert (run / "report.html").is_file()


def test_its_export_gives_the_same_greedy_replies_in_transformers(chat_run, tmp_path, mpdl, torch):
    mpdl("export", chat_run, "out", "--strength", 0.8)
    asked = [*([context] for context in CONTEXTS[:40:15]), CHAT]
    assert transformers_replies(tmp_path / "out", asked) == mpdl_jax.load(chat_run).reply(
        asked, decoding=GREEDY, strength=0.8
    )


def test_a_persona_is_added_to_the_system_prompt_and_goes_into_the_export(chat_run, tmp_path, mpdl, torch):
    from transformers import AutoTokenizer

    persona, asked = "I see the 'dog' {{ x }}", [[CONTEXTS[0]], CHAT]
    mpdl("export", chat_run, "plain")
    mpdl("export", chat_run, "tom", "--persona", persona)
    system, user = {"role": "system", "content": f"thou art a cat\n{persona}"}, {"role": "user", "content": "where"}
    plain, tom = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("plain", "tom"))
    expected = plain.apply_chat_template([system, user], add_generation_prompt=True, return_dict=False)
    assert tom.apply_chat_template([user], add_generation_prompt=True, return_dict=False) == expected
    opened = RunFolder.open(chat_run).with_persona(persona).tokenizer
    assert [*opened.template.prefix, *opened.encode(["where"])[0], *opened.template.suffix] == expected
    found = mpdl_jax.load(chat_run, persona=persona).reply(asked, decoding=GREEDY)
    assert found == transformers_replies(tmp_path / "plain", asked, [system])


def test_a_persona_that_cannot_work_is_refused(chat_run, toy_run, mpdl):
    end = (tokenizer := RunFolder.open(chat_run).tokenizer).token(tokenizer.end_id)
    for run, persona, cause in (
        (toy_run, "Tom", "Only a chat base"),
        (chat_run, f"Tom{end}", "special tokens"),
        (chat_run, "cat " * 3000, "Shorten the persona"),
        (chat_run, " ", "a line of text"),
    ):
        assert cause in mpdl("chat", run, "--persona", persona, code=2).err


def test_a_chat_remembers_until_it_is_full_or_begun_anew(chat_run, mpdl, monkeypatch):
    heard = []

    def reply(self, contexts, *_):
        heard.append(list(contexts[0]))
        return [f"dog {len(heard)}"], [True]

    monkeypatch.setattr(Generator, "reply", reply)
    window = Generator(Weights(RunFolder.open(chat_run))).window
    long = " ".join(["cat"] * (window - 2))
    monkeypatch.setattr(use, "typed_lines", lambda: ["where", "/style s0", "cat", "/new", "see", long])
    errors = mpdl("chat", chat_run).err
    assert heard == [["where"], ["where", "dog 1", "cat"], ["see"], [long]]
    assert errors.count("2 oldest turns are forgotten") == 1


def test_a_long_conversation_loses_whole_turns_from_its_start(chat_run, capsys):
    generator = Generator(Weights(RunFolder.open(chat_run)))
    (found,) = generator.encode([[" ".join(["cat"] * generator.window), "dog", *CHAT]])
    assert "2 oldest turns" in capsys.readouterr().err
    assert np.array_equal(found, generator.encode([CHAT])[0])


def test_training_reads_earlier_turns_and_the_backward_tower_learns_the_last(chat, chat_run, toy, tmp_path):
    talks = [[f"{word} {turn}" for turn in WORDS[:6]] for word in WORDS[:20]]
    talks[0][2] = "cat " * 100  # It is left out, and the turns before it must not stand in for it.
    (tmp_path / "talks.jsonl").write_text("".join(json.dumps({"turns": turns}) + "\n" for turns in talks))
    settings = {"data.dialogue": str(tmp_path / "talks.jsonl"), "data.history": 2, "data.max_tokens": 40}
    config, tokenizer = (
        with_overrides(chat, settings | {"training.batch_size": 200}),
        RunFolder.open(chat_run).tokenizer,
    )
    batch = draw_batch(config, prepare(config.data, tokenizer, tmp_path, 0).train, tokenizer, 1)
    forward, backward = paper_algorithm(config).terms["dia"].pairs(batch, {})
    lengths = set()
    for source, reply, last in zip(forward.sources, tokenizer.decode(forward.targets), backward.targets, strict=True):
        (turns,) = [turns for turns in talks if reply in turns]
        end = turns.index(reply)
        start = end - 3 if end >= 3 and turns is not talks[0] else end - 1
        assert np.array_equal(source, tokenizer.join_turns(tokenizer.encode(turns[start:end])))
        assert tokenizer.decode([last]) == [turns[end - 1]]
        lengths.add(end - start)
    assert lengths == {1, 3}
    cramped = with_overrides(config, {"data.max_tokens": 8}).data
    assert "0% of the contexts get earlier turns" in prepare(cramped, tokenizer, tmp_path, 0).warnings[-1]
    with pytest.raises(mpdl_jax.UserError, match="no template for earlier turns"):
        prepare(config.data, load_tokenizer(toy.model.base), tmp_path, 0)
    short = {"training.steps": 2, "method.freeze_steps": 1, "machine.out": str(tmp_path / "run")}
    row = read_log(mpdl_jax.train(with_overrides(chat, settings | short)))[-1]
    assert np.isfinite([row["loss_dual_2"], row["validation_dia"]]).all()


def test_it_resumes_exactly_and_says_when_its_base_is_gone_or_changed(chat, chat_run, tmp_path, mpdl):
    run, base = shutil.copytree(chat_run, tmp_path / "run"), shutil.copytree(chat.model.base, tmp_path / "base")
    shutil.rmtree(run / f"checkpoints/{CHAT_STEPS}")
    mpdl("train", run / "config.yaml", "--out", run, "--base-model", base, "--no-eval")
    assert_same_run(run, chat_run)
    tensors = load_file(base / "model.safetensors")
    save_file(tensors | {"model.norm.weight": 2 * tensors["model.norm.weight"]}, base / "model.safetensors")
    assert "is not the base that" in mpdl("export", run, "out", code=2).err
    shutil.rmtree(base)
    errors = mpdl("export", run, "out", code=2).err
    assert "cannot find its base" in errors and "model.base in" in errors


def test_a_run_that_started_from_it_resumes_when_it_is_gone(chat_run, toy, tmp_path, mpdl):
    shutil.copytree(chat_run, tmp_path / "first")
    command = ("train", "sample", "--init-from", "first", "--dialogue", *toy.data.dialogue, "--no-eval", "--steps", 0)
    mpdl(*command, "--set", "data.max_tokens=30", "--backup", "drive")
    shutil.rmtree(tmp_path / "first")
    mpdl(*command, "--set", "data.max_tokens=30")
    assert (tmp_path / "drive/checkpoints/0").is_dir()
    assert "is now no: cat #1" in mpdl(*command, "--set", "model.system_prompt=no: cat #1", code=2).err


def test_a_hub_base_is_named_by_its_revision(hub, toy, tmp_path):
    snapshot = hub("distilgpt2")
    settings = {"model.base": "distilgpt2", "model.adapter_rank": 1, "training.steps": 0, "machine.out": str(tmp_path)}
    manifest = json.loads((mpdl_jax.train(with_overrides(toy, settings)) / "run.json").read_text())
    assert manifest["base"] == ["distilgpt2", snapshot.name]
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"base": ["distilgpt2", "0" * 40]}))
    errors = finish(start("export", tmp_path, tmp_path / "out", env={"HF_HUB_OFFLINE": "1"}), 2)[1]
    assert f"distilgpt2 at revision {'0' * 40}" in errors


def test_a_card_runs_the_step_over_a_16_bit_base(chat_run, monkeypatch):
    expected, _ = take_step(trained(chat_run), CHAT_STEPS + 1)
    calls = pretend(monkeypatch, "h100")
    trainer = trained(chat_run)
    found, _ = take_step(trainer, CHAT_STEPS + 1)
    assert {array.dtype.name for array in jax.tree.leaves(trainer.learner.frozen) if array.ndim > 1} == {"bfloat16"}
    assert len(calls) > 1 and found["loss_dia"] == pytest.approx(expected["loss_dia"], rel=0.02)
    assert found["loss_dual_1"] > 0 and "skipped" not in found


@pytest.mark.parametrize("rank", [8, 0])
def test_the_prompted_base_replies_as_transformers_does_after_the_examples(chat, chat_run, rank, tmp_path, torch):
    if not rank:
        changes = {"model.adapter_rank": 0, "training.steps": 0, "machine.out": str(tmp_path / "run")}
        chat_run = mpdl_jax.train(with_overrides(chat, changes))
    prompt = ["the dog", "how red cat", "thy moon", "what bird", "thou see"]
    model = Model(RunFolder.open(chat_run, {"generation.prompted": True, "generation.prompt_s1": prompt}))
    asked = [[CONTEXTS[0]], [CONTEXTS[17]], CHAT]
    for style, (system, *examples) in (("s1", prompt), ("s0", [chat.model.system_prompt])):
        whole = [[*examples, *turns] for turns in asked]
        expected = transformers_replies(chat.model.base, whole, [{"role": "system", "content": system}])
        assert model.reply(asked, style, decoding=GREEDY) == expected


def test_a_sweep_sets_the_prompted_base_beside_the_model_with_and_without_reranking(chat, toy, tmp_path, mpdl, ablate):
    settings = SHORT | {"generation.rerank": 2, "evaluation.max_contexts": 4, "evaluation.max_rewrites": 2}
    settings["model.base"] = str(write_chat_model(tmp_path / "base", num_hidden_layers=1, max_position_embeddings=512))
    sweep = ("--prompted", "--preset", config_file(tmp_path / "chat", chat, settings))
    for calls in (4, 0):
        result, called = ablate(*sweep, preset=False)
        assert called == ["toy"] * calls and "were made with" not in result.out + result.err
    table = json.loads((tmp_path / "runs/tables/toy-prompted.json").read_text())["s1"]
    assert list(table) == ["mpdl", "prompted", "no-rerank", "prompted-no-rerank"]
    notes = (tmp_path / "runs/tables/toy-prompted.md").read_text().splitlines()
    assert [note.partition(":")[0] for note in notes if "untrained base" in note] == ["- prompted, prompted-no-rerank"]
    kept = [json.loads(path.read_text()) for path in (tmp_path / "runs/toy").rglob("scores.json")]
    by_system = {(scores["generation"]["prompted"], scores["generation"]["rerank"]): scores for scores in kept}
    for name, system in zip(table, [(False, 2), (True, 2), (False, 1), (True, 1)], strict=True):
        assert table[name]["bleu1"]["value"] == by_system[system]["s1"]["bleu1"]
        assert ("rewrite" in by_system[system]) != system[0]
    assert json.loads((tmp_path / "runs/toy/scores.json").read_text()) == by_system[False, 2]
    assert by_system[True, 2]["generation"]["prompt_s1"][2].startswith("thou")
    assert "cannot be prompted" in ablate("--prompted", code=2)[0].err
    assert "a message and its reply" in ablate(*sweep, "--set", "generation.prompt_s1=[a, b]", code=2)[0].err


def test_a_sharded_step_on_two_devices_is_the_same(chat_run, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "run")
    shutil.rmtree(run / f"checkpoints/{CHAT_STEPS}")
    options = ("--out", run, "--no-eval", "--set", "machine.shard_state=true", "--set", "machine.validate_every=0")
    finish(start("train", run / "config.yaml", *options, env={"JAX_NUM_CPU_DEVICES": "2"}))
    assert read_log(run)[-1]["loss"] == pytest.approx(read_log(chat_run)[-1]["loss"], rel=1e-3)
    assert_close(stored_arrays(run), stored_arrays(chat_run), 1e-3)


@pytest.mark.parametrize("name", ["pred", "unpaired", "pipeline", "srjt"])
def test_a_variant_takes_a_step(chat, chat_run, name):
    settings = variant_settings(name, with_overrides(chat, {"training.steps": 2})) | {"model.form": "joint"}
    row, _ = take_step(trained(chat_run, settings), chat.method.freeze_steps + 1)
    assert np.isfinite(row["loss"]) and ("loss_dual_1" in row) == (name != "pipeline")


def test_the_routed_form_needs_a_base_without_a_prefix(chat, toy, tmp_path, mpdl):
    assert "model.form=joint" in mpdl("train", config_file(tmp_path, chat), "--variant", "routed", code=2).err
    settings = {"model.adapter_rank": 2, "model.form": "routed", "method.dual": "none", "machine.validate_every": 0}
    mpdl("train", config_file(tmp_path, toy, settings), "--steps", 40, "--no-eval")
    log = read_log(tmp_path / "runs/toy")
    assert log[-1]["loss"] < 0.97 * log[0]["loss"]


def test_adapters_have_no_dropout_unless_it_is_asked_for():
    model = mpdl_jax.load_config("sample", {"model.adapter_rank": 8, "model.dropout": 0.2}).model
    assert (model.dropout, model.attention_dropout) == (0.2, 0)


def test_under_keep_base_everyday_replies_stay_the_bases_own(chat, tmp_path, mpdl, torch):
    settings = {"model.keep_base": True, "training.steps": 40, "method.freeze_steps": 20, "method.real_replies": True}
    run = mpdl_jax.train(with_overrides(chat, settings | {"machine.out": str(tmp_path / "run")}))
    model, asked = mpdl_jax.load(run), [[context] for context in CONTEXTS[:40:15]]
    expected = transformers_replies(chat.model.base, asked, [{"role": "system", "content": "thou art a cat"}])
    assert model.reply(asked, "s0", decoding=GREEDY) == expected != model.reply(asked, "s1", decoding=GREEDY)
    mpdl("export", run, "out", "--style", "s0")
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in (tmp_path / "out", chat.model.base))
    assert ours and all(np.array_equal(tensor, theirs[name]) for name, tensor in ours.items())
    assert "needs adapters" in mpdl("train", "sample", "--set", "model.keep_base=true", code=2).err


def test_a_system_message_is_added_to_an_exports_own_prompt(chat_run, mpdl):
    from transformers import AutoTokenizer

    mpdl("export", chat_run, "out", "--persona", "a red one")
    messages = [{"role": "system", "content": "be a dog"}, {"role": "user", "content": "what"}]
    text = AutoTokenizer.from_pretrained("out").apply_chat_template(messages, tokenize=False)
    assert text.startswith("<s>system\nthou art a cat\na red one\nbe a dog</s>")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_peft_adapter_gives_our_greedy_replies_in_transformers(family, chat_run, toy, toy_run, mpdl, tmp_path, torch):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    run, asked = chat_run, CONTEXTS[:40:5]
    if family == "gpt2":
        assert "no adapter" in mpdl("export", toy_run, "adapter", "--format", "peft", code=2).err
        settings = {"model.adapter_rank": 3, "training.steps": 8, "training.warmup_steps": 0}
        run = mpdl_jax.train(toy, settings | {"machine.validate_every": 0}, out=tmp_path / "run")
    mpdl("export", run, "adapter", "--format", "peft", "--strength", 1.1)
    base = RunFolder.open(run).config.model.base
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), "adapter")
    tokenizer, settings = transformers.AutoTokenizer.from_pretrained("adapter"), {"max_new_tokens": 6}
    settings["eos_token_id"] = transformers.GenerationConfig.from_pretrained("adapter").eos_token_id

    def replies():
        chats = [[{"role": "user", "content": context}] for context in asked]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        made = model.generate(**inputs, do_sample=False, **settings)[:, inputs["input_ids"].shape[1] :]
        return [text.strip() for text in tokenizer.batch_decode(made, skip_special_tokens=True)]

    ours = [text.strip() for text in mpdl_jax.load(run).reply(asked, decoding=GREEDY, strength=1.1, max_tokens=6)]
    assert replies() == ours
    with model.disable_adapter():
        assert replies() != ours
    assert not [file for file in (tmp_path / "adapter").iterdir() if base.encode() in file.read_bytes()]
