"""Prepared data on disk, under a digest of everything that went into it. A fault here only costs the time saved."""

import hashlib
import json
import logging
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np

import prmtrain
from prmtrain.data import arithmetic
from prmtrain.data.sources import Listing
from prmtrain.errors import first_line
from prmtrain.files import user_path
from prmtrain.training.fingerprint import digest
from prmtrain.training.prepare import PackedCorpus, Prepared
from prmtrain.types import Pack, Trace

logger = logging.getLogger(__name__)

_ARRAYS = [field.name for field in fields(Pack)]


def entry(listings: Sequence[Listing], settings: Any) -> Path | None:
    """Where data made from these files and settings is kept; None if a file can be read only once, as a pipe."""
    contents = []
    for table in (table for listing in listings for table in listing.tables if table.name != arithmetic.NAME):
        if table.file is None or not table.file.is_file():
            return None
        with table.file.open("rb") as stream:
            contents.append((table.name, hashlib.file_digest(stream, "sha256").hexdigest()))
    # Our own code is part of the key, so no entry outlives the code that wrote it and the format needs no version.
    code = digest(path.read_bytes() for path in sorted(Path(prmtrain.__file__).parent.rglob("*.py")))
    libraries = [version(name) for name in ("numpy", "tokenizers", "transformers")]
    counts = [listing.counts for listing in listings]
    key = digest([json.dumps([contents, counts, settings, code, libraries]).encode()])
    home = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "prmtrain"
    return user_path(os.environ.get("PRMTRAIN_CACHE") or home) / f"{key}.npz"


def load(path: Path) -> Prepared | None:
    """Also repeats the warnings that preparing the data gave."""
    try:
        with np.load(path) as arrays:
            head = json.loads(arrays["head"].tobytes())
            train, held = (part and _corpus(part, arrays, at) for at, part in enumerate(head["corpora"]))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        if path.exists():
            logger.warning("Preparing the data again, since %s is damaged: %s", path, first_line(error))
        return None
    logger.info("Using the prepared data in %s.", path)
    for message in head["warnings"]:
        logger.warning("%s", message)
    return Prepared(train, held, head["overlapping_problems"])


def store(path: Path, prepared: Prepared, warnings: list[str]) -> None:
    corpora = (prepared.train, prepared.held_out)
    arrays: dict[str, Any] = {}
    for at, corpus in enumerate(corpora):
        for name in _ARRAYS if corpus else ():
            assert corpus is not None
            parts = [getattr(pack, name) for pack in corpus.packs]
            arrays |= {f"{at}.{name}": np.concatenate(parts), f"{at}.{name}.ends": np.cumsum([*map(len, parts)])}
    head = {
        "corpora": [corpus and _head(corpus) for corpus in corpora],
        "overlapping_problems": prepared.overlapping_problems,
        "warnings": warnings,
    }
    draft = path.with_name(f".{path.stem}.{os.getpid()}.npz")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            np.savez(draft, head=np.frombuffer(json.dumps(head).encode(), np.uint8), **arrays)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        logger.warning("The prepared data is not cached in %s: %s.", path.parent, error.strerror)


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    messages: list[str] = []
    handler = BufferingHandler(capacity=2**62)
    handler.setLevel(logging.WARNING)
    logging.getLogger("prmtrain").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("prmtrain").removeHandler(handler)
    messages += [record.getMessage() for record in handler.buffer]


def _head(corpus: PackedCorpus) -> dict[str, Any]:
    traces = [(at, t.problem, t.steps, t.labels, t.id, t.answer) for at, t in corpus.traces.items()]
    return {"summary": corpus.summary, "names": corpus.names, "digest": corpus.digest, "traces": traces}


def _corpus(head: dict[str, Any], arrays: Any, at: int) -> PackedCorpus:
    columns = [np.split(arrays[f"{at}.{name}"], arrays[f"{at}.{name}.ends"][:-1]) for name in _ARRAYS]
    traces = {
        index: Trace(problem, steps, labels, id=name, answer=answer)
        for index, problem, steps, labels, name, answer in head["traces"]
    }
    packs = [Pack(*parts) for parts in zip(*columns, strict=True)]
    return PackedCorpus(packs, head["summary"], traces, head["names"], head["digest"])
