"""Adapters on a chat base, against transformers with the merged weights written out by hand."""

import jax
import pytest

from mpdl_jax.decoding.text import as_sentences
from mpdl_jax.method import S_TO_Y, X_TO_S, X_TO_Y, Y_TO_S
from mpdl_jax.method.mappings import FORWARD, REPLY, Mapping
from mpdl_jax.models.backbone import Options
from mpdl_jax.models.dropout import Rates
from mpdl_jax.models.pretrained import load_base_model
from mpdl_jax.settings.config import Decoding
from tests.chat_models import write_chat_model
from tests.model.adapters import frozen, loss_and_gradients, trained_tower
from tests.model.towers import ON_ACCELERATOR, ON_CPU, assert_close, decode, examples, sentences

PARTS = {
    "attention_in": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention_out": ["self_attn.o_proj"],
    "mlp_in": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp_out": ["mlp.down_proj"],
}
MAPPINGS = [X_TO_Y, Y_TO_S, X_TO_S, Mapping(FORWARD, REPLY, 1.5)]  # More than one micro-batch has prefix slots for.
PAIRS = [pair._replace(tag=MAPPINGS[number % 4].tag) for number, pair in enumerate(examples())]


@pytest.fixture(scope="module", params=["unrolled", "looped"])
def folder(request, tmp_path_factory):
    deep = {"model_type": "smollm3", "num_hidden_layers": 13, "pad_token_id": None}
    sizes = deep if request.param == "looped" else {"model_type": "qwen3", "head_dim": 8}
    return write_chat_model(tmp_path_factory.mktemp("chat"), **sizes)


@pytest.fixture(scope="module")
def base(folder):
    return load_base_model(str(folder))


def plain_logits(torch, oracle, adapters, tag, tokens):
    weights = dict(oracle.named_parameters())
    for linear, modules in PARTS.items():
        for block, (down, up, tags) in enumerate(zip(*adapters[linear], strict=True)):
            names = [f"model.layers.{block}.{module}.weight" for module in modules]
            change = up @ torch.diag(torch.tensor(tag, dtype=tags.dtype) @ tags) @ down
            for name, rows in zip(names, change.split([len(weights[name]) for name in names]), strict=True):
                weights[name] = weights[name] + rows
    return torch.func.functional_call(oracle, weights, (torch.tensor([tokens]),), {"use_cache": False}).logits[0]


@pytest.fixture(scope="module")
def oracle(folder, torch):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).eval()


def test_gradients_equal_a_plain_reference(base, oracle, torch):
    tower, template = trained_tower(base), base.tokenizer.template
    adapters, expected = jax.tree.map(lambda array: torch.tensor(array, requires_grad=True), tower.adapters), 0
    for source, target, tag, weight, *_ in PAIRS:
        prompt = [*template.prefix, *source, *template.suffix]
        logits = plain_logits(torch, oracle, adapters, tag, [*prompt, *target])[len(prompt) - 1 :]
        wanted = torch.tensor([*target, template.end_id], dtype=torch.long)
        expected = expected + weight * torch.nn.functional.cross_entropy(logits, wanted, reduction="sum")
    expected.backward()
    loss, gradients = loss_and_gradients(base, tower, [PAIRS])
    assert loss == pytest.approx(expected.item(), rel=1e-5) and gradients.backbone is None
    assert_close(gradients.adapters, jax.tree.map(lambda array: array.grad.numpy(), adapters))


def test_a_shared_prefix_gives_each_example_its_own_result_with_dropout(base):
    tower, options = trained_tower(base), Options(Rates(0.0, 0.3), rematerialize=True)
    together = loss_and_gradients(base, tower, [PAIRS], options)
    assert_close(together, loss_and_gradients(base, tower, [[pair] for pair in PAIRS], options))
    assert together[0] != pytest.approx(loss_and_gradients(base, tower, [PAIRS])[0], rel=1e-3)


@pytest.mark.parametrize("platform", [ON_CPU, ON_ACCELERATOR])
def test_cached_decoding_of_two_towers_over_one_base_equals_uncached(base, oracle, torch, platform):
    def uncached(tower, mapping, source):
        adapters, made = jax.tree.map(torch.tensor, tower.adapters), []
        while len(made) < 6:
            logits = plain_logits(
                torch, oracle, adapters, mapping.tag, [*template.prefix, *source, *template.suffix, *made]
            )
            if (token := int(logits[-1].argmax())) in (1, 2):
                break
            made.append(token)
        return made

    template, sources = base.tokenizer.template, sentences([1, 6, 3])
    sources = [sources[number] for number in (0, 1, 1, 2, 0)]  # A CPU reads a repeat once, but not under another tag.
    passes = [(trained_tower(base, n), mapping, sources, Decoding(), 0) for n, mapping in enumerate((X_TO_S, S_TO_Y))]
    found = [as_sentences(text) for text in decode(passes, platform, template, frozen(base), rows=5, most=6)]
    expected = [[uncached(tower, mapping, source) for source in sources] for tower, mapping, *_ in passes]
    assert [[text.tolist() for text in texts] for texts in found] == expected and expected[0] != expected[1]
