"""A pool of worker processes, each of which is replaced when its item hangs or crashes.

The standard library's pools cannot end one task, and a signal cannot interrupt a solver that is busy in C. So each
worker runs under a guard process, which runs no labeller's code and cannot hang. When the worker ends, or the main
process closes a pipe (the lifeline) or dies, the guard kills all that the worker started and deletes its temporary
files.

A worker's messages are (kind, value). It sends `ready` or `refused` once. For each item it then sends any number of
`trace` and `labelled`, and one of `done`, `invalid`, `crash` and `stopped`.
"""

import ctypes
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle
import psutil

from prmtrain.errors import InputError, brief, first_line
from prmtrain.labelling.base import Labelled, Labeller
from prmtrain.policy import PolicyError
from prmtrain.runtime.jobs import Outcome
from prmtrain.types import Trace

_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(*map(int, sys.argv[1:3]))"
_LONGEST_WAIT = 60.0
_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_SEND = (
    "the labeller cannot be sent to the worker processes ({}). Define its class in a module that they can import, "
    "and make whatever cannot be pickled in `start`."
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _Worker:
    """The main process's handle on one worker and its guard."""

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
        """End the worker, wait until all that it started is gone, and return its exit status."""
        if not self.connection.closed:
            os.close(self._lifeline)
            self.connection.close()
        return self._process.wait()


def work(
    labeller: Labeller, tasks: Iterable[tuple[int, Any, int]], workers: int, time_limit: float
) -> Generator[Outcome, None, None]:
    """Yield the outcome of each (index, item, seed) as it finishes. Closing the generator ends the workers."""
    if os.name != "posix":
        raise InputError("labelling needs Linux or macOS. On Windows, use WSL.")
    try:  # cloudpickle sends the code of a class that workers cannot import, as in a script or a notebook
        pickled = cloudpickle.dumps(labeller)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(_CANNOT_SEND.format(first_line(error))) from error
    waiting = deque(tasks)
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
                    worker.outcome = Outcome(index)
                    worker.deadline = time.monotonic() + time_limit
                elif free or outcome is not None:
                    worker.stop()
                    pool.remove(worker)
                if outcome is not None:
                    yield outcome
    finally:
        for worker in pool:
            worker.stop()


def _task(item: Any, seed: int) -> bytes:
    """Return the message that gives a worker an item. It is empty for an item that is nested too deeply."""
    try:
        return bytes(cloudpickle.dumps((item, seed)))
    except pickle.PicklingError:  # cloudpickle's error for a RecursionError; JSON nests twice as deep as pickle does
        return b""


def _advance(worker: _Worker, time_limit: float) -> tuple[bool, Outcome | None]:
    """Read what a worker has sent. Return whether it can take an item, and the outcome of one that has ended."""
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
        if kind == "trace":
            outcome.rows.append(value)
        elif kind == "labelled":
            outcome.rows, outcome.counts = value
        else:
            outcome.status, outcome.reason = "crash" if kind == "died" else kind, value
            return outcome.status != "crash", outcome  # an exception may have left a solver in any state
    if outcome is not None and time.monotonic() >= worker.deadline:
        outcome.status, outcome.reason = "time-out", f"not finished in {time_limit:g} seconds"
        return False, outcome
    return False, None


def main(channel: int, lifeline: int) -> None:
    """Split a new process into the guard and the worker. The arguments are its ends of the two pipes."""
    if sys.platform == "linux":  # orphans become the guard's children, so leaving the process group hides nothing
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    scratch = tempfile.mkdtemp(prefix="prmtrain-")
    if worker := os.fork():
        os.close(channel)
        os._exit(_guard(worker, lifeline, scratch))
    os.close(lifeline)
    os.setpgid(0, 0)
    os.set_inheritable(channel, False)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    with suppress(EOFError, ConnectionError):  # the main process is gone
        _serve(Connection(channel))
    os._exit(0)


def _guard(worker: int, lifeline: int, scratch: str) -> int:
    """Wait for the worker to end, clean up after it, and return its exit status as a shell would give it."""

    def stop(*_: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    def watch() -> None:
        os.read(lifeline, 1)
        stop()

    signal.signal(signal.SIGTERM, stop)  # a scheduler signals every process of a job
    threading.Thread(target=watch, daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises when none is left
            descendants = psutil.Process().children(recursive=True)
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=0.1)
    shutil.rmtree(scratch, ignore_errors=True)
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def _serve(connection: Connection) -> None:
    """Start the labeller that the main process sends, then label one item after another."""
    pickled = connection.recv_bytes()
    try:
        labeller = _unpickled(pickled)
        labeller.start()
    except (InputError, OSError) as error:
        connection.send(("refused", str(error)))
        return
    connection.send(("ready", None))
    while True:
        task = connection.recv_bytes()
        connection.send(_label(labeller, task, connection) if task else ("invalid", "it is nested too deeply"))


def _unpickled(labeller: bytes) -> Any:
    try:
        return pickle.loads(labeller)
    except (AttributeError, ImportError) as error:
        raise InputError(_CANNOT_SEND.format(first_line(error))) from error


def _label(labeller: Labeller, task: bytes, connection: Connection) -> tuple[str, str | None]:
    """Send an item's results as they come, and return the message that says how it ended."""
    try:
        results = labeller.label(*pickle.loads(task))
        for result in results if isinstance(results, Iterable) else [results]:
            if isinstance(result, Trace):
                connection.send(("trace", result.to_dict()))
            elif isinstance(result, Labelled):
                connection.send(("labelled", ([trace.to_dict() for trace in result.traces], dict(result.counts))))
            else:
                return "crash", f"`label` must give Traces, not {brief(result)}"
    except InputError as error:
        return "invalid", str(error)
    except PolicyError as error:
        return "stopped", str(error)
    except Exception as error:
        return "crash", f"{type(error).__name__}: {first_line(error)}"
    return "done", None
