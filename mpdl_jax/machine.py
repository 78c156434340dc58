"""What a process does once, before its first computation."""

import ctypes
import os
import platform
import shutil
import subprocess
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax

from data_pipeline.errors import UserError
from data_pipeline.storage import cache_folder
from mpdl_jax.terminal import warn

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # glibc's names for mallopt's settings.


class Cluster(NamedTuple):
    """How the processes of one run find each other. Without a coordinator, JAX asks Slurm or the TPU pod."""

    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None


def start(cluster: Cluster | None = None) -> None:
    """For commands, which own their process. A library call uses only `use_compilation_cache`."""
    keep_freed_memory()
    if cluster is not None:
        _join(cluster)
    use_compilation_cache()
    if jax.default_backend() == "cpu" and not _cpu_was_asked_for() and _has_nvidia_gpu():
        warn("This machine has an NVIDIA GPU, but JAX runs on the CPU. Use MPDL_ACCELERATOR=cuda12 ./run.sh setup")


@cache
def use_compilation_cache() -> None:
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        # Hosts may share a home folder, and code built for one CPU can crash another.
        cpu = Path("/proc/cpuinfo")
        lines = cpu.read_text().splitlines() if cpu.is_file() else []
        features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(f"xla/{zlib.crc32(features.encode()):x}")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def keep_freed_memory() -> None:
    """XLA's CPU runtime frees its scratch memory after every call. Faulting it in again costs a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(setting, value)


def release_freed_memory() -> None:
    """For when what `keep_freed_memory` kept will not be used again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _join(cluster: Cluster) -> None:
    patience = int(os.environ.get("MPDL_HEARTBEAT_SECONDS", "100"))
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.processes,
            cluster.process_id,
            cluster_detection_method="deactivate" if cluster.coordinator else None,
            coordinator_bind_address=cluster.coordinator,
            heartbeat_timeout_seconds=patience,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the cluster: {str(error).splitlines()[0]}\n"
            "Outside Slurm and TPU pods, give --coordinator HOST:PORT, --processes and --process-id."
        ) from error


def _cpu_was_asked_for() -> bool:
    return "cpu" in (os.environ.get("JAX_PLATFORMS"), os.environ.get("MPDL_ACCELERATOR"))


def _has_nvidia_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    try:
        return b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
