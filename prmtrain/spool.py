"""Lists that live in a file, so that memory does not grow with the data."""

from __future__ import annotations

import marshal
import struct
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from operator import attrgetter
from typing import IO, Generic, Self, TypeVar, overload

import numpy as np

from prmtrain.errors import InputError
from prmtrain.types import EncodedTrace, Pack, Trace

T = TypeVar("T")


@dataclass(frozen=True)
class Codec(Generic[T]):
    """How `chunk` items at a time become bytes."""

    dump: Callable[[list[T]], bytes]
    load: Callable[[bytes], list[T]]
    chunk: int = 1


class Spool(Sequence[T]):
    """Items are appended and then read. `stream` is by default a temporary file that no kill can leave behind."""

    def __init__(self, codec: Codec[T], items: Iterable[T] = (), stream: IO[bytes] | None = None) -> None:
        self._codec, self._stream = codec, stream
        self._bounds = array("q", [0])  # of the chunks in the file
        self._tail: list[T] = []
        self._last: tuple[int, list[T]] = (-1, [])
        self.extend(items)

    def append(self, item: T) -> None:
        self._tail.append(item)
        if len(self._tail) == self._codec.chunk:
            self._write()

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return (len(self._bounds) - 1) * self._codec.chunk + len(self._tail)

    def __iter__(self) -> Iterator[T]:
        return chain(chain.from_iterable(map(self._chunk, range(len(self._bounds) - 1))), self._tail)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        number, place = divmod(index if index >= 0 else range(len(self))[index], self._codec.chunk)
        return (self._tail if number == len(self._bounds) - 1 else self._chunk(number))[place]

    def copy_to(self, target: IO[bytes]) -> list[int]:
        """Returns the bounds with which `stored` reads the copy."""
        bounds = [target.tell()]
        for data in chain(
            map(self._read, range(len(self._bounds) - 1)), [self._codec.dump(self._tail)] if self._tail else []
        ):
            bounds.append(bounds[-1] + target.write(data))
        return bounds

    @classmethod
    def stored(cls, codec: Codec[T], stream: IO[bytes], bounds: list[int]) -> Self:
        spool = cls(codec, stream=stream)
        spool._bounds = array("q", bounds)
        if len(spool) and len(last := spool._chunk(len(bounds) - 2)) < codec.chunk:
            spool._bounds.pop()
            spool._tail = last
        return spool

    def _write(self) -> None:
        try:
            if self._stream is None:
                self._stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._stream.close)
            self._stream.seek(self._bounds[-1])
            data = memoryview(self._codec.dump(self._tail))
            end = self._bounds[-1] + len(data)
            while data:
                data = data[self._stream.write(data) :]
        except OSError as error:
            raise scratch_fault(error) from error
        self._bounds.append(end)
        self._tail = []

    def _read(self, number: int) -> bytes:
        assert self._stream is not None
        start, end = self._bounds[number], self._bounds[number + 1]
        self._stream.seek(start)
        return self._stream.read(end - start)

    def _chunk(self, number: int) -> list[T]:
        if self._last[0] != number:
            self._last = number, self._codec.load(self._read(number))
        return self._last[1]


def scratch_fault(error: OSError) -> InputError:
    return InputError(
        f"cannot keep the data in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a larger disk."
    )


_KEPT = ("problem", "steps", "labels", "id", "answer", "gold_answer", "correct", "origin")
_SETTERS = [getattr(Trace, name).__set__ for name in (*_KEPT, "extra")]


def _load_traces(data: bytes) -> list[Trace]:
    """They were checked when they were read."""
    rows = marshal.loads(data)
    traces = [object.__new__(Trace) for _ in rows]
    for setter, column in zip(_SETTERS, [*zip(*rows, strict=True), [{}] * len(rows)], strict=True):
        for trace, value in zip(traces, column, strict=True):
            setter(trace, value)
    return traces


_ROW_HEAD = struct.Struct("=4i")


def _dump_row(rows: list[EncodedTrace]) -> bytes:
    (row,) = rows
    head = _ROW_HEAD.pack(row.trace, len(row.input_ids), *row.target_mass.shape)
    parts = (row.steps, row.markers, row.ends, row.input_ids, row.target_mass)
    return b"".join([head, *[part.tobytes() for part in parts]])


def _load_row(data: bytes) -> list[EncodedTrace]:
    trace, length, steps, classes = _ROW_HEAD.unpack_from(data)
    ints = np.frombuffer(data, np.int32, 3 * steps + length, _ROW_HEAD.size)
    mass = np.ndarray((steps, classes), np.float32, data, _ROW_HEAD.size + ints.nbytes)
    return [
        EncodedTrace(trace, ints[3 * steps :], ints[:steps], ints[steps : 2 * steps], ints[2 * steps : 3 * steps], mass)
    ]


def _dump_pack(packs: list[Pack]) -> bytes:
    parts = [getattr(packs[0], field.name) for field in fields(Pack)]
    return marshal.dumps([(part.dtype.str, part.shape, part.tobytes()) for part in parts])


def _load_pack(data: bytes) -> list[Pack]:
    return [Pack(*(np.ndarray(shape, kind, bytearray(raw)) for kind, shape, raw in marshal.loads(data)))]


# A trace loses `extra`, which training does not read. A text that neighbours share is stored once.
TRACES = Codec(lambda traces: marshal.dumps([*map(attrgetter(*_KEPT), traces)]), _load_traces, 256)
ROWS = Codec(_dump_row, _load_row)
PACKS = Codec(_dump_pack, _load_pack)
