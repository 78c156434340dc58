"""What lets a large base fit: a loop over its blocks, 16 or 8 bits, and sharding."""

import json

import jax
import numpy as np
import pytest

import mpdl_jax
from data_pipeline.errors import UserError
from data_pipeline.template import Template
from experiments.compiling.programs import Lowering
from experiments.speed.workload import SIZES
from mpdl_jax.inference.model import Model
from mpdl_jax.inference.weights import Weights
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runs.placement import place
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.platform import cpu_compute_type
from mpdl_jax.serving.loading import load_characters
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import marking_given, with_overrides
from tests.chat_models import write_chat_model
from tests.model.towers import assert_close
from tests.servers import CONTEXT, client_of, listening
from tests.toy import CHAT_STEPS, CONTEXTS, GREEDY, config_file, finish, losses, read_log, start, stored_arrays
from tests.training.steps import take_step, trained

ADAPTERS = with_overrides(Config(), {"model.adapter_rank": 8})
ON_TWO_DEVICES = """
import json, sys, mpdl_jax
from tests.training.test_large_bases import replies
run = mpdl_jax.train(sys.argv[1], {"machine.shard_state": True}, out=sys.argv[2])
matrix = mpdl_jax.load(run)._generator.weights.base.blocks[0].mlp_in.matrix
assert 2 * len(matrix.values.addressable_data(0)) == len(matrix)
print(json.dumps(replies(run)))
"""


def replies(folder, changes=None):
    """Generated, reranked and served."""
    run, asked = RunFolder.open(folder, changes), CONTEXTS[:40:8]
    model, characters = Model(run), load_characters([run], None, CONTEXT)
    name = f"{characters[0].name}:fancy"
    with listening(characters) as address, client_of(address) as client:
        chats = [[{"role": "user", "content": context}] for context in asked]
        served = [client.chat.completions.create(model=name, messages=c, temperature=0) for c in chats]
    served = [answer.choices[0].message.content for answer in served]
    return [model.reply(asked, decoding=GREEDY), model.reply(asked, rerank=2), served]


@pytest.mark.parametrize("rank", [8, 0])
def test_a_deeper_model_has_no_more_code_but_for_its_products(rank):
    def softmaxes(layers):
        sizes = SIZES["tiny"].model_copy(update={"layers": layers})
        run = Lowering(with_overrides(Config(), {"model.adapter_rank": rank}), sizes, Template.plain(0), devices)
        programs = run.gradient(1), run.decoding((Config().method.reply_pass,))
        return [program.as_text().count("stablehlo.exponential") for program in programs]

    devices = Devices.of(jax.devices())
    assert softmaxes(13) == softmaxes(20) > [0, 0]


@pytest.mark.parametrize("settings", [{"model.weight_bits": 8}, {"machine.compute_type": "bfloat16"}], ids=str)
def test_fewer_bits_give_nearly_the_same_step_and_the_same_replies(settings, chat_run):
    expected, _ = take_step(trained(chat_run), CHAT_STEPS + 1)
    trainer = trained(chat_run, settings)
    found, _ = take_step(trainer, CHAT_STEPS + 1)
    kinds = {array.dtype.name for array in jax.tree.leaves(trainer.learner.frozen) if array.ndim > 1}
    assert kinds == {settings.get("machine.compute_type", "int8")}
    for key, tolerance in (("loss_dia", 0.02), ("loss_tra", 0.05)):
        assert found[key] == pytest.approx(expected[key], rel=tolerance) and found[key] != expected[key]
    ours, exact = (
        [[text.split()[2:] for text in texts] for texts in replies(chat_run, s)[::2]] for s in (settings, {})
    )
    assert ours == exact  # The verbs are a tie.


def test_a_cpu_with_bfloat16_trains_in_it_and_a_stored_run_keeps_its_type(toy, toy_run, tmp_path, mpdl, monkeypatch):
    monkeypatch.delenv("MPDL_CPU_TYPE")
    monkeypatch.setattr("mpdl_jax.runtime.platform.cpu_features", lambda: "flags : avx2 avx512_bf16")
    config = config_file(tmp_path, toy, {"method.freeze_steps": 30, "training.steps": 32})
    assert "CPU, bfloat16" in mpdl("train", config, "--out", "run", "--no-eval").err
    found, expected = ([row["loss"] for row in read_log(run)[:30]] for run in (tmp_path / "run", toy_run))
    np.testing.assert_allclose(found, expected, rtol=0.02)
    kinds = [Weights(RunFolder.open(run)).devices.platform.compute_type for run in ("run", toy_run)]
    assert found != expected and kinds == ["bfloat16", "float32"]
    assert trained(toy_run).learner.devices.platform.compute_type == "float32"
    monkeypatch.setattr("mpdl_jax.runtime.platform.cpu_features", lambda: "flags : avx2")
    assert cpu_compute_type() == "float32"


@pytest.mark.parametrize(("gigabytes", "chosen"), [(48, ("float32", 16)), (24, ("bfloat16", 16)), (13, ("float32", 8))])
def test_a_base_takes_the_most_exact_type_that_fits(gigabytes, chosen, capsys):
    devices, bits = place(ADAPTERS, SIZES["llama-8b"], Devices.of(jax.devices()), None, True, gigabytes * 10**9)
    assert (devices.platform.compute_type, bits) == chosen
    assert ("does not fit" in capsys.readouterr().err) == (gigabytes < 48)


def test_bits_that_were_asked_for_are_not_changed():
    config = marking_given(ADAPTERS, ["model.weight_bits"])
    with pytest.raises(UserError, match=r"not fit in 16 bits.*model.weight_bits=8"):
        place(config, SIZES["llama-8b"], Devices.of(jax.devices()), None, True, 13 * 10**9)


def test_a_base_that_cannot_fit_is_refused_before_its_weights_are_looked_for(chat, tmp_path, mpdl):
    base = write_chat_model(tmp_path / "base")
    (base / "model.safetensors").unlink()
    (base / "config.json").write_text(json.dumps(SIZES["llama-70b"].describe()))
    command = ("train", config_file(tmp_path, chat), "--base-model", base, "--set", "machine.memory_gb=16")
    assert "needs at least 7" in mpdl(*command, code=2).err and not (tmp_path / "runs").exists()


def test_a_sharded_base_gives_the_same_step_and_replies(chat, tmp_path):
    base = write_chat_model(tmp_path / "base", num_hidden_layers=13)
    settings = {"model.base": str(base), "model.weight_bits": 8, "training.steps": 1, "method.freeze_steps": 0}
    settings |= {"training.warmup_steps": 0, "machine.validate_every": 0, "machine.micro_batch_tokens": 32}
    config, two = config_file(tmp_path, chat, settings), tmp_path / "two"
    sharded = start(config, two, program=("-c", ON_TWO_DEVICES), env={"JAX_NUM_CPU_DEVICES": "2"})
    one = mpdl_jax.train(config, out=tmp_path / "one")
    expected, (found, said) = replies(one), finish(sharded)
    assert "the base in 8 bits, the base sharded" in said
    assert losses(two)[-1] == pytest.approx(losses(one)[-1], rel=2e-3)
    assert_close(*({k: v for k, v in stored_arrays(run).items() if ".mu." in k} for run in (two, one)), 1e-4)
    assert json.loads(found) == expected and any(expected[0])
    assert [text.split()[:1] for text in expected[0]] == [text.split()[:1] for text in expected[2]]


def test_training_leaves_nothing_on_the_device(toy, tmp_path):
    """Scoring then has the room that the optimizer had."""
    before = jax.live_arrays()
    mpdl_jax.train(toy, steps=1, out=tmp_path / "run")
    assert sum(array.nbytes for array in jax.live_arrays()) <= sum(array.nbytes for array in before) + 1000
