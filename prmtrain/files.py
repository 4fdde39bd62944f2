"""Atomic writes, by which a reader sees the old file or the whole new one, and locks."""

import codecs
import hashlib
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

# In a run's folder.
RECIPE_FILE = "recipe.yaml"
METRICS_FILE = "metrics.json"
LOG_FILE = "log.jsonl"

LFS_POINTER = b"version https://git-lfs"  # how a file begins that Git LFS has not fetched
MOST_TEXT_BYTES = 2**24

_reserved: list[TextIO] = []  # standard output, while `sys.stdout` is not


def user_path(path: str | Path) -> Path:
    """A path as the user wrote it, with `~` expanded where that is possible."""
    if "\0" in str(path):
        raise InputError(f"the path {str(path)!r} holds a null character.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user


def read_text(path: Path, errors: str = "strict") -> str:
    """A whole file of UTF-8, or of UTF-16 with its mark, with `\\n` for its line ends. The caller names the file."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MOST_TEXT_BYTES + 1)
        if len(data) > MOST_TEXT_BYTES:
            raise InputError(f"it is larger than {MOST_TEXT_BYTES >> 20} MiB")
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig", errors)
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
            draft = stack.enter_context(drafted(target.resolve()))
            stream = stack.enter_context(draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n"))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}.") from error
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """A name to write under. If the block succeeds that file replaces `target`, and takes its permissions."""
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    with _made(target.parent):
        try:
            yield draft
            _replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def drafted_files(folder: Path) -> Iterator[Path]:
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
