"""`Spool`: a list of Python objects in a temporary file, for reading in any order. Memory holds 8 bytes for each."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from prmtrain.runtime.disk import keeping_in_tmpdir

T = TypeVar("T")


class Spool(Sequence[T]):
    """The file has no name, so only this process reads its pickles, and a kill leaves nothing behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])

    def append(self, item: T) -> None:
        rest = memoryview(pickle.dumps(item))
        end = self._file.seek(0, os.SEEK_END) + len(rest)
        with keeping_in_tmpdir():
            while rest:
                rest = rest[self._file.write(rest) :]
        self._offsets.append(end)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        start = self._file.seek(self._offsets[index])
        return pickle.loads(self._file.read(self._offsets[index + 1] - start))

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))
