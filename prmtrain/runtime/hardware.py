"""Choosing the default device and precision, and explaining a device that fails or runs out of memory."""

import ctypes
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from prmtrain.errors import InputError, first_line

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # parameters of glibc's `mallopt`
_DEVICE_FILES = Path("/dev")
_USE_THE_CPU = "To run on the CPU instead, set CUDA_VISIBLE_DEVICES= to nothing in the environment."


def available_device() -> torch.device:
    """Return the best kind of device that torch can use, without checking that it works."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def default_device() -> torch.device:
    """Return the device to compute on, which under a launcher is this process's own GPU.

    A GPU that torch cannot use is an error, so that a run never falls back to the CPU unnoticed.
    """
    device = available_device()
    if device.type == "cpu" and (cause := _why_no_gpu()):
        raise InputError(f"this machine has an NVIDIA GPU, but {cause}. {_USE_THE_CPU}")
    if device.type in ("cpu", "mps"):
        return device
    if "LOCAL_RANK" in os.environ:
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    try:
        (torch.ones(1, device=device) + 1).item()
    except RuntimeError as error:  # such as a GPU that is too old or too new for this build, or one that is taken
        raise InputError(
            f"torch {torch.__version__} cannot run on {device}: {first_line(error)} {_USE_THE_CPU}"
        ) from error
    return device


def _why_no_gpu() -> str | None:
    """Return why torch cannot use this machine's NVIDIA GPU, or None if there is none or it is hidden on purpose."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1") or not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        if "No CUDA GPUs are available" in str(error) and "CUDA_VISIBLE_DEVICES" not in os.environ:
            return None  # a scheduler has given this job none of the node's GPUs
        cause = f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use it"
        return f"{cause} ({first_line(error)[:200]}). Update the driver, or install a torch built for an older CUDA"
    return None


def prefers_bf16(device: torch.device) -> bool:
    """Return whether the device is a CUDA GPU with native bf16."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn running out of memory within a block into an `InputError` that gives `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(
            words in str(error) for words in ("can't allocate memory", "out of memory")
        ):
            raise
        raise InputError(f"out of memory. {advice}\n  The cause: {first_line(error)[:300]}") from error


def reuse_freed_memory(device: torch.device) -> None:
    """Make glibc keep freed memory for reuse, when computing on the CPU. This lasts for the rest of the process.

    Otherwise it returns each large tensor to the system, and the page faults take a tenth of a pass or more.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
