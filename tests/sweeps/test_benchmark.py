import json

import numpy as np
import pytest

from experiments.speed.training import check_same_work
from experiments.speed.workload import Timings
from mpdl_jax.method import S_TO_Y, X_TO_S, X_TO_Y, Pairs
from mpdl_jax.models.pretrained import load_base_model
from mpdl_jax.runtime.flat import named_arrays
from mpdl_jax.settings.config import Decoding
from mpdl_jax.settings.loading import with_overrides
from tests.chat_models import write_chat_model
from tests.model.adapters import loss_and_gradients, trained_tower
from tests.model.towers import examples
from tests.toy import ROOT, finish, start
from tests.training.steps import NO_DROPOUT


def test_the_benchmark_runs_offline_and_all_three_compute_the_same_loss(torch, toy, tmp_path):
    options = [
        "--base-model",
        toy.model.base,
        "--set",
        f"data.dialogue={toy.data.dialogue[0]}",
        "--batch-size",
        2,
        "--repeats",
        1,
        "--warm-steps",
        2,
        "--no-tuned-compile",
        "--json",
    ]
    options += ["--set", f"data.transfer={toy.data.transfer[0]}"]
    options += ["--set", "data.max_tokens=9", "--set", "machine.micro_batch_tokens=32"]
    results = json.loads(
        finish(start(*options, program=[ROOT / "experiments/benchmark.py"], env={"HF_HUB_OFFLINE": "1"}, cwd=tmp_path))[
            0
        ]
    )
    assert all(results[key] > 0 for key in ("dual_step_vs_plain", "dual_step_vs_tuned", "decode_vs_plain"))
    assert 0 < results["update_share_of_peak"] < 1 and results["compiles_after_first_dual_step"] == 0
    assert np.ptp([system["loss"] for system in results["systems"].values()]) < 1e-3


def test_the_hosts_work_is_timed_on_several_devices(tmp_path):
    options = ["--host", "--random-weights", "tiny", "--batch-size", 4, "--repeats", 1, "--json"]
    options += ["--set", "data.max_tokens=9", "--set", "machine.micro_batch_tokens=32"]
    environment = {"HF_HUB_OFFLINE": "1", "JAX_NUM_CPU_DEVICES": "2"}
    results = json.loads(
        finish(start(*options, program=[ROOT / "experiments/benchmark.py"], env=environment, cwd=tmp_path))[0]
    )
    assert results["devices"] == 2
    assert 0 < results["host_wait_ms"] < results["host_wait_at_most_ms"] < results["host_ms"]


def test_peft_with_our_adapters_computes_our_loss_and_trains_them(torch, toy, tmp_path):
    pytest.importorskip("peft")
    from experiments.speed.torch_baselines import Tuned

    base = load_base_model(str(write_chat_model(tmp_path)))
    config, towers = (
        with_overrides(toy, NO_DROPOUT | {"model.adapter_rank": 3}),
        [trained_tower(base, n) for n in (0, 1)],
    )
    baseline = Tuned(base, list(map(named_arrays, towers)), config, "cpu", "float32", 64, compiled=False)
    baseline.smoothing, pair = 0.0, examples()[0]
    for mapping in (X_TO_S, S_TO_Y):
        own = pair._replace(tag=mapping.tag, weight=1 / (len(pair.target) + 1))
        expected, _ = loss_and_gradients(base, towers[mapping.tower], [[own]])
        assert baseline.loss([Pairs(mapping, [pair.source], [pair.target])], backward=True) == pytest.approx(
            expected, rel=1e-4
        )
    assert all(weight.grad is not None for weight in baseline.weights) and len(baseline.weights) == 2 * 2 * (2 * 7 + 4)


@pytest.mark.parametrize("adapters", [False, True])
def test_the_baseline_for_a_card_decodes_as_transformers_does(torch, toy, tmp_path, adapters):
    pytest.importorskip("peft")
    from experiments.speed.torch_baselines import Plain, TunedForGpu

    base = load_base_model(str(write_chat_model(tmp_path, sharpness=3)) if adapters else toy.model.base)
    config = with_overrides(toy, NO_DROPOUT | {"model.adapter_rank": 3 * adapters})
    rng, shape = np.random.default_rng(0), (4, base.architecture.width)
    trained = [
        named_arrays(trained_tower(base, n))
        if adapters
        else {**base.stored, "tags": rng.standard_normal(shape, np.float32) / 20}
        for n in (0, 1)
    ]
    arguments = (base, trained, config, "cpu", "float32")
    plain, tuned = Plain(*arguments), TunedForGpu(*arguments, micro_batch_tokens=64, compiled=False)
    sources, settings = (
        [np.arange(5, 5 + n, dtype=np.int32) for n in (2, 6, 3)],
        Decoding(min_tokens=5, no_repeat_ngram=2),
    )
    for mapping in (X_TO_S, S_TO_Y, X_TO_Y):
        found, expected = ([text.tolist() for text in one.decode(mapping, sources, settings)] for one in (tuned, plain))
        assert found == expected and min(map(len, found)) >= 5


def test_another_loss_stops_the_benchmark():
    with pytest.raises(RuntimeError, match="cannot be compared"):
        check_same_work({"ours": Timings({}, 9, 20.0, 0, 0, 0), "plain": Timings({}, 9, 20.1, 0, 0, 0)}, "float32")


def test_the_onednn_product_has_pytorchs_gradients(torch):
    from experiments.speed.onednn import _Product

    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    for weight in (torch.randn(5, 4), torch.randn(4, 5).T):
        inputs = [part.requires_grad_() for part in (torch.randn(3, 4), weight, torch.randn(5))]
        found, expected = (
            torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (_Product.apply, torch.nn.functional.linear)
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
