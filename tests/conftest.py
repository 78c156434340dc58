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
os.environ["MPDL_CPU_TYPE"] = "float32"  # So that they hold on every CPU. Some ask for bfloat16.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # A tiny model spends its time compiling, not running.
os.environ["PJRT_NPROC"] = os.environ["OMP_NUM_THREADS"] = "1"  # Each worker has one core.
if version("jaxlib").startswith(("0.7.", "0.8.", "0.9.", "0.10.")):  # XLA aborts at a flag that it no longer has.
    # Together they more than halve the time to compile the toy model.
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
# No test may reach a real store or tracker, or look for a cloud's credentials.
os.environ |= dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"), "http://127.0.0.1:9")
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "WANDB_MODE": "offline"}
os.environ["WANDB_ERROR_REPORTING"] = "false"
gc.set_threshold(100_000)  # As the commands do.
REAL_DATA_DIR = os.environ.get("MPDL_DATA_DIR")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.toy")

import mpdl_jax  # noqa: E402
from experiments.ablation import runs  # noqa: E402
from experiments.ablation.command import main as ablate_main  # noqa: E402
from experiments.sfusion.__main__ import main as sfusion_main  # noqa: E402
from mpdl_jax.cli import main  # noqa: E402
from mpdl_jax.models.pretrained import locate_model  # noqa: E402
from mpdl_jax.runs.folder import RunFolder  # noqa: E402
from mpdl_jax.runtime.process import use_compilation_cache  # noqa: E402
from mpdl_jax.settings.loading import with_overrides  # noqa: E402
from tests.chat_models import write_chat_model  # noqa: E402
from tests.toy import CHAT_STEPS, SHORT, config_file, write_toy  # noqa: E402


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


@pytest.fixture(scope="session")
def chat(toy, made_once):
    base = made_once("chat base", lambda folder: write_chat_model(folder, sharpness=3, num_hidden_layers=1))
    settings = {"model.base": str(base), "model.adapter_rank": 8, "model.system_prompt": "thou art a cat"}
    settings |= {"model.dropout": 0.0, "model.attention_dropout": 0.0, "evaluation.gpt2": toy.model.base}
    settings |= {"training.steps": CHAT_STEPS, "method.freeze_steps": 150, "training.adapter_rate_factor": 3}
    settings |= {"generation.max_tokens": 9}  # An untrained base never ends a reply.
    return with_overrides(toy, settings | {"machine.micro_batch_tokens": 128, "machine.save_every": CHAT_STEPS - 2})


@pytest.fixture(scope="session")
def chat_run(chat, made_once):
    return made_once("chat run", lambda folder: mpdl_jax.train(with_overrides(chat, {"machine.out": str(folder)})))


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


@pytest.fixture
def ablate(mpdl, toy, tmp_path, monkeypatch):
    """Its runs stay in this process, which spares their imports, and draw no report."""
    trained = []

    def call(module, config, folder):
        trained.append(folder.name)
        program = main if module[0] == "mpdl_jax" else sfusion_main
        try:
            mpdl(*module[1:], config_file(tmp_path / "configs", config), "--out", folder, program=program)
        except AssertionError as failure:
            print(failure)
            return False
        return True

    def run(*arguments, code=0, preset=True):
        trained.clear()
        given = ("--preset", config_file(tmp_path, toy, SHORT)) if preset else ()
        return mpdl(*given, *arguments, program=ablate_main, code=code), list(trained)

    monkeypatch.setattr(runs, "_call", call)
    monkeypatch.setattr("mpdl_jax.evaluation.report.page.write_report", lambda *_: None)
    return run


@pytest.fixture(scope="session")
def real_data_dir():
    if not REAL_DATA_DIR or not (Path(REAL_DATA_DIR) / "sdgc").is_dir():
        pytest.skip("needs the Shakespeare and SDGC corpora in MPDL_DATA_DIR")
    return Path(REAL_DATA_DIR)


@pytest.fixture(scope="session")
def hub():
    """It skips only if the hub's own client cannot see the model either, so that a broken downloader fails."""
    import huggingface_hub

    def locate(name):
        try:
            return locate_model(name)
        except mpdl_jax.UserError:
            try:
                huggingface_hub.model_info(name, timeout=10)
            except Exception as error:
                pytest.skip(f"cannot reach {name}: {error}")
            raise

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
        opened = browser.new_context().new_page()
        opened.route(
            lambda url: not url.startswith(("file:", "data:", "http://127.0.0.1")), lambda route: route.abort()
        )
        yield opened
        browser.close()
