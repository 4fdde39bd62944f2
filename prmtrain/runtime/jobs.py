"""Resumable jobs: a progress file beside the output lets a killed labelling run, search or scoring continue.

Its first line identifies the run. Then comes a line for each item, appended as the item finishes. This is a stored
format: later releases must be able to continue it.
"""

import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from prmtrain.errors import InputError, brief
from prmtrain.runtime.files import is_stream, output_path
from prmtrain.runtime.locks import try_lock

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SYNC_SECONDS = 5.0


@dataclass
class Outcome:
    """What became of the item at `index`. `status` is done, invalid, time-out or crash."""

    index: int
    status: str = "done"
    reason: str | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)


class Progress:
    """The finished items of a job, by index. Only each line's offset in the file is held in memory."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._offsets: dict[int, int] = {}
        self._synced = time.monotonic()

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def __getitem__(self, index: int) -> Outcome:
        self._stream.seek(self._offsets[index])
        return Outcome(**json.loads(self._stream.readline()))

    def add(self, outcome: Outcome) -> None:
        offset = self._stream.seek(0, os.SEEK_END)
        self._append(vars(outcome))
        self._offsets[outcome.index] = offset

    def begin(self, run: Mapping[str, Any], path: Path) -> None:
        """Load the items that an earlier run finished, after checking that its header equals `run`.

        A line that a kill cut short is dropped, and its item is done again. So is an item that crashed, since what
        ended the run, such as a kill or a full memory, may have hit that item first.
        """
        self._stream.seek(0)
        header, end = {"format_version": FORMAT_VERSION, **run}, 0
        advice = f"To start afresh, delete {path} or choose another --output."
        for number, line in enumerate(self._stream, 1):
            if not line.endswith(b"\n") and (number > 1 or b'{"format_version"'.startswith(line[:17])):
                break
            try:
                if number == 1:
                    change = _change(json.loads(line), header)
                elif (outcome := Outcome(**json.loads(line))).status != "crash":
                    self._offsets[outcome.index] = end
            except (ValueError, TypeError, KeyError):
                raise InputError(f"{path}, line {number}: this is damaged, or no progress file. {advice}") from None
            if change and self._offsets:
                raise InputError(f"cannot continue the run in {path}: {change}. {advice}")
            end += len(line)
        self._stream.truncate(end if self._offsets else 0)
        if not self._offsets:
            self._append(header)

    def _append(self, value: Mapping[str, Any]) -> None:
        try:
            self._stream.write(json.dumps(value, default=str).encode() + b"\n")
            self._stream.flush()
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._stream.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            place = name if isinstance(name := self._stream.name, str) else f"in {tempfile.gettempdir()}"
            with suppress(OSError):  # closing tries the write again, and its error would hide this one
                self._stream.close()
            raise InputError(f"cannot write {place}: {error.strerror}.") from error


@contextmanager
def progress_beside(
    output: str | Path | None, run: Mapping[str, Any], total: int | None = None
) -> Iterator[tuple[Progress, Path | None]]:
    """Yield the progress of the job that writes `output`, and the path of its progress file.

    Standard output and pipes cannot be continued. They get no path and a temporary file, in which items wait for those
    before them.
    """
    target = None if output is None or output == "-" else output_path(output)
    if target is None or is_stream(target):
        with tempfile.TemporaryFile() as stream:
            yield Progress(stream), None
    else:
        path = target.with_name(f"{target.name}.progress")
        with open_progress(path, run) as progress:
            try:
                yield progress, path
            except BaseException:
                if progress:
                    kept = "What is finished is" if total is None else f"{len(progress)} of {total} items are"
                    logger.warning("%s kept in %s, to continue from.", kept, path)
                raise


@contextmanager
def open_progress(path: Path, run: Mapping[str, Any]) -> Iterator[Progress]:
    """Open and lock a progress file. It is deleted when the block succeeds, or if it holds no finished item."""
    try:
        new_folders = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        stream = path.open("a+b")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error
    with stream:
        if not try_lock(stream.fileno()):
            raise InputError(f"another run is writing {path}. Wait for it, or choose another --output.")
        progress = Progress(stream)
        progress.begin(run, path)
        try:
            yield progress
        except BaseException:
            if not progress:
                path.unlink()
                with suppress(OSError):  # something else has been put there
                    for folder in new_folders:
                        folder.rmdir()
            raise
        path.unlink()


def _change(stored: dict[str, Any], header: dict[str, Any]) -> str | None:
    """Describe how this run's header differs from the stored one. The text is empty if they are equal."""
    if stored["format_version"] != FORMAT_VERSION:
        return f"it has format version {brief(stored['format_version'])}, from another release of prmtrain"
    return describe_change(stored, header)


def describe_change(before: dict[str, Any], now: dict[str, Any]) -> str:
    """Name the settings that differ between two descriptions of a run. The text is empty if they are equal."""
    old, new = _flat(before), _flat(now)
    changed = [key for key in {**new, **old} if old.get(key) != new.get(key)]
    if "input" in changed and "method" not in changed:
        return "the input has changed"
    # The wording of the meaning follows from the settings, which say more.
    named = ["method"] if "method" in changed else [key for key in changed if key != "meaning"] or changed
    return "; ".join(
        f"{key.removeprefix('settings.')} was {brief(old.get(key))} and is now {brief(new.get(key))}" for key in named
    )


def _flat(values: dict[str, Any], within: str = "") -> dict[str, Any]:
    """Return nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flat(value, f"{within}{key}.") if isinstance(value, dict) else {within + key: value}
    return flat
