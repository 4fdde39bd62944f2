"""Checks of the machine: its software, its device, and the links between the processes of a launch."""

import os
import platform
import shutil
import subprocess
import time
from importlib.metadata import distributions
from typing import Any

import psutil
import torch
import torch.distributed as dist

import prmtrain
from prmtrain.errors import InputError
from prmtrain.runtime import ranks
from prmtrain.runtime.hardware import device_name

_LIBRARIES = ("transformers", "accelerate", "tokenizers", "numpy", "peft", "trl", "deepspeed", "bitsandbytes", "vllm")
_REDUCED = 2**24  # fp32 numbers: 64 MiB, a large bucket of gradients
_REPEATS = 3


def software() -> dict[str, Any]:
    """Return the versions of the system and the libraries. No user, host or path is named, so they can be shared."""
    installed = {name: each.version for name in _LIBRARIES for each in distributions(name=name)}
    own = {"prmtrain": prmtrain.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return {"system": platform.platform(), "versions": own | installed, "cuda": torch.version.cuda, "driver": _driver()}


def _driver() -> str | None:
    """Return the NVIDIA driver's version. It comes from nvidia-smi, which answers even when torch cannot use it."""
    if shutil.which("nvidia-smi") is None:
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip().partition("\n")[0] or None


def hardware(device: torch.device) -> dict[str, Any]:
    """Return the device's name and memory, and the numbers of GPUs, cores and threads."""
    total, free = psutil.virtual_memory()[:2]
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
    return {
        "device": device.type,
        "device_name": device_name(device),
        "visible_gpus": torch.cuda.device_count(),
        "memory_bytes": total,
        "free_memory_bytes": free,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }


def collectives(device: torch.device) -> dict[str, Any]:
    """Check and time a sum over the ranks, like that of a step's gradients. Every rank must call this."""
    if (count := ranks.count()) == 1:
        return {"collectives": None}
    seconds, right = [], True
    for _ in range(1 + _REPEATS):  # the first opens the connections
        numbers = torch.full((_REDUCED,), ranks.index() + 1.0, device=device)
        ranks.wait()
        start = time.perf_counter()
        dist.all_reduce(numbers)
        right &= bool((numbers == count * (count + 1) / 2).all())
        seconds.append(time.perf_counter() - start)
    if not all(ranks.gather(right)):
        raise InputError("a sum over the processes came out wrong, so gradients would too.")
    return {"collectives": {"backend": str(dist.get_backend()), "bytes_per_second": 4 * _REDUCED / min(seconds[1:])}}
