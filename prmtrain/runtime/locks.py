"""Locks that keep two processes from writing the same run, sweep or progress file.

A lock is taken on the folder or file itself. So there is no lock file to go stale or to be left behind, and the system
releases the lock when the last process that has the descriptor closes it or dies.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import lock_descriptor

from prmtrain.errors import InputError


@contextmanager
def locked(folder: Path, message: str) -> Iterator[None]:
    """Lock a folder for the length of the block. If another process has locked it, raise `InputError(message)`."""
    if sys.platform == "win32":  # a folder cannot be opened there
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not try_lock(descriptor):
            raise InputError(message)
        yield
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, *, wait: bool = False) -> bool:
    """Lock an open file until it is closed. Return False if another process holds the lock, or with `wait`, wait.

    Without locks, work goes on unlocked. So it does on Windows, whose locks would keep a child from writing the file.
    """
    try:
        return sys.platform == "win32" or lock_descriptor(descriptor, blocking=wait)
    except OSError:  # this file system has no locks
        return True
