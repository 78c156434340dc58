"""Every family against transformers."""

import jax
import numpy as np
import pytest

from data_pipeline.errors import UserError
from mpdl_jax.inference.export.folder import save_weights
from mpdl_jax.method import X_TO_S
from mpdl_jax.models.backbone import PLAIN
from mpdl_jax.models.families import parse_architecture
from mpdl_jax.models.likelihood import weighted_loss
from mpdl_jax.models.pretrained import load_base_model
from mpdl_jax.models.tensors import to_tensors
from mpdl_jax.models.tower import Tower
from tests.chat_models import SIZES, write_tokenizer
from tests.model.towers import Example, assert_close, micro_batches

LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
TINY = {
    "llama 3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0} | LLAMA_3, "tie_word_embeddings": False},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": None},
    "a deep smollm3": {"model_type": "smollm3", "num_hidden_layers": 13, "pad_token_id": None},
    "smollm3 with a list": {"model_type": "smollm3", "no_rope_layers": [0, 1], "pad_token_id": None},
    "gpt2": {"model_type": "gpt2"},
}


def write_with_transformers(folder, torch, settings):
    """In shards, and with no weight left at 0 or 1."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(
        **SIZES | settings, vocab_size=write_tokenizer(folder), bos_token_id=0, eos_token_id=1
    )
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="30KB")
    assert (folder / "model.safetensors.index.json").is_file()
    return folder


def assert_equal_to_transformers(folder, torch, precision):
    from transformers import AutoModelForCausalLM

    base, oracle = load_base_model(str(folder)), AutoModelForCausalLM.from_pretrained(folder, dtype=precision).eval()
    oracle.get_input_embeddings().padding_idx = None  # SmolLM2 pads with its end token, whose gradient it would drop.
    template = base.tokenizer.template
    source, target = base.tokenizer.encode(["how are you?", "I am good, aye!"])
    prompt = [*template.prefix, *source, *template.suffix]
    logits = oracle(torch.tensor([[*prompt, *target]])).logits[0, len(prompt) - 1 :]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([*target, template.end_id]), label_smoothing=0.1)
    expected.backward()

    def loss_and_logits(tower):
        return weighted_loss(tower, batch, PLAIN, 0.1)[0], tower(batch) @ tower.backbone.head.T

    (batch,) = micro_batches([Example(source, target, X_TO_S.tag, 1 / len(logits), 0)], 1, template)
    tower = Tower.new(base.backbone(), 0, None, prefix=template.prefix)
    program = jax.jit(jax.value_and_grad(loss_and_logits, has_aux=True))
    (loss, ours), gradients = program(tower)
    np.testing.assert_allclose(ours[: len(logits)], logits.detach(), atol=1e-3)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    found = to_tensors(gradients.backbone)
    for name, weight in oracle.named_parameters():
        assert_close(found.pop(name.removeprefix(base.architecture.tensor_prefix)), weight.grad.numpy(), 1e-3)
    assert not found
    return tower, batch, prompt, target


@pytest.mark.parametrize("name", ["distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_logits_and_gradients_equal_transformers(name, hub, torch):
    assert_equal_to_transformers(hub(name), torch, torch.float64 if name == "distilgpt2" else torch.float32)


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model_equals_transformers_and_so_does_its_tagged_export(name, tmp_path, torch, monkeypatch):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = write_with_transformers(tmp_path / "base", torch, TINY[name])
    tower, batch, prompt, target = assert_equal_to_transformers(folder, torch, torch.float32)
    tower.tags = type(tower.tags)(np.random.default_rng(0).normal(0, 0.3, (4, 32)).astype(np.float32))
    merged = tower.merged(X_TO_S.tag)
    monkeypatch.setattr("mpdl_jax.inference.export.folder.SHARD_BYTES", 50_000)
    save_weights(merged.sizes, iter(to_tensors(merged).items()), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    AutoConfig.for_model(**merged.sizes.describe()).save_pretrained(tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([[*prompt, *target]])).logits[0]
    ours = jax.jit(lambda tower: tower(batch) @ tower.backbone.head.T)(tower)
    np.testing.assert_allclose(ours[: len(target) + 1], expected[len(prompt) - 1 :].detach(), atol=1e-3)
    assert parse_architecture(merged.sizes.describe(), "").describe() == merged.sizes.describe()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_scaling.rope_type.*yarn"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4.0}}, "frequency factors"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "heads"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "one number for each layer"),
        ({"hidden_size": "32"}, "hidden_size"),
    ],
)
def test_what_would_change_the_logits_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        parse_architecture(SIZES | {"vocab_size": 9} | changes, "config.json")
