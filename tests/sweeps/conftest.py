import pytest

from experiments.ablation import runs
from experiments.ablation.command import main
from experiments.sfusion.__main__ import main as sfusion_main
from mpdl_jax import cli
from tests.toy import config_file

SHORT = {"training.steps": 4, "method.freeze_steps": 2, "machine.validate_every": 0, "evaluation.max_rewrites": 0}


@pytest.fixture
def ablate(mpdl, toy, tmp_path, monkeypatch):
    """Its runs stay in this process, which spares their imports, and draw no report."""
    trained = []

    def call(module, config, folder):
        trained.append(folder.name)
        program = cli.main if module[0] == "mpdl_jax" else sfusion_main
        try:
            mpdl(*module[1:], config_file(tmp_path / "configs", config), "--out", folder, program=program)
        except AssertionError as failure:
            print(failure)
            return False
        return True

    def run(*arguments, code=0, preset=True):
        trained.clear()
        given = ("--preset", config_file(tmp_path, toy, SHORT)) if preset else ()
        return mpdl(*given, *arguments, program=main, code=code), list(trained)

    monkeypatch.setattr(runs, "_call", call)
    monkeypatch.setattr("mpdl_jax.evaluation.report.page.write_report", lambda *_: None)
    return run
