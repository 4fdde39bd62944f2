"""Atomic writes, by which a reader sees the old file or the whole new one, and locks."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from prmtrain.errors import InputError

# In a run's folder.
RECIPE_FILE = "recipe.yaml"
METRICS_FILE = "metrics.json"
LOG_FILE = "log.jsonl"

LFS_POINTER = b"version https://git-lfs"  # how a file begins that Git LFS has not fetched


def user_path(path: str | Path) -> Path:
    """A path as the user wrote it, with `~` expanded where that is possible."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user


@contextmanager
def open_output(path: str | Path | None) -> Iterator[TextIO]:
    """Open `path` for writing, or standard output for None or "-". The file appears only if the block succeeds."""
    if path is None or path == "-":
        yield sys.stdout
        return
    target = user_path(path)
    if target.is_dir() or str(path).endswith("/"):
        raise InputError(f"cannot write {path}: it is a folder. Name a file.")
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        with target.open("w", encoding="utf-8") as stream:
            yield stream
        return
    target = target.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        stream = draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error
    try:
        with stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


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


def weights_digest(folder: Path) -> str:
    """Of a sample of a model's weights, which is enough to tell it from another."""
    digest = hashlib.sha256()
    for file in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        with file.open("rb") as stream:
            for place in range(16):
                stream.seek(file.stat().st_size * place // 16)
                digest.update(stream.read(2**16))
    return digest.hexdigest()


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    with open_output(path) as stream:
        stream.write(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_bytes(path: Path, content: bytes) -> None:
    with open_output(path) as stream:
        stream.buffer.write(content)


def write_row(stream: TextIO, row: Mapping[str, Any]) -> None:
    """One JSON object on a line. ASCII escapes keep every line splitter right."""
    try:
        line = json.dumps(row, default=str, allow_nan=False)
    except ValueError:  # JSON has no NaN, which tables use for a missing value
        line = json.dumps(json.loads(json.dumps(row, default=str), parse_constant=lambda _: None))
    stream.write(line + "\n")
