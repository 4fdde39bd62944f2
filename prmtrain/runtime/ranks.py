"""Communication between the ranks, which are the processes of one launch.

Every rank must call a function that communicates, in the same order. With a single process those functions send
nothing, so their callers need no special case.
"""

import atexit
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import torch
import torch.distributed as dist

from prmtrain.errors import InputError
from prmtrain.runtime import launch
from prmtrain.runtime.hardware import default_device

logger = logging.getLogger(__name__)

T = TypeVar("T")
_BLOCK = 2**24
_warn_once = cache(logger.warning)


def count() -> int:
    """Return the number of ranks, which is 1 until they have joined."""
    return dist.get_world_size() if dist.is_initialized() else 1


def index() -> int:
    """Return this process's rank, which is 0 until the ranks have joined."""
    return dist.get_rank() if dist.is_initialized() else 0


def own_device(*, use_cpu: bool = False) -> torch.device:
    """Return this process's device, after checking that the node has a GPU for each of its processes."""
    device = torch.device("cpu") if use_cpu or _flag("ACCELERATE_USE_CPU") else default_device()
    if "LOCAL_RANK" not in os.environ:
        if _flag("ACCELERATE_USE_CPU") and "MASTER_ADDR" in os.environ and launch.size() == 1:
            _warn_once("`accelerate launch --cpu` starts one process only. For several, use configs/cpu_ddp.yaml.")
        return device
    if device.type in ("cpu", "mps"):  # Apple's GPU has no collectives
        return torch.device("cpu")
    wanted, found = launch.size_on_node(), torch.accelerator.device_count()
    if wanted > found:
        raise InputError(f"{wanted} processes were started on a node with {found} GPUs. Lower --num_processes.")
    return torch.device(device.type, int(os.environ["LOCAL_RANK"]))


def join(device: torch.device) -> None:
    """Join the other processes, for a job in which each runs a full copy of a model. Training joins by accelerate."""
    if launch.size() > 1 and not dist.is_initialized():
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timedelta(hours=6))


@contextmanager
def whole_on_each() -> Iterator[None]:
    """Load models in full on every rank within a block. Under FSDP, transformers would load them on the first only."""
    fsdp = os.environ.pop("ACCELERATE_USE_FSDP", None)
    try:
        yield
    finally:
        if fsdp is not None:
            os.environ["ACCELERATE_USE_FSDP"] = fsdp


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def first_fault(fault: str | None) -> str | None:
    """Return the error message of the first rank that has one, on every rank, so that all act alike."""
    return next(filter(None, gather(fault)), None)


def wait() -> None:
    """Wait until every rank has come here."""
    gather(None)


def on_main(job: Callable[[], T]) -> T:
    """Run a job on the first rank, and return its result on every rank.

    If it raises `InputError` or `OSError`, every rank raises an `InputError`, so that none is left waiting.
    """
    if count() == 1:
        return job()
    outcome: list[Any] = [None, None]
    if index() == 0:
        try:
            outcome[0] = job()
        except (InputError, OSError) as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise InputError(outcome[1])
    return cast(T, outcome[0])


def files_from_main(job: Callable[[], dict[str, IO[bytes]]]) -> dict[str, IO[bytes]]:
    """Run a job that opens files on the first rank, and return those files on every rank."""
    opened: dict[str, IO[bytes]] = {}

    def describe() -> dict[str, tuple[object, int]]:
        opened.update(job())
        return {key: (file.name, file.seek(0, os.SEEK_END)) for key, file in opened.items()}

    return {key: _shared_file(opened.get(key), name, size) for key, (name, size) in on_main(describe).items()}


def _shared_file(own: IO[bytes] | None, name: object, size: int) -> IO[bytes]:
    """Open the first rank's file by its name if every rank sees it there, and otherwise send each a copy."""
    visible = isinstance(name, str) and Path(name).is_file() and Path(name).stat().st_size == size
    if all(gather(own is not None or visible)):
        return own or Path(str(name)).open("rb")
    stream = own or tempfile.TemporaryFile()  # noqa: SIM115
    stream.seek(0)
    for _ in range(0, size, _BLOCK):
        block = on_main(lambda: stream.read(_BLOCK))
        if own is None:
            stream.write(block)
    stream.flush()
    return stream


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


@atexit.register
def _leave() -> None:
    if launch.size() > 1 and dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()  # else gloo's threads can abort the exit; NCCL could hang here after a failure
