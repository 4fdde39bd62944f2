"""Atomic writes, by which a reader sees the old file or the whole new one, and locks."""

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

_reserved: list[TextIO] = []  # standard output, while `sys.stdout` is not


def user_path(path: str | Path) -> Path:
    """A path as the user wrote it, with `~` expanded where that is possible."""
    if "\0" in str(path):
        raise InputError(f"the path {str(path)!r} holds a null character.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Only `show` and `open_output` reach standard output. What libraries print, some on import, goes to stderr."""
    _reserved.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _reserved.pop()


def show(result: str) -> None:
    with open_output(None) as stream:
        print(result, file=stream)


@contextmanager
def open_output(path: str | Path | None) -> Iterator[TextIO]:
    """Open `path` for writing, or standard output for None or "-". The file appears only if the block succeeds."""
    if path is None or path == "-":
        yield _reserved[-1] if _reserved else sys.stdout
        return
    target = user_path(path)
    if target.is_dir() or str(path).endswith("/"):
        raise InputError(f"cannot write {path}: it is a folder. Name a file.")
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        with target.open("w", encoding="utf-8") as stream:
            yield stream
        return
    with ExitStack() as stack:
        try:
            draft = stack.enter_context(atomic_path(target.resolve()))
            stream = stack.enter_context(draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n"))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}.") from error
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """A name to write under. If the block succeeds that file replaces `target`, and takes its permissions."""
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    with _made(target.parent):
        try:
            yield draft
            _replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """A folder to write in. If the block succeeds its files move to `folder`, so old and new are never mixed."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_made(folder))
            drafts = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".drafts.", dir=folder)))
        except OSError as error:
            raise InputError(f"cannot write in {folder}: {error.strerror}.") from error
        yield drafts
        moves = {file: (folder / file.relative_to(drafts)).resolve() for file in drafts.rglob("*") if file.is_file()}
        for target in moves.values():
            if target.is_dir():
                raise InputError(f"cannot write {target}: it is a folder.")
            target.parent.mkdir(parents=True, exist_ok=True)
        for file, target in moves.items():
            _replace(file, target)


def _replace(draft: Path, target: Path) -> None:
    with suppress(OSError):  # there is none yet, or the file system has no permissions
        shutil.copymode(target, draft)
    draft.replace(target)


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """The folders that this makes are removed if the block fails and leaves them empty."""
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
    with open_output(path) as stream:
        stream.write(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_bytes(path: Path, content: bytes) -> None:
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
