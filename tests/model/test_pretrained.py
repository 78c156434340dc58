import json
import os
import pickle
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from data_pipeline.errors import UserError
from data_pipeline.tokenizer import END_OF_TEXT
from mpdl_jax.models.pretrained import load_base_model, load_tokenizer
from mpdl_jax.runs.state import put_base
from mpdl_jax.runtime.devices import Devices
from tests.chat_models import write_chat_model
from tests.model.checkpoint_files import take_tensors, write
from tests.tiny import write_tiny_model
from tests.toy import finish, start


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model")


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


@pytest.mark.parametrize(
    ("layout", "prefix", "head", "masks", "kind"),
    [
        ("safetensors", "transformer.", "lm_head.weight", True, np.float16),
        ("safetensors", "", None, False, np.float32),
        ("zip", "transformer.", "lm_head.weight", True, np.float32),
        ("legacy", "transformer.", None, True, np.float16),
        ("pkl", "module.transformer.", "module.lm_head.decoder.weight", True, np.float16),
        ("safetensors", "_orig_mod.transformer.", "_orig_mod.lm_head.weight", False, np.float32),
        ("flax", "transformer.", None, False, np.float16),
    ],
)
def test_every_layout_gives_the_same_weights(folder, request, layout, prefix, head, masks, kind):
    if layout in ("zip", "legacy", "pkl"):
        request.getfixturevalue("torch")
    tensors = take_tensors(folder)
    stored = {prefix + name: tensor.astype(kind) for name, tensor in tensors.items()}
    if head:
        stored[head] = stored[f"{prefix}wte.weight"]
    if masks:
        stored |= {
            f"{prefix}h.0.attn.bias": np.tri(8, dtype=np.uint8)[None, None],
            f"{prefix}h.1.attn.masked_bias": np.array([-1e4], kind),
        }
    if layout == "pkl":
        change_config(folder, model_type=None)
    write(folder, layout, stored)
    base = load_base_model(str(folder))
    np.testing.assert_equal(base.tensors, tensors)
    assert base.architecture.tied_head


def test_loading_imports_no_torch(folder, torch):
    write(folder, "legacy", take_tensors(folder))
    script = "import sys; sys.modules['torch'] = None; from mpdl_jax.models.pretrained import *"
    script += "; print(len(load_base_model(sys.argv[1]).tensors))"
    assert finish(start(folder, program=("-c", script)))[0] == "28\n"


def test_shards_are_joined(folder):
    tensors = take_tensors(folder)
    places = {name: f"part{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    np.testing.assert_equal(load_base_model(str(folder)).tensors, tensors)


def test_a_head_that_differs_is_kept(folder):
    tensors = take_tensors(folder)
    write(folder, "safetensors", tensors | {"lm_head.weight": -tensors["wte.weight"]})
    base = load_base_model(str(folder))
    np.testing.assert_equal(np.asarray(base.backbone().head[...]), -tensors["wte.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layer": 24}, "2 layers, and the config says 24"),
        ({"model_type": "mamba"}, "'mamba' model, which is not supported.*--base-model"),
        ({"model_type": "llama"}, "num_hidden_layers: Field required"),
        ({"n_head": 5}, "divisor"),
        ({"activation_function": "relu"}, "activation_function to 'relu'"),
    ],
)
def test_a_config_that_does_not_fit_is_one_clear_error(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        load_base_model(str(folder))


def test_a_checkpoint_never_runs_code(folder, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    take_tensors(folder)
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Hostile(), 2))
    with pytest.raises(UserError, match="asks to run"):
        load_base_model(str(folder))
    assert not (tmp_path / "ran").exists()


def test_vocab_and_merges_make_the_same_tokenizer(folder):
    texts = ["thou art a cat!", "naïve 🙂"]
    expected = load_tokenizer(str(folder)).encode(texts)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.model.save(str(folder))
    (folder / "vocab.json").write_text(json.dumps(backend.get_vocab()))
    (folder / "tokenizer.json").unlink()
    np.testing.assert_equal(load_tokenizer(str(folder)).encode(texts), expected)


def test_no_text_is_taken_for_padding_or_the_end_of_a_turn(folder):
    tokenizer, text = load_tokenizer(str(folder)), f"!!{END_OF_TEXT}!"
    (tokens,) = tokenizer.encode([text])
    assert tokens[0] == 0
    assert tokenizer.end_id not in tokens
    assert tokenizer.decode([tokens]) == [text]


def test_an_embedding_with_too_few_rows_is_refused(folder):
    tensors = take_tensors(folder)
    write(folder, "safetensors", tensors | {"wte.weight": tensors["wte.weight"][:100]})
    with pytest.raises(UserError, match="embedding has only 100 rows"):
        load_base_model(str(folder))


def test_a_second_head_is_left_out_and_named_but_a_stray_weight_is_refused(folder, capsys):
    tensors, extra = take_tensors(folder), np.ones((1, 32), np.float32)
    stored = {f"transformer.{name}": tensor for name, tensor in tensors.items()}
    write(folder, "safetensors", stored | {"multiple_choice_head.summary.weight": extra, "v_head.weight": extra})
    np.testing.assert_equal(load_base_model(str(folder)).tensors, tensors)
    assert "multiple_choice_head, v_head" in capsys.readouterr().err
    write(folder, "safetensors", stored | {"transformer.h.0.attn.lora.weight": extra})
    with pytest.raises(UserError, match="unexpected tensor"):
        load_base_model(str(folder))


@pytest.mark.parametrize("config_follows", [True, False])
def test_tokens_added_beside_vocab_json_with_a_resized_embedding(folder, config_follows):
    backend, tensors = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), take_tensors(folder)
    size = backend.get_vocab_size()
    backend.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text(json.dumps({"<pad>": size + 1, END_OF_TEXT: size - 1, "Zaphod": size}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<pad>"}}))
    write(folder, "safetensors", tensors | {"wte.weight": np.resize(tensors["wte.weight"], (size + 8, 32))})
    change_config(folder, vocab_size=size + 8 * config_follows)
    base = load_base_model(str(folder))
    name, padding = base.tokenizer.encode(["Zaphod", "<pad>"])
    assert (name.tolist(), base.tokenizer.end_id, base.architecture.vocabulary_size) == ([size], size - 1, size + 8)
    assert size + 1 not in padding


@pytest.mark.parametrize("named_in", ["config.json", "tokenizer_config.json"])
def test_another_end_token(folder, named_in):
    path = folder / "tokenizer.json"
    end_id = tokenizers.Tokenizer.from_file(str(path)).token_to_id(END_OF_TEXT)
    path.write_text(path.read_text().replace(END_OF_TEXT, "</s>"))
    if named_in == "tokenizer_config.json":  # Its config names an ordinary token, as some published ones do.
        (folder / named_in).write_text(json.dumps({"eos_token": "</s>"}))
        change_config(folder, eos_token_id=5)
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.template.suffix == (end_id,) and end_id not in tokenizer.encode(["</s>"])[0]


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(tmp_path, monkeypatch):
    import huggingface_hub

    def download(repository, file, revision):
        fetched.append(file)
        (tmp_path / file).write_text(json.dumps({"model_type": "gemma3"}))
        return tmp_path / file

    fetched, files = [], [SimpleNamespace(rfilename=name) for name in ("config.json", "model.safetensors")]
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: SimpleNamespace(siblings=files))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=r"someone/model describes a 'gemma3' model.*gpt2, llama, qwen2, qwen3"):
        load_base_model("someone/model")
    assert fetched == ["config.json"]


def test_a_frozen_base_goes_to_the_device_in_its_final_type_and_keeps_its_checksum(tmp_path):
    halves = {
        name: tensor.astype("bfloat16")
        for name, tensor in load_file(write_chat_model(tmp_path) / "model.safetensors").items()
    }
    save_file({name: tensor.astype(np.float32) for name, tensor in halves.items()}, tmp_path / "model.safetensors")
    wide = load_base_model(str(tmp_path))
    expected = wide.backbone()
    save_file(halves, tmp_path / "model.safetensors")
    base = load_base_model(str(tmp_path))
    assert base.checksum == wide.checksum and {tensor.dtype.itemsize for tensor in base.stored.values()} == {2}
    placed = put_base(base, 16, Devices.of(jax.devices()[:1], "bfloat16"))
    assert not any(isinstance(tensor, np.ndarray) for tensor in base.stored.values())
    for found, exact in zip(jax.tree.leaves(placed), jax.tree.leaves(expected), strict=True):
        assert found.dtype == ("bfloat16" if found.ndim > 1 else "float32")
        np.testing.assert_array_equal(np.float32(found), exact)
