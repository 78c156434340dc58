import json
import re
import shutil
import signal
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

import mpdl_jax
from data_pipeline.errors import UserError
from experiments.compiling.programs import Lowering
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.platform import Platform
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.training import memory, train_step
from tests.model.towers import assert_close
from tests.servers import free_port
from tests.toy import (
    CONTEXTS,
    STEPS,
    config_file,
    everyday_replies,
    finish,
    losses,
    read_log,
    start,
    stored_arrays,
    styled,
    wait_until,
)
from tests.training.steps import NEXT, resident_bytes, take_step, trained

FOUR = {"JAX_NUM_CPU_DEVICES": "4"}


def start_pair(config, run, *arguments, env=None):
    cluster = ("--coordinator", f"127.0.0.1:{free_port()}", "--processes", 2, "--process-id")
    return [start("train", config, "--out", run, *arguments, *cluster, number, env=env) for number in (0, 1)]


@pytest.fixture(scope="module")
def on_one_device(toy_run, toy, tmp_path_factory):
    run = shutil.copytree(toy_run, tmp_path_factory.mktemp("one") / "run")
    return mpdl_jax.train(with_overrides(toy, {"training.steps": NEXT, "machine.out": str(run)}))


@pytest.mark.parametrize("layout", ["four devices", "sharded", "two processes"])
def test_a_step_is_the_same_on_any_devices(layout, run_copy, on_one_device, toy_run):
    """Even with dropout on. The run was saved on one device, by an absolute path, and is read back on one."""
    if layout == "two processes":
        first, second = (finish(process) for process in start_pair(run_copy / "config.yaml", run_copy, "--steps", NEXT))
        assert "BLEU-1" in first[0]
        assert "BLEU-1" not in second[0] and "Resuming" not in second[1]
    else:
        sharded = f"machine.shard_state={layout == 'sharded'}"
        finish(
            start(
                "train",
                "run/config.yaml",
                "--out",
                "run",
                "--steps",
                NEXT,
                "--no-eval",
                "--set",
                sharded,
                env=FOUR,
                cwd=run_copy.parent,
            )
        )

    def pseudo(run):
        return [(row["middle"], row["text"]) for row in read_log(run, "pseudo.jsonl") if row["step"] == NEXT]

    def gradients(run):
        before, after = stored_arrays(toy_run), stored_arrays(run)
        return [(after[name] - 0.9 * before[name]) / 0.1 for name in after if ".mu." in name]

    assert pseudo(run_copy) == pseudo(on_one_device) != []
    assert len(losses(run_copy)) == NEXT
    assert losses(run_copy)[-1] == pytest.approx(losses(on_one_device)[-1], rel=1e-4)
    assert max(np.abs(gradient).max() for gradient in gradients(run_copy)) > 1e-2
    assert_close(gradients(run_copy), gradients(on_one_device), 1e-5)
    assert_close(stored_arrays(run_copy), stored_arrays(on_one_device))
    (reply,) = mpdl_jax.load(run_copy).reply(CONTEXTS[:1], decoding=mpdl_jax.Decoding())
    assert reply in map(styled, everyday_replies(CONTEXTS[0]))


@pytest.fixture
def running_pair(toy, tmp_path):
    settings = {"training.steps": 10**6, "method.freeze_steps": 10**6, "machine.micro_batch_tokens": 32}
    settings |= {"machine.save_every": 10**6, "machine.validate_every": 0}
    config, run = config_file(tmp_path, toy, settings), tmp_path / "run"
    processes = start_pair(config, run, "--no-eval", env={"MPDL_HEARTBEAT_SECONDS": "10"})
    try:
        wait_until(lambda: len(read_log(run)) > 3, processes[0])
        yield run, *processes
    finally:
        for process in processes:
            process.kill()


def test_a_signal_to_one_process_saves_and_stops_both(running_pair):
    run, first, second = running_pair
    second.terminate()
    for process in (first, second):
        finish(process, 128 + signal.SIGTERM, timeout=60)
    assert (run / "checkpoints" / str(read_log(run)[-1]["step"])).is_dir()


def test_when_one_process_dies_the_other_exits(running_pair):
    _, first, second = running_pair
    second.kill()
    first.communicate(timeout=90)
    assert first.returncode != 0


def test_collectives_on_four_devices(toy_run):
    report = json.loads(finish(start(toy_run, program=("-m", "tests.training.inspect_programs"), env=FOUR))[0])
    replicated, sharded = report["False"], report["True"]
    for name in ("decode", "accumulate", "update"):
        assert replicated[name] == {"top": 0, "nested": 0, "reduced": 0}
    assert replicated["reduce"]["reduced"] == pytest.approx(
        replicated["weights"], abs=20
    )  # Each gradient once, and the losses.
    assert replicated["discriminator"]["reduced"] == pytest.approx(replicated["style_weights"], abs=20)
    assert sharded["decode"]["top"] > 0 == sharded["decode"]["nested"]
    assert replicated["share_on_one_device"] == 1
    assert sharded["share_on_one_device"] < 0.3


def test_a_dual_step_reads_from_the_device_once_and_compiles_nothing(toy_run, monkeypatch):
    from jax._src.array import ArrayImpl

    trainer = trained(toy_run)
    take_step(trainer)
    reads, stray, compiles = [], [], []
    inside, device_get, as_array, value = threading.local(), jax.device_get, np.asarray, ArrayImpl._value

    def counted(tree):
        reads.append(tree)
        inside.reading = True
        try:
            return device_get(tree)
        finally:
            inside.reading = False

    def watch(array):
        if isinstance(array, ArrayImpl) and not getattr(inside, "reading", False):
            stray.append(array.shape)
        return array

    monkeypatch.setattr(jax, "device_get", counted)
    monkeypatch.setattr(np, "asarray", lambda array, *more, **named: as_array(watch(array), *more, **named))
    monkeypatch.setattr(ArrayImpl, "_value", property(lambda array: value.fget(watch(array))))
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiles.append(event))
    for number in range(NEXT + 1, NEXT + 21):
        trainer.step(number)
    trainer.step(1)
    assert (len(reads), stray, compiles) == (20, [], [])


def test_the_programs_lower_for_a_tpu_with_no_host_callback(toy_run):
    stored, devices = RunFolder.open(toy_run), Devices.of(jax.devices())
    run = Lowering(
        stored.config,
        stored.architecture,
        stored.tokenizer.template,
        replace(devices, platform=Platform("tpu", "bfloat16")),
        backend="tpu",
    )
    programs = {"decode": run.decoding(next(run.token_loops())[1]), "gradient": run.gradient(2), **dict(run.update())}
    for name, lowered in programs.items():
        text = lowered.as_text()
        assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|outfeed)", text)
        assert ("stablehlo.while" in text) == (name == "decode")


def test_the_micro_batch_shrinks_to_fit_the_device(toy_run, monkeypatch):
    roomy = trained(toy_run, {"machine.micro_batch_tokens": None}).learner
    rows, resident = max(roomy.packer.sizes), resident_bytes(roomy)
    scratch = 2 * memory.scratch_bytes(roomy.compiled.accumulate[rows])  # The towers run at once.
    monkeypatch.setattr(train_step, "usable_bytes", lambda *_: resident + 0.7 * scratch)
    tight = trained(toy_run, {"machine.micro_batch_tokens": None}).learner
    assert 2 * max(map(memory.scratch_bytes, tight.compiled.accumulate.values())) <= 0.7 * scratch
    monkeypatch.setattr(train_step, "usable_bytes", lambda *_: resident)
    with pytest.raises(UserError, match="shard_state"):
        trained(toy_run, {"machine.micro_batch_tokens": None})


def test_a_compiler_that_refuses_what_would_not_fit_gets_fewer_rows_and_then_recomputation(toy_run, monkeypatch):
    stored, trace = RunFolder.open(toy_run, {"machine.micro_batch_tokens": None}), memory.Planner.trace_accumulate
    planner = Lowering(
        stored.config, stored.architecture, stored.tokenizer.template, Devices.of(jax.devices()), 1e9
    ).planner

    def as_a_tpu(self, rows, rematerialize):
        if rows > most[rematerialize]:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error.")
        return trace(self, rows, rematerialize)

    monkeypatch.setattr(memory.Planner, "trace_accumulate", as_a_tpu)
    for most, recomputes in (((2, 2), False), ((0, 2), True)):
        fit = planner.fit_rows(20)
        assert (fit.bound_by, fit.rematerialize) == ("memory", recomputes) and 0 < fit.rows <= most[recomputes]


def test_running_out_of_memory_gives_advice():
    with pytest.raises(UserError, match="micro_batch_tokens"), memory.advice_when_out_of_memory():
        jax.numpy.zeros((2**24, 2**24)).block_until_ready()


def test_profile_writes_a_trace(run_copy, mpdl):
    mpdl("train", run_copy / "config.yaml", "--out", run_copy, "--steps", STEPS + 5, "--no-eval", "--profile")
    assert list((run_copy / "profile").rglob("*.xplane.pb"))
