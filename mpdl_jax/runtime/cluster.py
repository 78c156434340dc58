"""How the processes of one run join, and part."""

import ipaddress
import os
import re
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import jax
from jax._src.clusters import ClusterEnv

from data_pipeline.errors import UserError
from mpdl_jax.runtime.platform import choose_platform
from mpdl_jax.terminal import err, warn

_LOOPBACK_NAME = re.compile(r"((.+\.)?localhost|localhost[46]?(\.localdomain6?)?|ip6-(localhost|loopback))\.?", re.I)


class Cluster(NamedTuple):
    """How the processes of one run find each other. Without a coordinator, JAX asks Slurm or the TPU pod."""

    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None


def join(cluster: Cluster) -> None:
    """Must come before the backend starts, and starts it."""
    patience = int(os.environ.get("MPDL_HEARTBEAT_SECONDS", "100"))
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.processes,
            cluster.process_id,
            cluster_detection_method="deactivate" if cluster.coordinator else None,
            coordinator_bind_address=_bind_address(cluster),
            heartbeat_timeout_seconds=patience,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the cluster: {str(error).splitlines()[0]}\n"
            "Outside Slurm and TPU pods, give --coordinator HOST:PORT, --processes and --process-id."
        ) from error
    # JAX has just taken SIGTERM for a notice that nothing here reads, so one sent before the first step would be lost.
    signal.signal(signal.SIGTERM, on_termination or signal.SIG_DFL)
    if jax.process_count() > 1 and _cache_would_hang():
        jax.config.update("jax_enable_compilation_cache", False)


def leave_and_score(folder: Path, options: Sequence[str] = ()) -> NoReturn:
    """For process 0. Its backend spans the cluster for good, so a fresh process takes its place to score alone."""
    environment = dict(os.environ)
    if _kind() == "tpu":
        environment["JAX_PLATFORMS"] = "cpu"
        err.print("Scoring on the CPU, since one worker of a TPU pod cannot start its chips without the others.")
    jax.distributed.shutdown()
    sys.stdout.flush()
    command = [sys.executable, "-P", "-m", "mpdl_jax", "evaluate", str(folder.absolute())]
    os.execve(sys.executable, [*command, *options], environment)


def _bind_address(cluster: Cluster) -> str | None:
    """The one address at which the others will look for process 0. None leaves it to JAX."""
    coordinator, _, number = cluster
    if coordinator is None:
        coordinator, _, number, _ = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, None, None, 300)
        if coordinator is None:
            return None
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator needs HOST:PORT, such as node1:29500, not {coordinator!r}.")
    if _LOOPBACK_NAME.fullmatch(host) or _addresses(host, socket.AI_NUMERICHOST):
        return coordinator
    if number != 0 or os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return None
    # Debian and Ubuntu resolve a host's own name to 127.0.1.1, where no other host could reach it.
    is_alone = cluster.processes == 1 or os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    for address in _addresses(host):
        if (is_alone or not ipaddress.ip_address(address).is_loopback) and _is_own(address):
            return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    warn(
        f"Here {host} is no address that another host could reach, so the coordinator must listen on every interface. "
        "Give --coordinator an IP address, or localhost if all processes run here."
    )
    return None


def _addresses(host: str, flags: int = 0) -> list[str]:
    """IPv4 comes first, since every client tries it."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM, flags=flags)
    except (OSError, UnicodeError):
        return []
    return sorted((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)


def _is_own(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def _cache_would_hang() -> bool:
    if _kind() == "cpu":
        # With JAX 0.12.1, the first sum of gradients never ends once process 0 has loaded a cached program. The other
        # processes compile anyway, so the cache saved no waiting.
        return True
    # Each process tunes a share of a program's kernels and waits for the other shares, which never come from a
    # process that found the program in its cache. The cache goes, not the sharing: processes that tune alone can
    # order their collectives differently, and that hangs too.
    return _kind() == "gpu" and _autotuning_is_shared()


def _autotuning_is_shared() -> bool:
    values = re.findall(r"--xla_gpu_shard_autotuning(?:=(\w+))?", os.environ.get("XLA_FLAGS", ""))
    return not values or values[-1].lower() not in ("false", "0")


def _kind() -> str:
    return choose_platform(jax.local_devices()[0]).kind
