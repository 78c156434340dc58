import os
import shlex
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from data_pipeline.errors import UserError
from mpdl_jax.runtime.cluster import Cluster, join, leave_and_score
from tests.toy import ROOT, finish, start


@pytest.fixture
def pretend(monkeypatch):
    """A cluster that opens no socket. Returns what was asked of JAX and of the system, in order."""

    def make(kind="cpu", processes=2):
        asked = {}
        monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: asked.update(options))
        monkeypatch.setattr(jax.distributed, "shutdown", lambda: asked.update(left=True))
        monkeypatch.setattr(jax, "process_count", lambda: processes)
        monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(platform=kind)])
        monkeypatch.setattr(os, "execve", lambda _, command, env: asked.update(command=command, env=env))
        return asked

    before = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", True)
    yield make
    jax.config.update("jax_enable_compilation_cache", before)


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.0.1.1", "127.1", "[::1]", "localhost", "LocalHost.", "ip6-localhost", "192.0.2.7"]
)
def test_an_address_or_localhost_is_bound_as_typed(pretend, host):
    asked = pretend()
    join(Cluster(f"{host}:29500", 2, 0))
    assert asked["coordinator_bind_address"] == f"{host}:29500"


@pytest.mark.parametrize(
    ("resolved", "nodes", "bound"),
    [("192.0.2.7", "2", "192.0.2.7:29500"), ("127.0.1.1", "1", "127.0.1.1:29500"), ("127.0.1.1", "2", None)],
)
@pytest.mark.parametrize("typed", [Cluster("node1:29500", 2, 0), Cluster()], ids=["typed", "slurm"])
def test_a_host_name_is_bound_at_its_address_if_the_others_can_reach_that(
    pretend, monkeypatch, capsys, typed, resolved, nodes, bound
):
    def resolve(host, *_, flags=0, **__):
        if flags:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ({"node1": resolved}[host], 0))]

    slurm = {"JOB_ID": "1", "STEP_NODELIST": "node[1-2]", "NTASKS": "2", "PROCID": "0", "LOCALID": "0"}
    for name, value in (slurm | {"STEP_NUM_NODES": nodes}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("JAX_COORDINATOR_PORT", "29500")
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr("mpdl_jax.runtime.cluster._is_own", lambda _: True, raising=False)
    asked = pretend()
    join(typed)
    assert asked["coordinator_bind_address"] == bound
    assert ("every interface" in capsys.readouterr().err) == (bound is None)


@pytest.mark.parametrize("typed", ["node1", "node1:", ":29500", "node1:http", "node1:0", "node1:65536", "[::1]"])
def test_a_coordinator_needs_a_host_and_a_port(pretend, typed):
    asked = pretend()
    with pytest.raises(UserError, match="needs HOST:PORT"):
        join(Cluster(typed, 2, 0))
    assert not asked


@pytest.mark.parametrize(
    ("kind", "processes", "flags", "cached"),
    [
        ("gpu", 2, "", False),
        ("gpu", 2, "--xla_gpu_autotune_level=2", False),
        ("gpu", 2, "--xla_gpu_shard_autotuning=false --xla_gpu_shard_autotuning", False),
        ("gpu", 2, "--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=2", True),
        ("gpu", 1, "", True),
        ("cpu", 2, "", False),
        ("cpu", 1, "", True),
        ("tpu", 2, "", True),
    ],
)
def test_processes_use_no_cache_where_it_would_hang_them(pretend, monkeypatch, kind, processes, flags, cached):
    pretend(kind, processes)
    monkeypatch.setenv("XLA_FLAGS", flags)
    join(Cluster())
    assert jax.config.jax_enable_compilation_cache == cached
    assert os.environ["XLA_FLAGS"] == flags


@pytest.mark.parametrize(("kind", "platforms"), [("gpu", "given"), ("tpu", "cpu")])
def test_process_0_leaves_and_then_scores_alone(pretend, monkeypatch, capsys, tmp_path, kind, platforms):
    asked = pretend(kind)
    monkeypatch.setenv("JAX_PLATFORMS", "given")
    leave_and_score(tmp_path)
    assert list(asked) == ["left", "command", "env"]
    assert asked["command"][-2:] == ["evaluate", str(tmp_path)]
    assert asked["env"]["JAX_PLATFORMS"] == platforms
    assert ("Scoring on the CPU" in capsys.readouterr().err) == (kind == "tpu")


def test_a_signal_between_joining_and_the_first_step_is_not_lost():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = (
        "import signal; from mpdl_jax.runtime.cluster import Cluster, join\n"
        f"join(Cluster('127.0.0.1:{port}', 1, 0)); signal.raise_signal(signal.SIGTERM)"
    )
    finish(start(script, program=("-c",)), -signal.SIGTERM)


def run_batch_script(name, folder, *arguments):
    """Returns its #SBATCH options, and the command it ran, and whether that took the shell's place."""
    for stand_in in (folder / "srun", folder / "run.sh"):
        stand_in.write_text(f"#!{sys.executable}\nimport os, shlex, sys; print(os.getpid(), shlex.join(sys.argv[1:]))")
        stand_in.chmod(0o755)
    script = ROOT / "experiments" / name
    lines = [line.removeprefix("#SBATCH ") for line in script.read_text().splitlines() if line.startswith("#SBATCH ")]
    slurm = {"SLURM_CPUS_PER_TASK": "3", "SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_COUNT": "6"}
    env = os.environ | slurm | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    shell = subprocess.Popen(["bash", script, *arguments], cwd=folder, env=env, stdout=subprocess.PIPE, text=True)
    pid, *command = shlex.split(shell.communicate()[0])
    return dict(line.partition("=")[::2] for line in lines), command, int(pid) == shell.pid


def test_the_training_job_lets_process_0_outlive_the_others(tmp_path):
    options, command, _ = run_batch_script("train.slurm", tmp_path, "my config.yaml")
    split = command.index("./run.sh")
    assert {"--wait=0", "--kill-on-bad-exit=0", "--cpus-per-task=3"} <= set(command[:split])
    assert command[split + 1 :] == ["my config.yaml", "--cluster"]
    assert options["--signal"].startswith("TERM@") and "--mem" in options
    assert options["--ntasks-per-node"] == options["--gpus-per-node"]


def test_the_sweep_is_the_process_that_slurm_signals(tmp_path):
    options, command, replaced_the_shell = run_batch_script("ablate.slurm", tmp_path, "--no-dx")
    assert command == ["python", "experiments/ablate.py", "--no-dx", "--task", "1/6"]
    assert options["--signal"].startswith("B:TERM@") and replaced_the_shell and "--mem" in options
