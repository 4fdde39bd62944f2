"""A pool of worker processes, each of which is replaced when its item hangs or crashes.

The standard library's pools cannot end one task, and a signal cannot interrupt a solver that is busy in C.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

from prmtrain.errors import InputError
from prmtrain.labelling.runner.contract import Item, Labeller
from prmtrain.policy import PolicyError
from prmtrain.runtime.jobs import Outcome

_START = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from prmtrain.labelling.runner.child import main; main(int(sys.argv[1]), int(sys.argv[2]))"
)
_LONGEST_WAIT = 60.0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _Worker:
    def __init__(self, labeller: bytes, threads: int) -> None:
        self.connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        self.outcome: Outcome | None = None  # of the item in hand
        self.deadline = float("inf")
        passed = (theirs.fileno(), lifeline)
        with theirs, os.fdopen(lifeline):
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, passed), *sys.path],
                env={"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONHASHSEED": "0"},  # sets keep one order
                stdin=subprocess.DEVNULL,
                stdout=2,  # ours may be carrying the traces
                pass_fds=passed,
                start_new_session=True,  # Ctrl-C is for the main process
            )
        self.send(labeller)

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # its death shows when we next read
            self.connection.send_bytes(message)

    def receive(self) -> tuple[str, Any]:
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            code = self.stop()
            return "died", f"killed by {signal.Signals(code - 128).name}" if 128 < code < 160 else f"exit status {code}"
        return kind, value

    def stop(self) -> int:
        """Returns once the worker and all that it started are gone."""
        if not self.connection.closed:
            os.close(self._lifeline)
            self.connection.close()
        return self._process.wait()


def work(
    labeller: Labeller, tasks: Iterable[tuple[int, Item, int]], workers: int, time_limit: float
) -> Generator[Outcome, None, None]:
    """The outcome of each (index, item, seed), in the order in which they finish. Close it to end the workers."""
    if os.name != "posix":
        raise InputError("labelling needs Linux or macOS. On Windows, use WSL.")
    waiting, pickled = deque(tasks), pickle.dumps(labeller)
    threads = max(1, usable_cores() // workers)
    pool: list[_Worker] = []
    try:
        while waiting or any(worker.outcome for worker in pool):
            while len(pool) < min(workers, len(waiting) + sum(worker.outcome is not None for worker in pool)):
                pool.append(_Worker(pickled, threads))
            seconds = min(min(worker.deadline for worker in pool) - time.monotonic(), _LONGEST_WAIT)
            wait([worker.connection for worker in pool], max(seconds, 0))
            for worker in list(pool):
                free, outcome = _advance(worker, time_limit)
                if free and waiting:
                    index, item, seed = waiting.popleft()
                    worker.send(_task(item, seed))
                    worker.outcome, worker.deadline = Outcome(index), time.monotonic() + time_limit
                elif free or outcome is not None:
                    worker.stop()
                    pool.remove(worker)
                if outcome is not None:
                    yield outcome
    finally:
        for worker in pool:
            worker.stop()


def _task(item: Item, seed: int) -> bytes:
    try:
        return pickle.dumps((item, seed))
    except RecursionError:  # JSON nests twice as deep as pickle does
        return pickle.dumps((None, seed))


def _advance(worker: _Worker, time_limit: float) -> tuple[bool, Outcome | None]:
    """Read what a worker has sent. Returns whether it can take an item, and the outcome of one that has ended."""
    outcome = worker.outcome
    # A finished item may be waiting behind its results while we were held up, by a slow reader of our output or Ctrl-Z.
    reading_ends = time.monotonic() + 0.1
    while time.monotonic() < reading_ends and worker.connection.poll():
        kind, value = worker.receive()
        if kind == "ready":
            return True, None
        if kind == "refused":
            raise InputError(value)
        if kind == "stopped":
            raise PolicyError(value)
        if outcome is None:
            raise OSError(f"a worker process did not start ({value}).")
        if kind == "result":
            outcome.rows, outcome.counts = value
        else:
            outcome.status, outcome.reason = "crash" if kind == "died" else kind, value
            return outcome.status != "crash", outcome  # an exception may have left a solver in any state
    if outcome is not None and time.monotonic() >= worker.deadline:
        outcome.status, outcome.reason = "time-out", f"not finished in {time_limit:g} seconds"
        return False, outcome
    return False, None
