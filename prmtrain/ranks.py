"""The processes of one launch. With a single process, every function here is trivial."""

import atexit
import logging
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import torch
import torch.distributed as dist

from prmtrain.errors import InputError
from prmtrain.model.hardware import default_device

logger = logging.getLogger(__name__)

T = TypeVar("T")
_BLOCK = 2**24
_warn_once = cache(logger.warning)


def launched() -> int:
    """How many processes the launcher started; known before they have joined."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_first() -> bool:
    """Known before the processes have joined, and if they never do."""
    return os.environ.get("RANK", "0") == "0"


def own_device(*, use_cpu: bool = False) -> torch.device:
    """This process's device, with a check that the launch fits the machine."""
    device = torch.device("cpu") if use_cpu or _flag("ACCELERATE_USE_CPU") else default_device()
    if "LOCAL_RANK" not in os.environ:
        if _flag("ACCELERATE_USE_CPU") and "MASTER_ADDR" in os.environ and launched() == 1:
            _warn_once("`accelerate launch --cpu` starts one process only. For several, use configs/cpu_ddp.yaml.")
        return device
    if device.type in ("cpu", "mps"):  # Apple's GPU has no collectives
        return torch.device("cpu")
    wanted, found = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.accelerator.device_count()
    if wanted > found:
        raise InputError(f"{wanted} processes were started on a node with {found} GPUs. Lower --num_processes.")
    return torch.device(device.type, int(os.environ["LOCAL_RANK"]))


def join(device: torch.device) -> None:
    """Join the other processes in order to run a whole copy of a model. For training, accelerate does the joining."""
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # with it, transformers loads the weights on one rank only
    if launched() > 1 and not dist.is_initialized():
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timedelta(hours=6))


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def first_fault(fault: str | None) -> str | None:
    """The fault of the first rank that has one, on every rank, so that all take the same way."""
    return next(filter(None, gather(fault)), None)


def wait() -> None:
    gather(None)


def on_main(job: Callable[[], T]) -> T:
    """Run a job on the first rank. All get its result, or its complaint, so that none is left waiting."""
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


def file_from_main(job: Callable[[], IO[bytes]]) -> IO[bytes]:
    """The file that a job opens on the first rank. If any rank does not see it under its name, all get a copy."""
    opened: list[IO[bytes]] = []

    def describe() -> tuple[object, int]:
        opened.append(job())
        return opened[0].name, opened[0].seek(0, os.SEEK_END)

    name, size = on_main(describe)
    if all(
        gather(index() == 0 or (isinstance(name, str) and Path(name).is_file() and Path(name).stat().st_size == size))
    ):
        return opened[0] if opened else Path(str(name)).open("rb")
    stream = opened[0] if opened else tempfile.TemporaryFile()  # noqa: SIM115
    stream.seek(0)
    for _ in range(0, size, _BLOCK):
        block = on_main(lambda: stream.read(_BLOCK))
        if not opened:
            stream.write(block)
    return stream


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


@atexit.register
def _leave() -> None:
    if launched() > 1 and dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()  # else gloo's threads can abort the exit; NCCL could hang here after a failure
