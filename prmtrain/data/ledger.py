"""The ledger: what happened to the data on its way in. No row, step or label is left out without an entry here.

The rows that were skipped go to a rejects file, one JSON line each, with the reason.
"""

import hashlib
import json
import logging
import re
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import IO

from prmtrain.config.recipe import OnInvalid, ZeroMeans
from prmtrain.errors import InputError
from prmtrain.runtime import launch
from prmtrain.runtime.files import is_stream, json_line, open_output, same_path, user_path

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
IN_FOLDER = "rejects.jsonl"
_BEGINNING = re.compile(rb'\{"format_version": \d+, "reason": |\Z')


class Ledger:
    """Counts, warnings and rejected rows, collected while data is read and prepared.

    The names of counts are stored in `metrics.json` and `performance.json`, so they must not change. No code reads
    them. `on_invalid` says whether a bad row stops the job or is set aside. A `quiet` ledger, for a trial reading,
    logs nothing.
    """

    def __init__(self, on_invalid: OnInvalid = "error", *, quiet: bool = False) -> None:
        self.on_invalid, self.is_quiet = on_invalid, quiet
        self.counts: Counter[str] = Counter()
        self.has_dropped = False
        self.warnings: list[str] = []
        self.rejects = Rejects()
        self.zero_read_as: set[ZeroMeans] = set()  # in the sources that did not say what their label 0 means
        self.used: set[str] = set()  # the keys of a source, such as `step_separator`, that had something to act on

    def part(self) -> "Ledger":
        """Return a ledger for one input of this job. It counts from zero, and shares the warnings and rejects."""
        part = copy(self)
        part.counts, part.has_dropped = Counter(), False
        return part

    def count(self, name: str, number: int = 1) -> None:
        """Record something that was read, kept or changed."""
        self.counts[name] += number

    def drop(self, name: str, number: int = 1) -> None:
        """Record something that was left out."""
        self.counts[name] += number
        self.has_dropped |= number > 0

    def unread(self, kind: str, number: int = 1) -> None:
        """Record content that no model will see, such as "images", and warn of the first of each kind."""
        if number and not self.counts[f"{kind}_not_read"]:
            self.warn(f"The data has {kind.replace('_', ' ')}, which prmtrain does not read here. They are counted.")
        if number:
            self.drop(f"{kind}_not_read", number)

    def reject(self, name: str, reason: str, row: object = None) -> None:
        """Raise `InputError` for a bad row or, with `on_invalid="skip"`, count it under `name` and keep a copy."""
        if self.on_invalid == "error":
            raise InputError(reason) from None
        self.drop(name)
        self.rejects.add(reason, row)
        self.log(logging.WARNING, f"Skipped: {reason}")

    def warn(self, message: str) -> None:
        """Log a warning about the data, and keep it so that a run which uses the cache can repeat it."""
        self.warnings.append(message)
        self.log(logging.WARNING, message)

    def log(self, level: int, message: str) -> None:
        if not self.is_quiet:
            logger.log(level, "%s", message)

    def describe(self) -> str:
        return describe_counts(self.counts)


@contextmanager
def keeping_rejects(on_invalid: OnInvalid, path: Path | None, *, clears: bool = True) -> Iterator[Ledger]:
    """Yield a new ledger and, if the block succeeds, save its rejects as `Rejects.save` does."""
    ledger = Ledger(on_invalid)
    yield ledger
    ledger.rejects.save(path, clears=clears)


def describe_counts(counts: Mapping[str, int]) -> str:
    """Return the counts above zero as text, such as "rows read: 12, invalid rows skipped: 1"."""
    return ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items() if count)


class Rejects:
    """Skipped rows. They wait in a temporary file, since there may be more than memory holds."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._seen: set[bytes] = set()  # a command may read its data twice
        self.file = file or tempfile.SpooledTemporaryFile(2**20)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, reason: str, row: object) -> None:
        line = json_line({"format_version": FORMAT_VERSION, "reason": reason, "row": row}).encode()
        if (key := hashlib.blake2b(line, digest_size=16).digest()) not in self._seen:
            self._seen.add(key)
            self.file.write(line)

    def save(self, path: Path | None, *, clears: bool = True) -> None:
        """Write the rows to `path`, or to a temporary file if it is None or holds something else.

        If there are no rows and `clears` is set, an earlier rejects file at `path` is removed, since it describes an
        output that has been replaced. In a launch, only the first process writes.
        """
        if not launch.is_first():
            return
        if not (total := sum(1 for _ in reasons_in(self.file))):
            if clears and path is not None and path.is_file() and _may_replace(path):
                path.unlink()
            return
        if path is None or not _may_replace(path):
            with tempfile.NamedTemporaryFile(prefix="prmtrain-rejects-", suffix=".jsonl", delete=False) as file:
                path = Path(file.name)
        with open_output(path) as stream:
            self.file.seek(0)
            shutil.copyfileobj(self.file, stream.buffer)
        logger.warning("What was skipped (%s in all) is in %s, with the reasons.", f"{total:,}", path)


def reasons_in(file: IO[bytes]) -> Iterator[str]:
    file.seek(0)
    return (json.loads(line)["reason"] for line in file)


def rejects_path(stated: str | Path | None, output: str | None = None, folder: str | Path | None = None) -> Path | None:
    """Return where a job's rejects go: the `stated` path, else beside its `output` file, else in its `folder`."""
    if stated is not None:
        if stated == "-" or (output is not None and same_path(stated, output)):
            raise InputError("--rejects needs a file of its own.")
        if not _may_replace(path := user_path(stated)):
            raise InputError(f"--rejects {stated} exists and is not a rejects file. Choose another name.")
        return path
    if output not in (None, "-"):
        path = user_path(str(output))
        return None if is_stream(path) else Path(f"{path}.rejects")  # not `.jsonl`, which a glob would match
    return None if folder is None else user_path(folder) / IN_FOLDER


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return not path.is_dir()
    with path.open("rb") as stream:
        return _BEGINNING.match(stream.read(64)) is not None
