"""Runs the checks in order, up to the first that fails, and says what to do about that one."""

import platform
import sys
import threading
import time
from typing import Any

import jax
from jax.experimental import multihost_utils

from mpdl_jax.checking.checks import Checks
from mpdl_jax.terminal import err, printable
from mpdl_jax.training.initialization import library_versions

ADVICE = {
    "devices": "Check the driver with nvidia-smi, and install the JAX that suits it: "
    "MPDL_ACCELERATOR=cuda12 ./run.sh setup",
    "collectives": "Run this again with NCCL_DEBUG=INFO to see why. Between hosts, name their shared network in "
    "NCCL_SOCKET_IFNAME. Within one, try NCCL_P2P_DISABLE=1. Give each task its own GPU.",
    "files": "Set MPDL_CACHE_DIR to a folder with free space that every process can write to.",
    "training": "If another program holds the GPU, end it or set XLA_PYTHON_CLIENT_PREALLOCATE=false. "
    "If not, train with --set machine.compute_type=float32, and send this output in a bug report.",
    "resuming": "Set MPDL_CACHE_DIR and --out to a file system that all processes see alike, and that can lock files.",
    "precision": "Train with --set machine.compute_type=float32, and send this output in a bug report.",
    "generation": "Generate on the CPU, with JAX_PLATFORMS=cpu, and send this output in a bug report.",
}
PATIENCE_SECONDS = 120


def check_machine() -> dict[str, Any]:
    """Every process of a cluster calls it."""
    began, results = time.perf_counter(), []
    checks = Checks()
    with checks.cleanup:
        for name, advice in ADVICE.items():
            results.append(_run_one(checks, name, advice))
            if not results[-1]["ok"]:
                break
        else:
            multihost_utils.sync_global_devices("check")  # The others may still be reading.
    return {
        "ok": results[-1]["ok"],
        "checks": results,
        "not_run": list(ADVICE)[len(results) :],
        **checks.facts,
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "versions": library_versions(),
        "seconds": round(time.perf_counter() - began, 1),
    }


def as_lines(report: dict[str, Any]) -> list[str]:
    lines = [report["system"], ", ".join(f"{name} {version}" for name, version in report["versions"].items())]
    for key in ("devices", "platform"):
        if key in report:
            lines.append(f"{key}: " + ", ".join(f"{name}={value}" for name, value in report[key].items()))
    lines.append("")
    for result in report["checks"]:
        lines.append(f"{'ok' if result['ok'] else 'FAILED':7}{result['name']:12}{result['found']}")
    lines += [f"{'-':7}{name:12}not run" for name in report["not_run"]]
    lines.append("")
    if seconds := report.get("step_seconds"):
        times = ", ".join(f"{stage} {1000 * value:.0f} ms" for stage, value in seconds.items())
        lines.append(f"A step of this small model takes: {times}.")
    ending = f"This machine can train. The check took {report['seconds']:.0f} s."
    return list(map(printable, [*lines, ending if report["ok"] else report["checks"][-1]["advice"]]))


def _run_one(checks: Checks, name: str, advice: str) -> dict[str, Any]:
    if jax.process_index() == 0:
        err.print(f"Checking {name}.")
    # A collective that cannot connect raises nothing. It waits.
    warning = f"The {name} check is taking too long, and may hang. {advice}"
    slow = threading.Timer(PATIENCE_SECONDS, lambda: print(warning, file=sys.stderr))  # `err` may be silenced.
    slow.start()
    try:
        return {"name": name, "ok": True, "found": getattr(checks, name)()}
    except Exception as error:  # Whatever a driver or a library raises is this check's finding.
        return {"name": name, "ok": False, "found": str(error)[:600] or type(error).__name__, "advice": advice}
    finally:
        slow.cancel()
