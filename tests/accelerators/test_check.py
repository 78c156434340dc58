import json

import jax
import pytest

from mpdl_jax.checking import checks
from tests.servers import free_port
from tests.toy import finish, start


def test_check_passes_offline_on_two_processes_and_leaves_nothing(shared_folder):
    cluster = ("--coordinator", f"127.0.0.1:{free_port()}", "--processes", 2, "--process-id")
    processes = [start("check", "--json", *cluster, number, env={"HF_HUB_OFFLINE": "1"}) for number in (0, 1)]
    first, second = (finish(process)[0] for process in processes)
    report = json.loads(first[first.index("{") :])  # Gloo greets on standard output.
    assert report["ok"] and not report["not_run"] and "{" not in second
    assert (report["devices"]["count"], report["platform"]["compute_type"]) == (2, "float32")
    assert report["step_seconds"]["dual"] > 0
    assert not list((shared_folder / "cache/check").iterdir())


def test_a_failed_check_says_what_to_do(mpdl, monkeypatch, tmp_path):
    monkeypatch.setenv("MPDL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jax.lax, "psum", lambda numbers, _: 2 * numbers)
    lines = mpdl("check", code=1).out.splitlines()
    assert "FAILED collectives a sum over the devices is wrong" in lines and "NCCL_DEBUG" in lines[-1]
    assert "-      training    not run" in lines


def test_the_comparison_with_float32_notices_a_wrong_loss(run_copy):
    checker = checks.Checks()
    checker.folder = run_copy.parent
    checker.devices()
    assert "in float32" in checker.precision()
    *earlier, last = (run_copy / "metrics.jsonl").read_text().splitlines()
    row = json.loads(last)
    row["validation_dia"] *= 1.01
    (run_copy / "metrics.jsonl").write_text("\n".join([*earlier, json.dumps(row), ""]))
    with pytest.raises(checks.Failed):
        checker.precision()
