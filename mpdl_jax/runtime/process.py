"""What a process does once, before its first computation."""

import ctypes
import os
import platform
import shutil
import subprocess
import zlib
from functools import cache
from importlib.util import find_spec

import jax

from data_pipeline.storage import cache_folder
from mpdl_jax.runtime.cluster import Cluster, join
from mpdl_jax.runtime.platform import Platform, choose_platform, cpu_features
from mpdl_jax.terminal import warn

ACCELERATOR_PLUGINS = ("jax_plugins", "libtpu")
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # glibc's names for mallopt's settings.


def start(cluster: Cluster | None = None) -> None:
    """For commands, which own their process. A library call uses only `use_compilation_cache`."""
    if _cpu_was_asked_for() or not any(map(find_spec, ACCELERATOR_PLUGINS)):
        use_one_arena()  # It cannot wait for the platform: by then, XLA's threads have their arenas.
    if cluster is not None:
        join(cluster)
    use_compilation_cache()
    chosen = choose_platform(jax.local_devices()[0])
    if chosen.keep_freed_memory:
        keep_freed_memory()
    if chosen.kind == "cpu" and not _cpu_was_asked_for() and _has_nvidia_gpu():
        warn("This machine has an NVIDIA GPU, but JAX runs on the CPU. Use MPDL_ACCELERATOR=cuda12 ./run.sh setup")


@cache
def use_compilation_cache() -> None:
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        # Hosts may share a home folder, and code built for one CPU can crash another.
        features = zlib.crc32(cpu_features().encode())
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(f"xla/{features:x}")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def keep_freed_memory() -> None:
    """XLA's CPU runtime frees its scratch memory after every call. Faulting it in again costs a fifth of a step."""
    _mallopt(_MMAP_MAX, 0)
    _mallopt(_TRIM_THRESHOLD, -1)


def use_one_arena() -> None:
    """`keep_freed_memory` holds only for malloc's main arena."""
    _mallopt(_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """For when what `keep_freed_memory` kept will not be used again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class ScratchMemory:
    """A CPU's runtime takes a program's scratch memory from malloc, as soon as the program is queued."""

    def __init__(self, chosen: Platform) -> None:
        self._platform, self._largest, self._last = chosen, 0, 0

    def make_room(self, size: int, earlier: object) -> None:
        """Before a program of this `size` is queued behind the one that makes `earlier`. 0 is any other program."""
        if not self._platform.queue_ahead:
            jax.block_until_ready(earlier)
        outgrown = size > self._largest  # Smaller sizes' scratch cannot be reused.
        if self._platform.keep_freed_memory and (outgrown or (self._platform.frugal and not 0 < size == self._last)):
            release_freed_memory()
        self._largest, self._last = max(size, self._largest), size


def _mallopt(setting: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(setting, value)


def _cpu_was_asked_for() -> bool:
    return "cpu" in (os.environ.get("JAX_PLATFORMS"), os.environ.get("MPDL_ACCELERATOR"))


def _has_nvidia_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    try:
        return b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
