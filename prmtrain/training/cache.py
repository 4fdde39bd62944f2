"""The cache and the ranks, wrapped around `data/pipeline.py`: data is prepared once, on the first rank, and reused.

Prepared data is a few files. They are kept in a folder named by a digest of everything that went into them, and every
rank reads its packs from them. If the cache cannot be read or written, the only cost is time.
"""

import gc
import hashlib
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import prmtrain
from prmtrain.config.recipe import ClassWeights, DataSection
from prmtrain.config.registry import FORMATS
from prmtrain.data import demo_task, pipeline
from prmtrain.data.ledger import Ledger, Rejects, reasons_in
from prmtrain.data.pipeline import Packed, Prepared
from prmtrain.data.sources import VALIDATION_SPLITS, Listing, list_source
from prmtrain.data.store import PACKS, TRACES, Store
from prmtrain.encoding.encoder import Encoder
from prmtrain.packing.sizes import PackSettings
from prmtrain.runtime import ranks
from prmtrain.runtime.digests import digest
from prmtrain.runtime.files import user_path
from prmtrain.runtime.temporary import temporary_path

logger = logging.getLogger(__name__)

_Files = dict[str, IO[bytes]]
_CHECKSUMS = "checksums.json"
_PARTS = ("train", "held_out")


def prepared(
    data: DataSection, encoder: Encoder, class_weights: ClassWeights, settings: PackSettings
) -> tuple[Prepared, Rejects]:
    """Return what `pipeline.prepare` would, and the rows that it rejected, on every rank."""
    files = ranks.files_from_main(lambda: _cached_files(data, encoder, class_weights, settings))
    facts = _facts(files)
    train, held_out = (
        facts[part]
        and Packed(
            Store(PACKS, file=files[f"{part}.packs"]), Store(TRACES, file=files[f"{part}.traces"]), **facts[part]
        )
        for part in _PARTS
    )
    files["facts"].close()
    return Prepared(train, held_out, facts["overlapping_problems"]), Rejects(files["rejects"])


def _cached_files(data: DataSection, encoder: Encoder, class_weights: ClassWeights, settings: PackSettings) -> _Files:
    training = [list_source(source) for source in data.train]
    evaluation = [list_source(source, VALIDATION_SPLITS) for source in data.eval]
    inputs = [data.model_dump(mode="json"), class_weights.model_dump(), asdict(settings), encoder.identity()]
    entry = _entry([*training, *evaluation], inputs) if data.cache else None
    if entry is not None and (files := _load(entry)) is not None:
        for warning in [*_facts(files)["warnings"], *(f"Skipped: {r}" for r in reasons_in(files["rejects"]))]:
            logger.warning("%s", warning)
        return files
    logger.info("Preparing the data.")
    ledger = Ledger(data.on_invalid)
    with _older_objects_frozen():
        result = pipeline.prepare(training, evaluation, data, encoder, class_weights, settings, ledger)
    files = _as_files(result, ledger)
    if entry is not None and entry == _entry([*training, *evaluation], inputs):  # else a file changed meanwhile
        return _save(entry, files)
    return files


def _as_files(result: Prepared, ledger: Ledger) -> _Files:
    facts: dict[str, Any] = {"overlapping_problems": result.overlapping_problems, "warnings": ledger.warnings}
    files = {"rejects": ledger.rejects.file}
    for part in _PARTS:
        packed = getattr(result, part)
        facts[part] = packed and {key: value for key, value in vars(packed).items() if not isinstance(value, Store)}
        files |= {f"{part}.packs": packed.packs.file, f"{part}.traces": packed.traces.file} if packed else {}
    for file in files.values():
        file.flush()
    files = {name: os.fdopen(os.dup(file.fileno()), "rb") for name, file in files.items()}  # to outlive the stores
    files["facts"] = tempfile.TemporaryFile()  # noqa: SIM115
    files["facts"].write(json.dumps(facts).encode())
    return files


def _facts(files: _Files) -> Any:
    files["facts"].seek(0)
    return json.load(files["facts"])


def _entry(listings: Sequence[Listing], inputs: Any) -> Path | None:
    """Return the folder for data made from these inputs, or None if we could not tell that they have changed.

    That is so for a pipe, for rows in memory, and once a format has been defined outside the package.
    """
    tables = [table for listing in listings for table in listing.tables if table.name != demo_task.NAME]
    files = {table.name: table.file for table in tables if table.file is not None and table.file.is_file()}
    if any(table.name not in files for table in tables) or FORMATS.has_outside_classes:
        return None
    contents = [(table.name, _checksum(files[table.name])) for table in tables]
    # Our own code is part of the key, so no entry outlives the code that wrote it and the format needs no version.
    code = [_checksum(path) for path in sorted(Path(prmtrain.__file__).parent.rglob("*.py"))]
    libraries = [sys.version, *(version(name) for name in ("numpy", "tokenizers", "transformers"))]
    key = digest([contents, [listing.unread_files for listing in listings], inputs, code, libraries])
    home = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "prmtrain"
    return user_path(os.environ.get("PRMTRAIN_CACHE") or home) / f"{key}.packs"


def _load(entry: Path) -> _Files | None:
    if not entry.exists():
        return None
    with suppress(OSError, ValueError):
        if (checksums := _checksums(entry)) == json.loads((entry / _CHECKSUMS).read_bytes()):
            logger.info("Using the prepared data in %s.", entry)
            return {name: (entry / name).open("rb") for name in checksums}
    logger.warning("Preparing the data again, since %s is damaged.", entry)
    shutil.rmtree(entry, ignore_errors=True)
    return None


def _save(entry: Path, files: _Files) -> _Files:
    """Copy the files into the cache and return the copies, which other ranks can open by name."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path(entry.parent) as folder:
            folder.mkdir()
            for name, file in files.items():
                with (folder / name).open("wb") as copy:
                    file.seek(0)
                    shutil.copyfileobj(file, copy, 2**20)
            (folder / _CHECKSUMS).write_text(json.dumps(_checksums(folder)))
            if not entry.exists():  # else another run has just prepared the same
                folder.rename(entry)
        copies: _Files = {name: (entry / name).open("rb") for name in files}
    except OSError as error:
        logger.warning("The prepared data is not cached in %s: %s.", entry.parent, error.strerror)
        return files
    for file in files.values():
        file.close()
    return copies


def _checksums(folder: Path) -> Mapping[str, str]:
    return {path.name: _checksum(path) for path in folder.iterdir() if path.name != _CHECKSUMS}


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Hide existing objects from the garbage collector, which would walk all of torch for every few batches."""
    with ExitStack() as stack:
        if gc.get_freeze_count() < 1000:  # more are the caller's doing, which we must not undo
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield
