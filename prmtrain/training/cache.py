"""Prepared data on disk, under a digest of everything that went into it. A fault here only costs the time saved."""

import hashlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import prmtrain
from prmtrain.data import arithmetic
from prmtrain.data.sources import Listing
from prmtrain.files import drafted, user_path
from prmtrain.spool import Spool, scratch_fault
from prmtrain.training import archive
from prmtrain.training.fingerprint import digest
from prmtrain.training.prepare import Prepared

logger = logging.getLogger(__name__)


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
    libraries = [sys.version, *(version(name) for name in ("numpy", "tokenizers", "transformers"))]
    counts = [listing.counts for listing in listings]
    key = digest([json.dumps([contents, counts, settings, code, libraries]).encode()])
    home = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "prmtrain"
    return user_path(os.environ.get("PRMTRAIN_CACHE") or home) / f"{key}.packs"


def load(path: Path) -> IO[bytes] | None:
    try:
        stream = path.open("rb")
    except OSError:
        return None
    if not archive.is_whole(stream):
        stream.close()
        logger.warning("Preparing the data again, since %s is damaged.", path)
        return None
    logger.info("Using the prepared data in %s.", path)
    return stream


def store(path: Path | None, prepared: Prepared, warnings: archive.Warnings) -> IO[bytes]:
    """The data's file: the entry at `path`, or else a temporary one."""
    if path is not None:
        try:
            with drafted(path) as draft, draft.open("w+b") as stream:
                archive.write(stream, prepared, warnings)
            return path.open("rb")
        except OSError as error:
            logger.warning("The prepared data is not cached in %s: %s.", path.parent, error.strerror)
    try:
        archive.write(scratch := tempfile.TemporaryFile(), prepared, warnings)  # noqa: SIM115
    except OSError as error:
        raise scratch_fault(error) from error
    return scratch


class _Recorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.warnings = Spool(archive.WARNINGS)

    def emit(self, record: logging.LogRecord) -> None:
        self.warnings.append((record.getMessage(), getattr(record, "rejected", None)))


def repeat(warnings: archive.Warnings) -> None:
    """As preparing gave them, so that the skipped rows reach the rejects file again."""
    for message, rejected in warnings:
        logger.warning("%s", message, extra={"rejected": rejected})


@contextmanager
def recorded_warnings() -> Iterator[archive.Warnings]:
    handler = _Recorder()
    logging.getLogger("prmtrain").addHandler(handler)
    try:
        yield handler.warnings
    finally:
        logging.getLogger("prmtrain").removeHandler(handler)
