"""Locks that keep two processes from writing the same run or progress file."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prmtrain.errors import InputError


@contextmanager
def locked(folder: Path, complaint: str) -> Iterator[None]:
    """Hold a folder against other processes, where its file system has locks. A process that dies lets go."""
    if sys.platform == "win32":
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not try_lock(descriptor):
            raise InputError(complaint)
        yield
    finally:
        os.close(descriptor)


def try_lock(descriptor: int) -> bool:
    """False only if another process holds the lock."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True
