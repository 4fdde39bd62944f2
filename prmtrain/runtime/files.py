"""Writing results: to standard output, or atomically, so that a reader sees the old file or the complete new one."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from prmtrain.errors import InputError

LFS_POINTER = b"version https://git-lfs"  # how a file begins that Git LFS has not fetched

_reserved: list[TextIO] = []  # the real standard output, while `sys.stdout` points at stderr


def user_path(path: str | Path) -> Path:
    """Return a path that the user gave, with `~` expanded where that is possible."""
    if "\0" in str(path):
        raise InputError(f"the path {str(path)!r} holds a null character.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user


def output_path(path: str | Path) -> Path:
    """Return the path of a file that the user wants written. Raise `InputError` if it names a folder."""
    if (target := user_path(path)).is_dir() or str(path).endswith("/"):
        raise InputError(f"cannot write {path}: it is a folder. Name a file.")
    return target


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Keep standard output for `show` and `open_output`. What libraries print, some on import, goes to stderr."""
    _reserved.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _reserved.pop()


def show(result: str) -> None:
    """Print a command's result on standard output."""
    with open_output(None) as stream:
        print(result, file=stream)


@contextmanager
def open_output(path: str | Path | None) -> Iterator[TextIO]:
    """Open `path` for writing, or standard output for None or "-". The file appears only if the block succeeds."""
    if path is None or path == "-":
        yield _reserved[-1] if _reserved else sys.stdout
        return
    target = output_path(path)
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        with target.open("w", encoding="utf-8") as stream:
            yield stream
        return
    with ExitStack() as stack:
        try:
            file = stack.enter_context(atomic_path(target.resolve()))
            stream = stack.enter_context(file.open("w", encoding="utf-8", errors="backslashreplace", newline="\n"))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}.") from error
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, that file replaces `target` and takes its permissions."""
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    with _created(target.parent):
        try:
            yield temporary
            _replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder. Only if the block succeeds do its files move to `folder`, replacing their namesakes."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_created(folder))
            staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".staging.", dir=folder)))
        except OSError as error:
            raise InputError(f"cannot write in {folder}: {error.strerror}.") from error
        yield staging
        moves = {file: (folder / file.relative_to(staging)).resolve() for file in staging.rglob("*") if file.is_file()}
        for target in moves.values():
            if target.is_dir():
                raise InputError(f"cannot write {target}: it is a folder.")
            target.parent.mkdir(parents=True, exist_ok=True)
        for file, target in moves.items():
            _replace(file, target)


def _replace(temporary: Path, target: Path) -> None:
    with suppress(OSError):  # there is none yet, or the file system has no permissions
        shutil.copymode(target, temporary)
    temporary.replace(target)


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Create a folder and its parents. If the block fails and leaves the new ones empty, remove them again."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for each in missing:
                each.rmdir()
        raise


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    """Write an indented JSON file atomically."""
    with open_output(path) as stream:
        stream.write(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_bytes(path: Path, content: bytes) -> None:
    """Write a binary file atomically."""
    with open_output(path) as stream:
        stream.buffer.write(content)


def write_row(stream: TextIO, row: Mapping[str, Any]) -> None:
    stream.write(json_line(row))


def json_line(row: Mapping[str, Any]) -> str:
    """Return a row as one line of JSON. It is ASCII, so that no reader can mistake a character for a line break."""
    try:
        return json.dumps(row, default=str, allow_nan=False) + "\n"
    except ValueError:  # JSON has no NaN, which tables use for a missing value
        return json.dumps(json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)) + "\n"


def same_path(one: str | Path, other: str | Path) -> bool:
    return user_path(one).resolve() == user_path(other).resolve()
