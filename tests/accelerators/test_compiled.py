"""What XLA makes of our programs for real cards.

MPDL_FULL_SIZE=1 makes the same demands of DialoGPT-small, and of SmolLM2 with adapters. With the CUDA install of
JAX 0.10, the H100s must then use cuDNN's attention. JAX 0.12 compiles that only on a card.
"""

import json
import math
from importlib.util import find_spec
from typing import NamedTuple

import jax
import pytest

from experiments.compiling.cudnn import cudnn_obstacle
from experiments.compiling.hlo import COLLECTIVES, Program
from experiments.environment import has_compiler
from experiments.speed.workload import SIZES
from mpdl_jax.models.families.gpt2 import GPT2Architecture
from mpdl_jax.models.pretrained import load_architecture
from mpdl_jax.models.pretrained.random_weights import write_random_model
from mpdl_jax.models.tensors import tensor_shapes
from mpdl_jax.runtime.devices import Devices
from tests.chat_models import write_chat_model
from tests.toy import FULL_SIZE, ROOT, finish, start

pytestmark = pytest.mark.skipif(not has_compiler(), reason="needs MPDL_EXTRAS=compiler")
MODEL = SIZES["small"] if FULL_SIZE else GPT2Architecture(n_layer=1, n_embd=128, n_head=2, n_positions=128)
# The token loops of a dual step, each with its number of towers.
LOOPS = {
    "tcfc_formal": [("decode_reply_rewrite", 2), ("decode_reply_rewrite", 2)],
    "shakespeare_chat": [("decode_rewrite_rewrite", 2), ("decode_reply", 1)],
}


class Compiled(NamedTuple):
    figures: dict
    programs: dict


HAS_CUDNN = bool(find_spec("nvidia") and find_spec("nvidia.cudnn"))


def compile_for(*arguments, code=0):
    script = [ROOT / "experiments/compile_for.py"]
    return finish(
        start(
            *arguments,
            program=script,
            env={"HF_HUB_OFFLINE": str(int(not FULL_SIZE)), "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"},
        ),
        code,
    )


def compiled_for(card, devices, folder, settings, preset="tcfc_formal"):
    options = ["--preset", preset, *(part for setting in settings for part in ("--set", setting))]
    output, _ = compile_for(card, "--devices", devices, "--hlo", folder / "hlo", "--json", *options)
    return Compiled(json.loads(output), {path.stem: Program(path.read_text()) for path in (folder / "hlo").iterdir()})


@pytest.mark.parametrize(("card", "devices"), [("t4", 1), ("h100", 1), ("h100", 8)])
def test_the_programs_that_a_card_gets(card, devices, tmp_path):
    if not FULL_SIZE:
        write_random_model(tmp_path / "base", MODEL, ["Any text."])
    settings = ["model.attention_dropout=0"] if FULL_SIZE else [f"model.base={tmp_path}/base", "training.batch_size=24"]
    figures, programs = compiled = compiled_for(card, devices, tmp_path, settings)
    assert_sound(compiled, card, MODEL)
    if card == "h100":  # For 12 layers, that is under 15,000.
        assert 90 * 5 * MODEL.layers < figures["serial_kernels"] <= 90 * (34 + 11 * MODEL.layers)
    if devices > 1:  # Each weight's gradient once.
        towers = 2 * sum(map(math.prod, tensor_shapes(MODEL).values()))
        assert towers < summed(programs["reduce"]) < 1.05 * towers


@pytest.mark.parametrize(
    ("card", "size", "preset"), [("t4", "360M", "shakespeare_chat"), *[("h100", "1.7B", "tcfc_formal")] * FULL_SIZE]
)
def test_the_programs_for_adapters_on_a_chat_base(card, size, preset, tmp_path):
    """The first case has the chains and the decoding that a user's own text gets, on Colab's card."""
    base = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    if not FULL_SIZE:
        base = write_chat_model(tmp_path / "base", num_hidden_layers=1, hidden_size=128, vocab_size=49152)
    settings = [f"model.base={base}", "model.adapter_rank=8", *["training.batch_size=24"] * (not FULL_SIZE)]
    compiled = compiled_for(card, 1, tmp_path, settings, preset)
    print(json.dumps(compiled.figures))
    assert_sound(compiled, card, sizes := load_architecture(str(base)), preset)
    # The base is there once, in 16 bits. The rest is the adapters' and the discriminators' state.
    assert compiled.figures["resident_gib"] < 0.02 + 2.3 * sum(map(math.prod, tensor_shapes(sizes).values())) / 2**30


def test_the_papers_width_and_batch_compile_for_eight_a100s(tmp_path):
    """XLA tiles a product by its shape and by the card, and it has failed to on this one."""
    sizes = GPT2Architecture(n_layer=1, n_embd=768, n_head=12, n_positions=128)
    write_random_model(tmp_path / "base", sizes, ["Any text."])
    assert compiled_for("a100", 8, tmp_path, [f"model.base={tmp_path}/base"]).figures["fits"]


def assert_sound(compiled, card, model, preset="tcfc_formal"):
    figures, programs = compiled
    assert figures["fits"] and 0 < figures["memory_gib"] < figures["memory_limit_gib"]
    assert figures["compute_type"] == {"t4": "float16", "h100": "bfloat16"}[card]
    assert [(loop["program"], loop["towers"]) for loop in figures["token_loops"]] == LOOPS[preset]
    uses_cudnn = any("__cudnn$fmha" in one.rest for one in programs["gradient"].within())
    assert uses_cudnn == (figures["attention"] == "cuDNN")
    if jax.__version_info__ < (0, 11):
        assert uses_cudnn == (FULL_SIZE and HAS_CUDNN and card == "h100")

    for name in (*dict(LOOPS[preset]), "generate_reply", "generate_rewrite"):
        program = programs[name]
        in_loop = list(program.within(program.token_loop()))
        sorted_sizes = [max(one.shapes[0]) for one in program.within() if one.operation == "sort"]
        assert max(sorted_sizes, default=0) < 1000 and (sorted_sizes or "reply" not in name)
        assert not any(one.is_collective or one.calls_the_host for one in in_loop)
        assert any(is_head(one, model) for one in in_loop)
        assert not any(
            is_head(one, model) for one in program.kernels(program.token_loop())
        )  # It is read, never written.

    assert summed(programs["gradient"]) == summed(programs["update"]) == 0


def summed(program):
    """Counted where a collective ends, since the result of its start also holds its operands in newer XLA."""
    loops = [one for one in program.within() if one.operation == "while"]
    assert not any(one.is_collective for loop in loops for one in program.within(loop))  # So each runs once.
    return sum(one.size for one in program.within() if one.operation.removesuffix("-done") in COLLECTIVES)


def is_head(instruction, model):
    sizes = instruction.shapes[0] if instruction.shapes else ()
    return (
        model.width in sizes[-2:]
        and max(sizes) >= model.vocabulary_size
        and max(sizes) < 2**16
        and min(sizes[-2:]) == model.width
    )


def test_a_jax_that_compiles_cudnn_only_on_a_card_is_told_from_other_errors(monkeypatch):
    def obstacle(message):
        def refuse(*arrays):
            raise jax.errors.JaxRuntimeError(message)

        monkeypatch.setattr("experiments.compiling.cudnn.attend_fused", refuse)
        return cudnn_obstacle(Devices.of(jax.devices()[:1]))

    monkeypatch.setattr("experiments.compiling.cudnn.find_spec", lambda name: None)
    assert "not installed" in obstacle("Not reached.")
    monkeypatch.setattr("experiments.compiling.cudnn.find_spec", lambda name: name)
    assert "only on the card" in obstacle("Deviceless cuDNN compilation is not supported.")
    with pytest.raises(jax.errors.JaxRuntimeError, match="No plan"):
        obstacle("No plan.")


def test_an_unknown_card_is_refused_with_the_known_ones():
    assert "t4, a100, h100" in compile_for("v100", code=2)[1]
