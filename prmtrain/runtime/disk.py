"""Naming the file and the cause when a write fails, as on a full disk.

The system's error for a failed write has no path, and libraries wrap it in errors of their own. torch's does not even
keep the cause.
"""

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prmtrain.errors import InputError, chain
from prmtrain.runtime.temporary import final_name

_NO_ROOM = {
    errno.ENOSPC: "",
    errno.EDQUOT: "",
    errno.EFBIG: " for the limit on a file's size (`ulimit -f`), or for the file system",
}
_PROBE_BYTES = 2**20


class NamedFile(io.FileIO):
    """A file whose failed writes raise an `InputError` about `shown`, wherever the buffer above it is flushed."""

    def __init__(self, file: Path | int, mode: str, shown: str | Path) -> None:
        self._shown = shown
        with naming_errors(shown):
            super().__init__(file, mode, closefd=not isinstance(file, int))

    def write(self, data: Any) -> int:
        with naming_errors(self._shown):
            return super().write(data)


@contextmanager
def naming_errors(shown: str | Path) -> Iterator[None]:
    """Report any error of the system's within a block as a failure to write `shown`."""
    try:
        yield
    except BrokenPipeError:  # the reader has seen enough, which is no failure
        raise
    except OSError as error:
        raise InputError(f"cannot write {final_name(shown)}: {lack_of_room(error) or error.strerror}.") from error


@contextmanager
def keeping_in_tmpdir() -> Iterator[None]:
    """Report any error of the system's within a block as a failure to keep data in the temporary folder."""
    try:
        yield
    except OSError as error:
        place = tempfile.gettempdir()
        raise InputError(f"cannot keep the data in {place}: {error.strerror}. Set TMPDIR to a larger disk.") from error


@contextmanager
def library_writing(folder: Path, shown: str | Path) -> Iterator[None]:
    """Report a library's failure to write into `folder` as one to write `shown`, if it was for lack of room."""
    try:
        yield
    except Exception as error:  # tokenizers raises a bare Exception
        if cause := lack_of_room(error, folder):
            raise InputError(f"cannot write {shown}: {cause}.") from error
        raise


def lack_of_room(error: BaseException, folder: Path | None = None) -> str | None:
    """Return the cause if an error came from a full disk, a quota or a limit on file size, and otherwise None.

    If the error does not say, a write in `folder`, where the failed files still lie, asks the system again.
    """
    text = " ".join(map(str, chain(error)))
    for code, more in _NO_ROOM.items():
        if os.strerror(code) in text:
            return os.strerror(code) + more
    try:
        if folder is not None and not isinstance(error, InputError):
            _probe(folder)
    except OSError as refusal:
        return lack_of_room(refusal)
    return None


def explain_lack_of_room(error: BaseException, outputs: Iterable[Path]) -> str | None:
    """Return a message for a write that failed for lack of room in an unknown file: beside an output, or in TMPDIR."""
    if (cause := lack_of_room(error)) is None:
        return None
    if named := next(filter(None, (getattr(each, "filename", None) for each in chain(error))), None):
        return f"cannot write {final_name(named)}: {cause}."
    scratch = Path(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp")
    places = {f"{path}": path for path in outputs} | {f"a temporary file in {scratch} (set by TMPDIR)": scratch}
    full = [name for name, path in places.items() if _free_bytes(path) < _PROBE_BYTES]
    return f"cannot write {' or '.join(full or places)}: {cause}."


def _probe(folder: Path) -> None:
    """Write where the folder's largest file would have gone on."""
    largest = max((file.stat().st_size for file in folder.rglob("*") if file.is_file()), default=0)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.seek(largest)
        file.write(os.urandom(_PROBE_BYTES))


def _free_bytes(path: Path) -> float:
    for folder in (path, *path.absolute().parents):
        with suppress(OSError):
            return shutil.disk_usage(folder).free
    return float("inf")
