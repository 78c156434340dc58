"""What XLA makes of our programs for real cards.

MPDL_FULL_SIZE=1 makes the same demands of DialoGPT-small with cuDNN's attention, which needs JAX's CUDA install.
"""

import json
import math
import os
from typing import NamedTuple

import pytest

from experiments.compiling.hlo import Program
from experiments.environment import has_compiler
from experiments.speed.workload import SIZES
from mpdl_jax.models.architecture import Architecture
from mpdl_jax.models.pretrained.gpt2_tensors import tensor_shapes
from mpdl_jax.models.pretrained.random_weights import write_random_model
from tests.toy import ROOT, finish, start

pytestmark = pytest.mark.skipif(not has_compiler(), reason="needs MPDL_EXTRAS=compiler")
FULL_SIZE = bool(os.environ.get("MPDL_FULL_SIZE"))
MODEL = SIZES["small"] if FULL_SIZE else Architecture(1, 128, 2, 512, 50257, 128)
DECODERS = ("decode_reply_rewrite", "generate_reply", "generate_rewrite")


class Compiled(NamedTuple):
    figures: dict
    programs: dict


def compile_for(*arguments, code=0):
    script = [ROOT / "experiments/compile_for.py"]
    return finish(
        start(*arguments, program=script, env={"HF_HUB_OFFLINE": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}), code
    )


def compiled_for(card, devices, folder):
    if not FULL_SIZE:
        write_random_model(folder / "base", MODEL, ["Any text."])
    settings = ["model.attention_dropout=0"] if FULL_SIZE else [f"model.base={folder}/base", "training.batch_size=24"]
    options = [part for setting in settings for part in ("--set", setting)]
    output, _ = compile_for(card, "--devices", devices, "--hlo", folder / "hlo", "--json", *options)
    return Compiled(json.loads(output), {path.stem: Program(path.read_text()) for path in (folder / "hlo").iterdir()})


@pytest.mark.parametrize(("card", "devices"), [("t4", 1), ("h100", 1), ("h100", 8)])
def test_the_programs_that_a_card_gets(card, devices, tmp_path):
    figures, programs = compiled_for(card, devices, tmp_path)
    assert figures["fits"] and 0 < figures["memory_gib"] < figures["memory_limit_gib"]
    assert figures["compute_type"] == {"t4": "float16", "h100": "bfloat16"}[card]
    assert [loop["towers"] for loop in figures["token_loops"]] == [2, 2]
    if card == "h100":  # For 12 layers, that is under 15,000.
        assert 90 * 5 * MODEL.layers < figures["serial_kernels"] <= 90 * (34 + 11 * MODEL.layers)
        uses_cudnn = any("__cudnn$fmha" in one.rest for one in programs["gradient"].within())
        assert uses_cudnn == FULL_SIZE

    for name in DECODERS:
        program = programs[name]
        in_loop = list(program.within(program.token_loop()))
        sorted_sizes = [max(one.shapes[0]) for one in program.within() if one.operation == "sort"]
        assert max(sorted_sizes, default=0) < 1000 and (sorted_sizes or name == "generate_rewrite")
        assert not any(one.is_collective or one.calls_the_host for one in in_loop)
        assert any(is_head(one) for one in in_loop)
        assert not any(is_head(one) for one in program.kernels(program.token_loop()))  # It is read, never written.

    summed = {name: sum(one.size for one in p.kernels() if one.is_collective) for name, p in programs.items()}
    assert summed["gradient"] == summed["update"] == 0
    if devices > 1:  # Each weight's gradient once. The discriminators have the rest.
        towers = 2 * sum(map(math.prod, tensor_shapes(MODEL).values()))
        assert towers < summed["reduce"] < 1.05 * towers


def is_head(instruction):
    sizes = instruction.shapes[0] if instruction.shapes else ()
    return (
        MODEL.width in sizes[-2:]
        and max(sizes) >= MODEL.vocabulary_size
        and max(sizes) < 2**16
        and min(sizes[-2:]) == MODEL.width
    )


def test_an_unknown_card_is_refused_with_the_known_ones():
    assert "t4, a100, h100" in compile_for("v100", code=2)[1]
