"""The code that a GPU gets, run on the CPU."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from flax import nnx

import mpdl_jax
from mpdl_jax.method.mappings import X_TO_S
from mpdl_jax.models.backbone import Options
from mpdl_jax.models.layers import cast_linears
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.platform import CPU, Platform, choose_platform
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.training import train_step
from mpdl_jax.training.initialization import placed
from tests.accelerators.cards import described, pretend
from tests.model.towers import Example, assert_close, examples, loss_and_gradients, micro_batches, small_tower
from tests.toy import CONTEXTS, config_file, everyday_replies, read_log, styled
from tests.training.steps import resident_bytes, take_step, trained

FUSED = {"model.attention_dropout": 0.0}


@pytest.mark.parametrize(
    ("kind", "capability", "asked", "compute_type", "fused"),
    [
        ("cpu", "", "auto", "float32", False),
        ("cpu", "", "bfloat16", "bfloat16", False),
        ("gpu", "6.1", "auto", "float32", False),
        ("gpu", "7.5", "auto", "float16", False),
        ("gpu", "8.0", "auto", "bfloat16", True),
        ("gpu", "12.0", "auto", "bfloat16", True),
        ("gpu", "9.0", "float32", "float32", False),
        ("gpu", "gfx942", "auto", "bfloat16", False),
        ("tpu", "", "auto", "bfloat16", False),
    ],
)
def test_the_platform_suits_the_device(kind, capability, asked, compute_type, fused):
    platform = choose_platform(SimpleNamespace(platform=kind, compute_capability=capability), asked)
    assert (platform.compute_type, platform.fused_attention) == (compute_type, fused)
    assert platform.keep_freed_memory == platform.parallel_compiles == (kind == "cpu")


@pytest.mark.parametrize(("card", "settings"), [("t4", {}), ("h100", FUSED)])
def test_a_whole_run_under_a_cards_platform(card, settings, toy, toy_run, tmp_path, mpdl, monkeypatch):
    """With the trial of cuDNN inside a trace, this stops before step 1 with TracerBoolConversionError."""
    calls = pretend(monkeypatch, card)
    config = config_file(tmp_path, toy, settings | {"method.freeze_steps": 40, "training.steps": 44})
    first = mpdl("train", config, "--out", "run", "--no-eval")
    assert f"GPU, {choose_platform(described(card)).compute_type}" in first.err and "cuDNN" not in first.err
    assert "BLEU-1" in mpdl("train", config, "--out", "run", "--steps", 46).out
    assert (len(calls) > 1) == (card == "h100")  # The trial, and then the programs.

    log = read_log(tmp_path / "run")
    found, expected = ([row["loss"] for row in rows[:40]] for rows in (log, read_log(toy_run)))
    assert found != expected
    np.testing.assert_allclose(found, expected, rtol=0.02)
    assert len(log) == 46 and log[-1]["loss_dual_1"] > 0 and not any("skipped" in row for row in log)
    assert (tmp_path / "run/report.html").is_file()

    replies = mpdl_jax.load(toy_run).reply(CONTEXTS[:8], decoding=mpdl_jax.Decoding())
    assert sum(r in map(styled, everyday_replies(c)) for c, r in zip(CONTEXTS, replies, strict=False)) >= 7


@pytest.mark.parametrize("transfer", ["paired", "unpaired"])
def test_a_cards_step_in_float32_is_the_cpus(transfer, toy_run, monkeypatch):
    """Stacked towers, a padded head and the supervised half queued ahead change nothing but rounding."""
    settings = {"method.transfer": transfer, "machine.compute_type": "float32"}
    on_cpu = trained(toy_run, settings)
    expected, expected_pseudo = take_step(on_cpu)
    pretend(monkeypatch, "t4")
    on_card = trained(toy_run, settings)
    found, pseudo = take_step(on_card)
    assert on_card.learner.decoder.together and list(found) == list(expected)
    assert found == pytest.approx(expected, rel=1e-4)
    for name, chain in expected_pseudo.items():
        np.testing.assert_equal((pseudo[name].middles, pseudo[name].texts), (chain.middles, chain.texts))
    assert_close(on_card.learner.state.optimizer, on_cpu.learner.state.optimizer, 1e-6)


def test_the_towers_take_turns_where_both_do_not_fit(toy_run, monkeypatch):
    pretend(monkeypatch, "t4")
    settings = {"machine.compute_type": "float32"}
    roomy = trained(toy_run, settings).learner
    resident = resident_bytes(roomy)
    for free, loops in ((10**7, 1), (10**5, 2)):
        monkeypatch.setattr(train_step, "usable_bytes", lambda *_, free=free: resident + free)
        assert len(trained(toy_run, settings).learner.decoder.groups([mpdl_jax.Decoding()] * 2)) == loops


def refuse(_):
    raise NotImplementedError("cuDNN is too old")


@pytest.mark.parametrize(("spoil", "cause"), [(refuse, "too old"), (lambda result: 2 * result, "results are wrong")])
def test_a_failing_kernel_is_named_and_the_plain_one_is_used(spoil, cause, toy_run, monkeypatch, capsys):
    run = RunFolder.open(toy_run)
    pretend(monkeypatch, "h100", spoil)
    _, devices = placed(with_overrides(run.config, FUSED), run.architecture, run.tokenizer.template)
    assert not devices.platform.fused_attention
    message = capsys.readouterr().err
    assert cause in message and "goes on with plain attention" in message


def test_a_frequent_tokens_gradient_is_summed_in_float32():
    """The token is in sources only, and the head is another table, so all its gradient comes from the lookup."""
    tower = small_tower()
    tower.backbone.own_head = nnx.data(nnx.Param(tower.backbone.head))
    pair = Example(np.zeros(2, np.int32), np.ones(1, np.int32), X_TO_S.tag, 1e-3, 0)
    batches = micro_batches([pair] * 1000, rows=128)
    expected, found = (
        loss_and_gradients(cast_linears(tower, kind), batches, Options(platform=Platform("gpu", kind)))[1]
        for kind in ("float32", "bfloat16")
    )
    for table in ("embedding", "position_embedding"):
        ours, exact = (np.float32(getattr(gradients.backbone, table)[...][0]) for gradients in (found, expected))
        assert 0 < np.linalg.norm(ours - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("count", [1, 12, 15, 16])
@pytest.mark.parametrize("at_once", [2**20, 30 * 128])
def test_padding_the_head_chunking_it_and_skipping_unused_slots_change_no_gradient(count, at_once):
    tower, batches = small_tower(), micro_batches(examples(count), rows=5)
    options = Options(platform=replace(CPU, vocabulary_multiple=128, skip_padding_from=0, logits_at_once=at_once))
    assert_close(loss_and_gradients(tower, batches, options, 0.1), loss_and_gradients(tower, batches, smoothing=0.1))
