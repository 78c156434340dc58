"""GGUF files, as llama.cpp and Ollama read them."""

import json
import os
import shutil
import subprocess

import gguf
import pytest
import tokenizers

import mpdl_jax
from mpdl_jax.inference.export.gguf_file import export_gguf
from mpdl_jax.inference.export.gguf_vocabulary import WORDS as SPLIT
from mpdl_jax.method.mappings import X_TO_S
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.loading import with_overrides
from tests.chat_models import write_chat_model
from tests.servers import llama_cpp, messages_of, serving
from tests.toy import CHAT, CONTEXTS

GREEDY, MESSAGES = mpdl_jax.Decoding(), CONTEXTS[:60:3]
ODD = ["I'LL pay  1234.50 €, won't you?", "Émile:\n\tthe 猫 👍🏽 ...", "a1b22 c333"]
WITH_SYSTEM = [{"role": "system", "content": "be a dog"}, *messages_of(CHAT)]
RENDERED = (
    "<s>system\nthou art a cat\nbe a dog</s>\n<s>user\n{}</s>\n<s>assistant\n{}</s>\n<s>user\n{}</s>\n<s>assistant\n"
).format(*CHAT)
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def reply(client, turns, **more):
    asked = {"messages": messages_of(turns), "temperature": 0, "max_tokens": 9} | more
    return client.post("/v1/chat/completions", json=asked).raise_for_status().json()["choices"][0]["message"]["content"]


def whole(text):
    """A toy's reply can end in half a character, which llama.cpp holds back."""
    return text.rstrip("\ufffd")


def our_ids(run, turns):
    tokenizer = RunFolder.open(run).tokenizer
    source = tokenizer.join_turns(tokenizer.encode([turns] if isinstance(turns, str) else turns))
    return [*tokenizer.template.prefix, *source.tolist(), *tokenizer.template.suffix]


def their_ids(client, turns):
    prompt = client.post("/apply-template", json={"messages": messages_of(turns)}).json()["prompt"]
    return client.post("/tokenize", json={"content": prompt, "add_special": True}).json()["tokens"]


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("trained", ["toy_run", "chat_run"])
def test_llama_cpp_gives_our_tokens_and_our_replies(mpdl, request, tmp_path, trained, bits):
    run = request.getfixturevalue(trained)
    mpdl("export", run, "out/fancy.gguf", "--format", "gguf", "--bits", bits, "--strength", 0.9)
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader("out/fancy.gguf").tensors}
    assert ("Q8_0" in kinds) == (bits == 8)
    ours = mpdl_jax.load(run).reply(MESSAGES, decoding=GREEDY, strength=0.9)
    with llama_cpp(tmp_path / "out/fancy.gguf") as client:
        for turns in [*ODD, *[CHAT] * (trained == "chat_run")]:
            assert their_ids(client, turns) == our_ids(run, turns)
        if trained == "chat_run":
            assert client.post("/apply-template", json={"messages": WITH_SYSTEM}).json()["prompt"] == RENDERED
        assert sum(reply(client, message) == whole(own) for message, own in zip(MESSAGES, ours, strict=True)) >= 18
    assert len(set(ours)) > 4 and all("thou" in own for own in ours)


def splitting(*steps):
    def change(backend):
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(list(steps))
        return backend

    return change


def by_pattern(digits):
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(SPLIT.replace("DIGITS", digits)), "isolated")
    return splitting(split, tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))


def with_bytes(backend):
    described = json.loads(backend.to_str())
    pieces = described["model"]["vocab"]
    pieces |= {f"<0x{byte:02X}>": len(pieces) + byte for byte in range(256)}
    described["model"]["byte_fallback"] = True
    return tokenizers.Tokenizer.from_str(json.dumps(described))


DIGITS = splitting(tokenizers.pre_tokenizers.Digits(True), tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False))
KIN = {
    "smollm": (DIGITS, 4, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama 3": (by_pattern(r"\p{N}{1,3}"), 0, {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 16}}),
    "llama 2": (with_bytes, 4, {"sentencepiece": True, "tie_word_embeddings": False}),
    "qwen2": (by_pattern(r"\p{N}"), 4, {"model_type": "qwen2"}),
    "qwen3": (by_pattern(r"\p{N}"), 4, {"model_type": "qwen3", "head_dim": 16}),
    "smollm3": (by_pattern(r"\p{N}{1,3}"), 4, {"model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": None}),
}


def untrained(toy, folder, change, rank, sizes):
    base = write_chat_model(folder / "base", **{"num_hidden_layers": 1, "vocab_size": 800} | sizes)
    change(tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))).save(str(base / "tokenizer.json"))
    settings = {"model.base": str(base), "model.adapter_rank": rank, "training.steps": 0}
    return mpdl_jax.train(with_overrides(toy, settings | {"machine.out": str(folder / "run")}))


@pytest.mark.parametrize("kin", KIN)
def test_llama_cpp_runs_each_of_llamas_kin_as_transformers_does(toy, tmp_path, torch, kin):
    from transformers import AutoModelForCausalLM

    run = untrained(toy, tmp_path, *KIN[kin])
    export_gguf(RunFolder.open(run), tmp_path / "kin.gguf", X_TO_S, None, 16)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    with llama_cpp(tmp_path / "kin.gguf") as client:
        for turns in [*ODD, CHAT]:
            ids = their_ids(client, turns)
            assert ids == our_ids(run, turns)
            asked = {"prompt": ids, "n_predict": 1, "n_probs": 5, "temperature": 0, "cache_prompt": False}
            asked["logit_bias"] = [["a", 100]]  # It reports nothing for half a character.
            (step,) = client.post("/completion", json=asked).raise_for_status().json()["completion_probabilities"]
            wanted = oracle(torch.tensor([ids])).logits[0, -1].log_softmax(-1).tolist()
            for choice in step["top_logprobs"]:
                assert choice["logprob"] == pytest.approx(wanted[choice["id"]], abs=0.02)


def test_an_unknown_way_of_splitting_words_is_refused(mpdl, toy, tmp_path):
    run = untrained(toy, tmp_path, by_pattern(r"\p{N}{1,2}"), 4, {})
    assert "--format transformers" in mpdl("export", run, "out/a.gguf", "--format", "gguf", code=2).err
    assert not (tmp_path / "out").exists()


def test_ollama_takes_the_modelfile(mpdl, toy_run, chat_run, tmp_path):
    chat_run = shutil.copytree(chat_run, tmp_path / "with tools")
    manifest = json.loads((chat_run / "run.json").read_text())
    manifest["template"]["jinja"] += "{% if tools %}{{ tools }}<think></think>{% endif %}"
    (chat_run / "run.json").write_text(json.dumps(manifest))

    def env(port):
        return {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}

    with serving("ollama", lambda _: ["serve"], "/", env) as client:
        for name, run, recipe in (("toy", toy_run, "Modelfile"), ("chat", chat_run, "my chat.Modelfile")):
            mpdl("export", run, f"my {name}.gguf", "--format", "gguf")
            subprocess.run(
                ["ollama", "create", name, "-f", recipe], env=os.environ | env(client.base_url.port), check=True
            )
            asked = [*MESSAGES[:3], *[CHAT] * (name == "chat")]
            ours = mpdl_jax.load(run).reply(asked, decoding=GREEDY)
            assert [whole(reply(client, turns, model=name)) for turns in asked] == [*map(whole, ours)]
        shown = client.post("/api/chat", json={"model": "chat", "messages": WITH_SYSTEM, "_debug_render_only": True})
        assert shown.json()["_debug_info"]["rendered_template"] == RENDERED
        assert client.post("/api/show", json={"model": "chat"}).json()["capabilities"] == ["completion"]


def test_the_card_gives_the_strength_the_base_and_its_licence(mpdl, toy, run_copy, tmp_path):
    assert "names a licence" in mpdl("export", run_copy, "first.gguf", "--format", "gguf").err
    assert "not found" in (tmp_path / "first.md").read_text()
    base = shutil.copytree(toy.model.base, tmp_path / "licensed")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: toy-terms\n---\n# A toy")
    config = run_copy / "config.yaml"
    config.write_text(config.read_text().replace(toy.model.base, str(base)))
    mpdl("export", run_copy, "second.gguf", "--format", "gguf", "--strength", 0.7)
    mpdl("export", run_copy, "folder", "--strength", 0.7)
    for card in ("second.md", "folder/README.md"):
        assert all(part in (tmp_path / card).read_text() for part in ("style: 0.7", "`a local model`", "`toy-terms`"))
    assert gguf.GGUFReader("second.gguf").fields["general.license"].contents() == "toy-terms"
    assert "first.gguf" in (tmp_path / "Modelfile").read_text()
    assert "left alone" in mpdl("export", run_copy, "second.gguf", "--format", "gguf", code=2).err
    assert "--format gguf" in mpdl("export", run_copy, "third", "--bits", 8, code=2).err
    assert "is a folder" in mpdl("export", run_copy, ".", "--format", "gguf", code=2).err
    assert "ship/character.gguf" in mpdl("export", run_copy, "ship/", "--format", "gguf", code=2).err
    assert "as model.gguf" in mpdl("export", run_copy, "model.bin", "--format", "gguf", code=2).err
    assert not (tmp_path / "ship").exists()
