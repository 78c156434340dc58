"""run.sh in a copy of the checkout, with stand-ins that record what it would install and run."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.toy import ROOT

PYTHON = """#!/bin/sh
echo "$*" >> "$CALLS"
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; fi
"""


@pytest.fixture
def launch(tmp_path):
    checkout, tools = tmp_path / "my checkout", tmp_path / "bin"
    shutil.copytree(ROOT / "experiments", checkout / "experiments")
    for name in ("run.sh", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    tools.mkdir()

    def run(*command, gpu=False, **variables):
        for name, text in (
            ("python3", PYTHON),
            ("nvidia-smi", "#!/bin/sh\necho 'GPU 0: Tesla T4'" if gpu else "#!/bin/sh\nexit 9"),
        ):
            (tools / name).write_text(text)
            (tools / name).chmod(0o755)
        (tmp_path / "calls").write_text("")
        environment = {"PATH": f"{tools}:{os.environ['PATH']}", "CALLS": str(tmp_path / "calls")} | variables
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return result, (tmp_path / "calls").read_text()

    return run


def test_it_installs_once_from_any_folder_and_passes_options_on(launch):
    _, calls = launch("my checkout/run.sh", "sample", "--steps", "3")
    assert "-m venv" in calls and "pip install" in calls and "cuda" not in calls
    assert launch("my checkout/run.sh", "sample", "--steps", "3")[1] == "-P -m mpdl_jax train sample --steps 3\n"


@pytest.mark.parametrize(("gpu", "named", "cuda"), [(True, "", True), (False, "cuda12", True), (True, "cpu", False)])
def test_it_takes_the_cuda_build_where_it_finds_a_gpu_or_is_told_to(launch, gpu, named, cuda):
    assert ("jax[cuda12]" in launch("my checkout/run.sh", "setup", gpu=gpu, MPDL_ACCELERATOR=named)[1]) == cuda


@pytest.mark.parametrize(("device", "tpu"), [("0x0063", True), ("0x0042", False)])  # The second is a network card.
def test_a_tpu_vm_gets_the_tpu_build_and_a_bucket_its_package(launch, tmp_path, device, tpu):
    (chip := tmp_path / "pci/0000:00:04.0").mkdir(parents=True)
    (chip / "vendor").write_text("0x1ae0\n")
    (chip / "device").write_text(f"{device}\n")
    _, calls = launch("my checkout/run.sh", "sample", "--out", "gs://b/run", MPDL_PCI=str(chip.parent))
    assert ("jax[tpu]" in calls) == tpu and "[gs]" in calls


def test_an_existing_environment_is_used_as_it_is(launch):
    result, calls = launch(str(ROOT / "run.sh"), "mpdl", "--help", MPDL_PYTHON=sys.executable)
    assert "generate" in result.stdout and not calls
    result, _ = launch("my checkout/run.sh", "sample", MPDL_PYTHON="/no/such/python")
    assert result.returncode == 2 and "pip install -r" in result.stderr


def test_ablate_makes_the_environment_from_a_bare_python(launch):
    _, calls = launch(sys.executable, "-S", "my checkout/experiments/ablate.py", "--no-dx")
    assert "pip install" in calls and calls.endswith("experiments/ablate.py --no-dx\n")


def test_an_unused_gpu_is_warned_of(launch, tmp_path, monkeypatch, capsys):
    from mpdl_jax.runtime import process

    launch("true", gpu=True)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("MPDL_ACCELERATOR", raising=False)
    process.start()
    assert "JAX runs on the CPU" in capsys.readouterr().err
