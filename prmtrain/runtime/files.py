"""Writing results: to standard output, or atomically, so that a reader sees the old file or the complete new one."""

import io
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from prmtrain.errors import InputError
from prmtrain.runtime.disk import NamedFile, naming_errors
from prmtrain.runtime.temporary import PREFIX, move_out, remove_abandoned, temporary_path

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


def is_stream(path: Path) -> bool:
    """Return whether nothing can be kept beside an output: a device, a pipe, or the name of a file descriptor."""
    return str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")) or (path.exists() and not path.is_file())


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Keep standard output for `show` and `open_output`. What libraries print, some on import, goes to stderr."""
    _reserved.append(_named_stdout())
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if (stream := _reserved.pop()) is not sys.stdout:
            with suppress(InputError, BrokenPipeError):  # anything still unwritten belongs to a command that failed
                stream.close()


def _named_stdout() -> TextIO:
    """Return standard output as a stream that names itself if a write fails. One that was replaced stays as it is."""
    stdout: TextIO = sys.stdout
    if sys.__stdout__ is None or stdout is not sys.__stdout__ or sys.__stdout__.isatty():
        return stdout
    buffer = io.BufferedWriter(NamedFile(sys.__stdout__.fileno(), "w", "standard output"))
    sys.__stdout__.flush()
    return io.TextIOWrapper(buffer, sys.__stdout__.encoding, "backslashreplace")


def show(result: str) -> None:
    """Print a command's result on standard output."""
    with open_output(None) as stream:
        print(result, file=stream)


@contextmanager
def open_output(path: str | Path | None) -> Iterator[TextIO]:
    """Open `path` for writing, or standard output for None or "-". The file appears only if the block succeeds."""
    if path is None or path == "-":
        yield (stream := _reserved[-1] if _reserved else sys.stdout)
        stream.flush()
        return
    target = output_path(path)
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        with _open_text(target, path) as stream:
            yield stream
        return
    target = target.resolve()
    with _temporary_in(target.parent, path) as temporary, _open_text(temporary, path) as stream:
        yield stream
        with naming_errors(path):  # a network's disk may report a failed write only now
            stream.flush()
            os.fsync(stream.fileno())
            stream.close()
            _replace(temporary, target)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder. Only if the block succeeds do its files move to `folder`, replacing their namesakes."""
    with _temporary_in(folder, f"in {folder}") as staging:
        with naming_errors(f"in {folder}"):
            staging.mkdir()
        yield staging
        moves = {file: (folder / file.relative_to(staging)).resolve() for file in staging.rglob("*") if file.is_file()}
        with naming_errors(f"in {folder}"):
            for target in moves.values():
                if target.is_dir():
                    raise InputError(f"cannot write {target}: it is a folder.")
                target.parent.mkdir(parents=True, exist_ok=True)
            for file, target in moves.items():
                _replace(file, target)


@contextmanager
def new_folder(folder: Path, *, last: str) -> Iterator[Path]:
    """Yield a temporary folder that, if the block succeeds, becomes `folder`, which must be new or empty.

    An empty folder may be a mount or the working directory, so it is filled in place, and the file `last` comes last.
    """
    target = folder.resolve()
    for home in (target, target.parent):
        remove_abandoned(home)
    if target.exists():
        names = [path.name for path in target.iterdir()] if target.is_dir() else [target.name]
        if not all(name.startswith(PREFIX) for name in names):
            raise InputError(f"{folder} exists and is not an empty folder. Give a new --output-dir.")
        if names:
            raise InputError(f"another process is writing in {folder}. If none is, remove {folder / names[0]}.")
    in_place = target.exists()
    with naming_errors(folder):
        target.parent.mkdir(parents=True, exist_ok=True)
    with _temporary_in(target if in_place else target.parent, folder) as staging:
        with naming_errors(folder):
            staging.mkdir()
        yield staging
        with naming_errors(folder):
            if in_place:
                move_out(staging, last=last)
            else:
                staging.rename(target)


@contextmanager
def _temporary_in(home: Path, shown: str | Path) -> Iterator[Path]:
    with ExitStack() as stack:
        with naming_errors(shown):
            stack.enter_context(_created(home))
            temporary = stack.enter_context(temporary_path(home))
        yield temporary


def _open_text(file: Path, shown: str | Path) -> TextIO:
    return io.TextIOWrapper(io.BufferedWriter(NamedFile(file, "w", shown)), "utf-8", "backslashreplace", "\n")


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
