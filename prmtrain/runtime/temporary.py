"""Hidden temporary folders in which outputs are written, and which outlive a killed process only until the next write.

Each holds a lock file that its process keeps locked. The system releases the lock when the process dies, however it
dies, so any later writer can tell an abandoned folder from one in use, even on another node.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

from prmtrain.runtime.locks import try_lock

PREFIX = ".prmtrain-tmp-"
_LOCK, _CONTENT, _MOVING = "lock", "new", "moving.json"
_INSIDE = re.compile(rf"{re.escape(PREFIX)}\w+[/\\]{_CONTENT}[/\\]")


@contextmanager
def temporary_path(home: Path) -> Iterator[Path]:
    """Yield a path, hidden in `home`, at which to make a file or a folder. What stays there is then removed."""
    remove_abandoned(home)
    lock = None
    while lock is None:
        folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=home))
        lock = _claim(folder)
    try:
        yield folder / _CONTENT
    finally:
        lock.close()  # first, since NFS keeps a file that is open
        _remove(folder)


def move_out(content: Path, *, last: str) -> None:
    """Move a temporary folder's files into its home, ending with `last`. If that is cut short, they are taken back."""
    names = sorted((file.name for file in content.iterdir()), key=lambda name: name == last)
    content.with_name(_MOVING).write_text(json.dumps(names))
    for name in names:
        (content / name).rename(content.parent.parent / name)


def remove_abandoned(home: Path) -> None:
    """Remove the temporary folders of processes that have died. On a file system without locks, all are kept."""
    for folder in home.glob(f"{PREFIX}*"):
        if not folder.is_symlink():
            with suppress(OSError):
                with (folder / _LOCK).open("ab") as lock:
                    if not lock_descriptor(lock.fileno(), blocking=False):
                        continue
                    _remove(folder)
                folder.rmdir()  # on NFS, which kept the open lock file


def final_name(path: str | Path) -> str:
    """Return the name that a file in a temporary folder will have once it is moved out, for a message."""
    return _INSIDE.sub("", str(path))


def _claim(folder: Path) -> BinaryIO | None:
    """Lock a new folder. Return None if another process took it for abandoned, in the moment before it was locked."""
    try:
        lock = (folder / _LOCK).open("ab")
    except FileNotFoundError:
        return None
    except OSError:
        _remove(folder)
        raise
    try_lock(lock.fileno(), wait=True)
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(lock.fileno()), (folder / _LOCK).stat()):
            return lock
    lock.close()
    return None


def _remove(folder: Path) -> None:
    with suppress(OSError, ValueError):  # `move_out` never began
        names = json.loads((folder / _MOVING).read_bytes())
        if left := {file.name for file in (folder / _CONTENT).iterdir()}:
            for name in set(names) - left:
                (folder.parent / Path(name).name).unlink(missing_ok=True)
        (folder / _MOVING).unlink()
    shutil.rmtree(folder, ignore_errors=True)
