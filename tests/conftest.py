import gc
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"  # The tests compare exact results, so they ignore a GPU.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # A tiny model spends its time compiling, not running.
os.environ["PJRT_NPROC"] = os.environ["OMP_NUM_THREADS"] = "1"  # Each worker has one core.
if version("jaxlib").startswith(("0.7.", "0.8.", "0.9.", "0.10.")):  # XLA aborts at a flag that it no longer has.
    # Together they more than halve the time to compile the toy model.
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
gc.set_threshold(100_000)  # As the commands do.
REAL_DATA_DIR = os.environ.get("MPDL_DATA_DIR")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.toy")

import mpdl_jax  # noqa: E402
from mpdl_jax.cli import main  # noqa: E402
from mpdl_jax.models.pretrained import locate_model  # noqa: E402
from mpdl_jax.runs.folder import RunFolder  # noqa: E402
from mpdl_jax.runtime.process import use_compilation_cache  # noqa: E402
from mpdl_jax.settings.loading import with_overrides  # noqa: E402
from tests.toy import write_toy  # noqa: E402


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    """One folder and one cache for all workers and child processes, so that each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["MPDL_CACHE_DIR"] = str(shared / "cache")
    os.environ.pop("MPDL_DATA_DIR", None)  # Only the tests that ask for it see it.
    os.environ["MPDL_MIRROR"] = "no-downloads:"  # Or a test would fetch corpora, and train the real relevance judge.
    use_compilation_cache()
    return shared


@pytest.fixture(scope="session")
def made_once(shared_folder):
    """`make(folder)` runs in one worker, and all share the folder. Tests must not change it."""

    def folder_of(name, make):
        with FileLock(shared_folder / f"{name}.lock"):
            if not (shared_folder / f"{name}.done").exists():
                make(shared_folder / name)
                (shared_folder / f"{name}.done").touch()
        return shared_folder / name

    return folder_of


@pytest.fixture(scope="session")
def toy_run(made_once):
    """Trained through both stages, and evaluated."""

    def make(folder):
        mpdl_jax.evaluate(mpdl_jax.train(with_overrides(write_toy(folder), {"machine.out": str(folder / "run")})))

    return made_once("toy", make) / "run"


@pytest.fixture(scope="session")
def toy(toy_run):
    return RunFolder.open(toy_run).config


@pytest.fixture
def run_copy(toy_run, tmp_path):
    return Path(shutil.copytree(toy_run, tmp_path / "run"))


@pytest.fixture
def mpdl(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, which spares the imports."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0, program=main):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mpdl", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            program()
        result = Result(ended.value.code or 0, *capsys.readouterr())
        assert result.code == code, result.err
        return result

    return run


@pytest.fixture(scope="session")
def real_data_dir():
    if not REAL_DATA_DIR or not (Path(REAL_DATA_DIR) / "sdgc").is_dir():
        pytest.skip("needs the Shakespeare and SDGC corpora in MPDL_DATA_DIR")
    return Path(REAL_DATA_DIR)


@pytest.fixture(scope="session")
def hub():
    def locate(name):
        try:
            return locate_model(name)
        except mpdl_jax.UserError as error:
            pytest.skip(str(error))

    return locate


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        opened = browser.new_page()
        opened.route(
            lambda url: not url.startswith(("file:", "data:", "http://127.0.0.1")), lambda route: route.abort()
        )
        yield opened
        browser.close()
