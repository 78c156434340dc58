"""Every choice that depends on the hardware. It is made once, outside any trace, and handed down."""

import math
import os
import platform as host
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError


@dataclass(frozen=True)
class Platform:
    kind: str  # cpu, gpu or tpu. Array code reads only the choices below.
    compute_type: str
    fused_attention: bool = False  # cuDNN's kernel.
    vocabulary_multiple: int = 128  # The head is padded to this once, or cuBLAS pads it at every product.
    cpu_kernels: bool = False  # Lay products out for them. See models/products.py.
    logits_at_once: int = 2**27  # In a loss.
    unroll_decoding: bool = True  # In a loop over the blocks, the host would choose each matrix of each token.
    block_steps: int = 5  # Tokens between two checks for the end. A check stalls an accelerator.
    top_k_blocks: tuple[int, ...] = (128, 8)  # See decoding/top_k.py.
    # From a head of this many weights on, skip padding: pack a decoder's sources, shrink its batch as rows finish,
    # and leave unused target slots out of the loss. Below it, compiling all that costs more than it saves.
    skip_padding_from: float = math.inf
    stack_towers: bool = True  # Decode with both towers in one loop, which halves the kernels in a row.
    tower_threads: bool = False  # Run the two towers at once, so that each fills the other's waits.
    queue_ahead: bool = True  # Keep work queued while the host packs.
    micro_batch_tokens: int = 16384  # Larger micro-batches gain little.
    micro_batch_states: float = math.inf  # Tokens × layers × width, for a device that reports no memory limit.
    micro_batch_sizes: int = 3  # Each is one program to compile.
    serving_slots: int = 16384  # Of the server's KV cache. A long conversation's every token reads them all.
    parallel_compiles: bool = False  # On a GPU they would disturb each other's autotuning.
    keep_freed_memory: bool = False  # Tune malloc.
    frugal: bool = False  # Keep only the scratch memory of the program that ran last.

    @property
    def activation_type(self) -> str:
        """Between the products. A CPU gains only on large products, and converts all else."""
        return "float32" if self.cpu_kernels else self.compute_type


FLOAT32 = Platform("any", "float32")  # For discriminators and judges, which compute alike on every device.
CPU = Platform(
    "cpu",
    "float32",
    vocabulary_multiple=1,
    cpu_kernels=True,
    logits_at_once=2**25,
    unroll_decoding=False,
    block_steps=1,
    top_k_blocks=(),  # Its own kernel makes one pass for any k.
    skip_padding_from=10**6,
    stack_towers=False,
    tower_threads=True,
    queue_ahead=False,  # The host is the device, and the runtime takes scratch memory for all queued work at once.
    micro_batch_tokens=1152,
    micro_batch_states=2e7,  # About 1 GB of scratch for each tower.
    micro_batch_sizes=4,
    serving_slots=4608,  # SillyTavern sends up to 4,095 tokens, by another tokenizer's count.
    parallel_compiles=True,
    keep_freed_memory=True,
)


@cache
def cpu_features() -> str:
    cpu = Path("/proc/cpuinfo")
    lines = cpu.read_text().splitlines() if cpu.is_file() else []
    return next((line for line in lines if line.startswith(("flags", "Features"))), host.processor())


def host_memory() -> int:
    """In bytes. A container or a Slurm job has less than its machine, by its control group or one above it."""
    groups, limits = Path("/proc/self/cgroup"), [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in groups.read_text().splitlines() if groups.is_file() else []:
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):
            file = Path(f"/sys/fs/cgroup/{controller}{folder}", "memory.limit_in_bytes" if controller else "memory.max")
            if file.is_file() and (limit := file.read_text().strip()).isdigit():
                limits.append(int(limit))
    return min(limits)


def cpu_compute_type() -> str:
    has_bfloat16 = not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(cpu_features().split())
    chosen = os.environ.get("MPDL_CPU_TYPE") or ("bfloat16" if has_bfloat16 else "float32")
    if chosen not in ("float32", "bfloat16"):
        raise UserError(f"MPDL_CPU_TYPE is {chosen!r}. Set it to float32 or bfloat16, or unset it.")
    return chosen


def choose_platform(device: Any, compute_type: str = "auto") -> Platform:
    """Of an accelerator it reads only the description, so it also serves a card that is not there."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    generation = int(major) if major.isdigit() else None  # NVIDIA's. Volta and Turing are 7, Ampere is 8.
    if device.platform == "cpu":
        platform = replace(CPU, compute_type=cpu_compute_type())
    elif generation is not None and generation < 8:
        platform = Platform(device.platform, "float16" if generation == 7 else "float32")
    else:
        platform = Platform(device.platform, "bfloat16", fused_attention=generation is not None)
    if compute_type == "auto":
        return platform
    fused = platform.fused_attention and compute_type != "float32"
    return replace(platform, compute_type=compute_type, fused_attention=fused)
