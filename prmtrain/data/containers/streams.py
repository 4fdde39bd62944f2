"""The bytes of a file or a pipe, unpacked and as UTF-8. Nothing here holds more than a block."""

import bz2
import gzip
import io
import json
import lzma
import re
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import IO, Any

BLOCK = 2**16
UNPACKING_ERRORS = (EOFError, OSError, lzma.LZMAError, zlib.error)

# pzstd begins with a frame that is to be skipped.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_LONE_RETURN = re.compile(r"[^\r\n]*+\r++(?!\n)")  # at the end of the first line
_OPENERS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d(1AY|\x17rE)": bz2.open, rb"\xfd7zXZ\0": lzma.open}


class Pipe:
    """What can be read only once is copied to a temporary file as it is read, so that it can be read again."""

    def __init__(self, stream: IO[bytes], *, owned: bool = False) -> None:
        self._stream, self._copy, self._size, self._ended = stream, tempfile.TemporaryFile(), 0, False  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        if owned:
            weakref.finalize(self, stream.close)

    def read_at(self, place: int, size: int) -> bytes:
        self.fill(place + size)
        self._copy.seek(place)
        return self._copy.read(size)

    def fill(self, size: float) -> int:
        """Returns how many bytes there are so far."""
        self._copy.seek(self._size)
        while self._size < size and not self._ended:
            block = self._stream.read(BLOCK)
            self._size, self._ended = self._size + self._copy.write(block), not block
        return self._size


class _PipeReader(io.RawIOBase):
    def __init__(self, pipe: Pipe) -> None:
        self._pipe, self._place = pipe, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._pipe.read_at(self._place, len(buffer))
        buffer[: len(block)] = block
        self._place += len(block)
        return len(block)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._place if whence == io.SEEK_CUR else self._pipe.fill(float("inf"))
        self._place = offset
        return offset


class _Encoded(io.RawIOBase):
    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._text.read(len(buffer) // 4).encode()  # a character has at most four bytes
        buffer[: len(block)] = block
        return len(block)


def opened(file: Path | Pipe) -> io.BufferedReader:
    raw: Any = _PipeReader(file) if isinstance(file, Pipe) else io.FileIO(file)
    return io.BufferedReader(raw, BLOCK)


def unpacked(stream: io.BufferedReader) -> io.BufferedReader | None:
    """None if the stream is not compressed."""
    head = stream.peek()
    if _ZSTD.match(head):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"), BLOCK)
    opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None)
    return opener and io.BufferedReader(opener(stream), BLOCK)


def as_utf8(stream: io.BufferedReader) -> io.BufferedReader:
    """Without a byte-order mark, and with a line feed in each line's end."""
    head = stream.peek()
    encoding = json.detect_encoding(head)
    lone_returns = _LONE_RETURN.match(head.decode(encoding, "ignore")) is not None
    if encoding.startswith("utf-8") and not lone_returns:
        stream.read(3 if encoding == "utf-8-sig" else 0)
        return stream
    text = io.TextIOWrapper(stream, encoding, newline=None if lone_returns else "")
    return io.BufferedReader(_Encoded(text), 4 * BLOCK)
