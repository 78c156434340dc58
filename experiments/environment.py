"""Lets the scripts here run from a bare checkout. It uses only the standard library, of any Python 3."""

import importlib.util
import os
import resource
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = ("jax", "flax", "optax", "orbax", "typer", "sacrebleu", "chitchat_dataset")
COMPILER = Path(sys.prefix) / "cuda-compiler"  # Off the path: with it, JAX would look for a GPU at every start.
RSS_BYTES = 1 if sys.platform == "darwin" else 1024  # The unit of `ru_maxrss`.
ENTERED = "MPDL_ENVIRONMENT_ENTERED"


def enter(script: str, *extras: str) -> None:
    """Returns if this Python has the libraries. Otherwise runs `script` again in run.sh's environment."""
    sys.path[0] = str(ROOT)
    if all(map(_has, LIBRARIES + extras)):
        return
    if os.environ.get(ENTERED):
        missing = ", ".join(
            "jax[cuda12]" if name == "compiler" else name for name in LIBRARIES + extras if not _has(name)
        )
        print(f"Error: {sys.executable} lacks {missing}. Install it there.", file=sys.stderr)
        sys.exit(2)
    os.environ.update({ENTERED: "1", "MPDL_EXTRAS": ",".join([os.environ.get("MPDL_EXTRAS", ""), *extras])})
    os.execvp("bash", ["bash", str(ROOT / "run.sh"), "python", script, *sys.argv[1:]])


def has_compiler() -> bool:
    """Whether XLA's compiler for NVIDIA cards is installed, for a GPU or by itself."""
    return COMPILER.is_dir() or _has_cuda_plugin()


def _has(name: str) -> bool:
    if name != "compiler":
        return bool(importlib.util.find_spec(name))
    if not _has_cuda_plugin():
        sys.path.append(str(COMPILER))
    return _has_cuda_plugin()


def _has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def child_environment() -> "dict[str, str]":
    """For a Python process that must find this checkout, installed or not."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_BYTES
