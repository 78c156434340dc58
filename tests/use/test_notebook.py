import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import nbformat
import pytest
from nbclient import NotebookClient

from tests.servers import CONTEXT
from tests.teacher.mock import mock_teacher
from tests.toy import HANG_SECONDS, ROOT, SHORT, STEPS, config_file, losses, transfer_rows, write_rows


@pytest.fixture
def teacher():
    with mock_teacher() as running:
        yield running


def test_the_notebook_makes_a_taught_character_top_to_bottom(chat, teacher, tmp_path, monkeypatch):
    options = ["--base-model", chat.model.base, "--dialogue", *chat.data.dialogue]
    options += ["--teacher", teacher.url, "--teacher-model", "mock", "--steps", "3", "--freeze-steps", "1"]
    for setting in ("data.max_tokens=48", "machine.micro_batch_tokens=128", "generation.max_tokens=9"):
        options += ["--set", setting]
    options += ["--set", f"evaluation.gpt2={chat.evaluation.gpt2}"]
    text = write_rows(tmp_path / "fancy.txt", [(s1,) for _, s1 in transfer_rows()])
    form = {
        "STYLE": "my text",
        "TEXT_FILE": text,
        "OPTIONS": shlex.join(options),
        "DRIVE_FOLDER": str(tmp_path / "drive"),
    }
    notebook = nbformat.read(ROOT / "notebooks/mpdl_jax.ipynb", 4)
    for cell in notebook.cells:
        cell.source = re.sub(
            r'^(\w+) = ".*"(?=  # @param)',
            lambda m: f"{m[1]} = {form[m[1]]!r}" if m[1] in form else m[0],
            cell.source,
            flags=re.M,
        )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    NotebookClient(notebook, timeout=HANG_SECONDS, resources={"metadata": {"path": tmp_path}}).execute()

    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "This machine can train" in shown and "srcdoc" in shown and "everyday: " in shown
    assert (tmp_path / "drive/fancy/checkpoints/3").is_dir()
    assert teacher.answered and '"kept": true' in (tmp_path / "drive/fancy/teacher.jsonl").read_text()
    archived = zipfile.ZipFile(tmp_path / "drive/fancy-model.zip").namelist()
    assert {"character/adapter_model.safetensors", "character.gguf", "Modelfile"} <= set(archived)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_trains_serves_its_page_and_exports(toy, tmp_path, source):
    def run(*command, **more):
        return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **more).stdout

    copy, site, pip = tmp_path / "copy", tmp_path / "site", (sys.executable, "-m", "pip")
    for name in ("mpdl_jax", "data_pipeline", "pyproject.toml", "requirements.txt", "README.md"):
        (shutil.copytree if "." not in name else shutil.copy)(ROOT / name, copy / name)
    if source == "git":
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
            run("git", *command.split(), cwd=copy)
        package = f"git+{copy.as_uri()}"
    else:
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", copy, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site, package)
    script = f"""if True:
        import httpx, mpdl_jax, data_pipeline
        assert all({str(site)!r} in one.__file__ for one in (mpdl_jax, data_pipeline))
        run = mpdl_jax.train({str(config_file(tmp_path, toy, SHORT))!r})
        mpdl_jax.export(run, "model.gguf")
        server = mpdl_jax.serve(run, port=0, context={CONTEXT}, wait=False)
        print(*(httpx.get(server.url + path, trust_env=False).status_code for path in ("/", "/main.js", "/style.css")))
    """
    assert run(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}).endswith(
        "200 200 200\n"
    )
    shipped = {path.relative_to(site) for path in site.rglob("*")}
    sources = (path for name in ("mpdl_jax", "data_pipeline") for path in (ROOT / name).rglob("*.*"))
    assert {path.relative_to(ROOT) for path in sources if path.suffix != ".pyc"} <= shipped


def test_a_run_comes_back_from_its_backup_after_a_disconnect(run_copy, toy_run, tmp_path, mpdl):
    command = ("train", toy_run / "config.yaml", "--out", run_copy, "--backup", "drive", "--no-eval", "--steps")
    mpdl(*command, STEPS + 1)
    shutil.rmtree(run_copy)
    assert f"Resuming after step {STEPS + 1}" in mpdl(*command, STEPS + 2).err
    assert {path.name for path in (tmp_path / "drive/checkpoints").iterdir()} == {str(STEPS + 1), str(STEPS + 2)}
    assert len(losses(tmp_path / "drive")) == STEPS + 2

    shutil.rmtree(run_copy)
    shutil.copytree(toy_run, run_copy)
    assert "a later step" in mpdl(*command, STEPS + 3, code=2).err
