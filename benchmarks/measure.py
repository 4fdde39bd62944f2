"""Running a job in a process of its own, so that its peak memory is its own, and printing what was measured."""

import multiprocessing
import os
import resource
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def apart(work: Callable[..., T], *arguments: Any) -> tuple[T, int]:
    """The result, and the process's peak resident bytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, arguments).result()


def _with_peak(work: Callable[..., T], arguments: Sequence[Any]) -> tuple[T, int]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the trainers print their logs
    result = work(*arguments)
    if sys.platform == "linux":  # where getrusage would include the parent's size
        return result, int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, with the range if there are several values."""
    low, middle, high = (f"{value:,.{digits}f}" for value in (min(values), statistics.median(values), max(values)))
    return middle if len(values) == 1 else f"{middle} ({low}-{high})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, line)) + " |", flush=True)
    print(flush=True)
