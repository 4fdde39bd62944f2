"""Prepared data as one file: the packs and traces, a JSON head, the head's length, and a checksum of all that."""

import hashlib
import json
import os
import weakref
from dataclasses import fields, replace
from typing import IO, Any

from prmtrain.spool import PACKS, TRACES, Spool
from prmtrain.training.prepare import PackedCorpus, Prepared

_LENGTH, _CHECKSUM, _BLOCK = 8, 32, 2**20


def write(stream: IO[bytes], prepared: Prepared, warnings: list[str]) -> None:
    corpora = [corpus and _head(corpus, stream) for corpus in (prepared.train, prepared.held_out)]
    head = json.dumps({"corpora": corpora, "overlap": prepared.overlapping_problems, "warnings": warnings}).encode()
    stream.write(head + len(head).to_bytes(_LENGTH))
    stream.write(_checksum(stream, stream.tell()))
    stream.flush()


def is_whole(stream: IO[bytes]) -> bool:
    return _checksum(stream, stream.seek(0, os.SEEK_END) - _CHECKSUM) == stream.read()


def read(stream: IO[bytes]) -> tuple[Prepared, list[str]]:
    """Also the warnings that preparing gave. The packs stay in the file, which closes when they are dropped."""
    end = stream.seek(-_LENGTH - _CHECKSUM, os.SEEK_END)
    start = stream.seek(end - int.from_bytes(stream.read(_LENGTH)))
    head, shared = json.loads(stream.read(end - start)), _Closing(stream)
    train, held = (part and _corpus(part, shared) for part in head["corpora"])
    return Prepared(train, held, head["overlap"]), head["warnings"]


class _Closing:
    def __init__(self, stream: IO[bytes]) -> None:
        self.seek, self.read = stream.seek, stream.read
        weakref.finalize(self, stream.close)


def _head(corpus: PackedCorpus, stream: IO[bytes]) -> dict[str, Any]:
    values = {field.name: getattr(corpus, field.name) for field in fields(corpus)}
    return values | {"packs": corpus.packs.copy_to(stream), "traces": corpus.traces.copy_to(stream)}


def _corpus(head: dict[str, Any], stream: Any) -> PackedCorpus:
    packs, traces = Spool.stored(PACKS, stream, head["packs"]), Spool.stored(TRACES, stream, head["traces"])
    return replace(PackedCorpus(**head), packs=packs, traces=traces)


def _checksum(stream: IO[bytes], size: int) -> bytes:
    """Leaves the stream after those bytes."""
    digest = hashlib.sha256()
    stream.seek(0)
    for start in range(0, size, _BLOCK):
        digest.update(stream.read(min(_BLOCK, size - start)))
    return digest.digest()
