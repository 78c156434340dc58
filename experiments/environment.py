"""Lets the scripts here run from a bare checkout. It uses only the standard library, of any Python 3."""

import importlib.util
import os
import resource
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = ("jax", "flax", "optax", "orbax", "typer", "sacrebleu", "chitchat_dataset")
ENTERED = "MPDL_ENVIRONMENT_ENTERED"


def enter(script: str, *extras: str) -> None:
    """Returns if this Python has the libraries. Otherwise runs `script` again in run.sh's environment."""
    sys.path[0] = str(ROOT)
    if all(map(importlib.util.find_spec, LIBRARIES + extras)):
        return
    if os.environ.get(ENTERED):
        print(
            f"Error: {sys.executable} lacks one of {', '.join(LIBRARIES + extras)}. Install it there.", file=sys.stderr
        )
        sys.exit(2)
    os.environ.update({ENTERED: "1", "MPDL_EXTRAS": ",".join([os.environ.get("MPDL_EXTRAS", ""), *extras])})
    os.execvp("bash", ["bash", str(ROOT / "run.sh"), "python", script, *sys.argv[1:]])


def child_environment() -> "dict[str, str]":
    """For a Python process that must find this checkout, installed or not."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
