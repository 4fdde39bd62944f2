"""Prepared data as one file: packs, traces and warnings, a JSON head, its length, and a checksum of all that."""

import hashlib
import json
import os
import weakref
from dataclasses import fields, replace
from typing import IO, Any

from prmtrain.spool import PACKS, TRACES, Codec, Spool
from prmtrain.training.prepare import PackedCorpus, Prepared

_LENGTH, _CHECKSUM, _BLOCK = 8, 32, 2**20

Warnings = Spool[tuple[str, Any]]  # each one's message, and the reason and the row if it is about a reject
WARNINGS: Codec[tuple[str, Any]] = Codec(lambda items: json.dumps(items, default=str).encode(), json.loads, 64)


def write(stream: IO[bytes], prepared: Prepared, warnings: Warnings) -> None:
    corpora = [corpus and _head(corpus, stream) for corpus in (prepared.train, prepared.held_out)]
    bounds = warnings.copy_to(stream)
    head = json.dumps({"corpora": corpora, "overlap": prepared.overlapping_problems, "warnings": bounds}).encode()
    stream.write(head + len(head).to_bytes(_LENGTH))
    stream.write(_checksum(stream, stream.tell()))
    stream.flush()


def is_whole(stream: IO[bytes]) -> bool:
    return _checksum(stream, stream.seek(0, os.SEEK_END) - _CHECKSUM) == stream.read()


def read(stream: IO[bytes]) -> tuple[Prepared, Warnings]:
    """Also the warnings that preparing gave. The packs stay in the file, which closes when they are dropped."""
    end = stream.seek(-_LENGTH - _CHECKSUM, os.SEEK_END)
    start = stream.seek(end - int.from_bytes(stream.read(_LENGTH)))
    head = json.loads(stream.read(end - start))
    shared: Any = _Closing(stream)
    train, held = (part and _corpus(part, shared) for part in head["corpora"])
    return Prepared(train, held, head["overlap"]), Spool.stored(WARNINGS, shared, head["warnings"])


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
