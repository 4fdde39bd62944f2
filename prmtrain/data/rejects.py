"""The rejects file: a line for each row that was skipped, with its reason.

The rows come with the warnings of `errors.reject`, so only the first rank, which alone logs them, keeps any.
"""

import hashlib
import io
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TextIO

from prmtrain.errors import InputError
from prmtrain.files import open_output, user_path, write_row

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
IN_FOLDER = "rejects.jsonl"
_BEGINNING = re.compile(rb'\{"format_version": \d+, "reason": |\Z')


class _Recorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: TextIO | None = None
        self.seen: set[bytes] = set()  # a command may read its data twice
        self.saved, self.paused = 0, False

    def emit(self, record: logging.LogRecord) -> None:
        if self.paused or (rejected := getattr(record, "rejected", None)) is None:
            return
        write_row(line := io.StringIO(), {"format_version": FORMAT_VERSION, "reason": rejected[0], "row": rejected[1]})
        if (key := hashlib.blake2b(line.getvalue().encode(), digest_size=16).digest()) not in self.seen:
            self.lines = self.lines or tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
            self.lines.write(line.getvalue())
            self.seen.add(key)

    def save(self, path: Path | None, *, clears: bool = True) -> None:
        if self.lines is None:
            if clears and path is not None and path.is_file() and _may_replace(path):
                path.unlink()  # it describes an output that is gone
            return
        if path is None or not _may_replace(path):
            with tempfile.NamedTemporaryFile(prefix="prmtrain-rejects-", suffix=".jsonl", delete=False) as file:
                path = Path(file.name)
        with open_output(path) as stream:
            self.lines.seek(0)
            shutil.copyfileobj(self.lines, stream)
        self.saved = len(self.seen)
        logger.warning("What was skipped (%s in all) is in %s, with the reasons.", f"{self.saved:,}", path)

    def close(self) -> None:
        if self.lines is not None:
            self.lines.close()
        super().close()


@contextmanager
def recording(stated: str | None, output: str | None, folder: str | None, inputs: Sequence[str]) -> Iterator[None]:
    """Around a command. If it succeeds, the file is where stated, or with its output, or else a temporary one."""
    path = _place(stated, output, folder)
    # When the output replaces the input, an earlier run's rejects may be the only copy of those rows.
    in_place = output is not None and any(_same(output, each) for each in inputs)
    with closing(_Recorder()) as recorder:
        logging.getLogger("prmtrain").addHandler(recorder)
        try:
            yield
        finally:
            logging.getLogger("prmtrain").removeHandler(recorder)
        if logger.isEnabledFor(logging.WARNING) and not 0 < recorder.saved == len(recorder.seen):
            recorder.save(path, clears=not in_place)


def save_in(folder: Path) -> None:
    """For a run, which learns its folder late and should not keep the user waiting until its end."""
    for recorder in _recorders():
        recorder.save(folder / IN_FOLDER)


@contextmanager
def unrecorded() -> Iterator[None]:
    """For traces that a command makes up, which are not the user's rows."""
    for recorder in (recorders := _recorders()):
        recorder.paused = True
    try:
        yield
    finally:
        for recorder in recorders:
            recorder.paused = False


def _recorders() -> list[_Recorder]:
    return [handler for handler in logging.getLogger("prmtrain").handlers if isinstance(handler, _Recorder)]


def _place(stated: str | None, output: str | None, folder: str | None) -> Path | None:
    if stated is not None:
        if stated == "-" or (output is not None and _same(stated, output)):
            raise InputError("--rejects needs a file of its own.")
        if not _may_replace(path := user_path(stated)):
            raise InputError(f"--rejects {stated} exists and is not a rejects file. Choose another name.")
        return path
    if output not in (None, "-"):
        path = user_path(str(output))
        is_stream = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")) or (path.exists() and not path.is_file())
        return None if is_stream else Path(f"{path}.rejects")  # not `.jsonl`, which a glob would match
    return None if folder is None else user_path(folder) / IN_FOLDER


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return not path.is_dir()
    with path.open("rb") as stream:
        return _BEGINNING.match(stream.read(64)) is not None


def _same(one: str, other: str) -> bool:
    return user_path(one).resolve() == user_path(other).resolve()
