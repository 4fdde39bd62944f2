"""A worker process, and the guard above it.

The guard runs no labeller's code, so nothing can hang it. When the worker ends, or the main process closes the lifeline
or dies, it kills all that the worker started and deletes its temporary files.
"""

import ctypes
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from prmtrain.errors import InputError, first_line
from prmtrain.labelling.runner.contract import Item, Labeller, Result
from prmtrain.policy import PolicyError

_PR_SET_CHILD_SUBREAPER = 36


def main(channel: int, lifeline: int) -> None:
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
    """The worker's exit status, as a shell would give it."""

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
    """Messages are (kind, value): `ready` or `refused` once; then for each item any `result`s, and how it ended."""
    pickled = connection.recv_bytes()
    try:
        labeller: Labeller = pickle.loads(pickled)
        labeller.start()
    except (InputError, OSError) as error:
        connection.send(("refused", str(error)))
        return
    connection.send(("ready", None))
    while True:
        item, seed = connection.recv()
        connection.send(_label(labeller, item, seed, connection))


def _label(labeller: Labeller, item: Item | None, seed: int, connection: Connection) -> tuple[str, Any]:
    if item is None:
        return "invalid", "it is nested too deeply"
    try:
        results = labeller.label(item, seed)
        for result in [results] if isinstance(results, Result) else results:
            connection.send(("result", ([trace.to_dict() for trace in result.traces], dict(result.counts))))
    except InputError as error:
        return "invalid", str(error)
    except PolicyError as error:
        return "stopped", str(error)
    except Exception as error:
        return "crash", f"{type(error).__name__}: {first_line(error)}"
    return "done", None
