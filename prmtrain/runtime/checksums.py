"""A checkpoint's manifest: the size and checksum of each file, and whether the files still match them.

The checksum is XXH3, since it guards against accidents only, and is faster than any disk. Manifests of format versions
1 and 2 have no checksums, so only the structure of their files can be checked.
"""

import hashlib
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from prmtrain.errors import InputError
from prmtrain.runtime.files import write_json

MANIFEST_FILE = "checkpoint.json"
MODEL_MANIFEST_FILE = "checkpoint.model.json"  # of a checkpoint that holds only the model, and so cannot be resumed
FORMAT_VERSION = 3  # version 1 holds a fingerprint only, and version 2 adds the files' sizes
_OWN_CHECKSUM = "manifest_checksum"
_THREADS = 8


def write_manifest(path: Path, contents: Mapping[str, Any]) -> None:
    """Write a manifest of the files beside and below `path`, with `contents`, once those files are on the disk."""
    folder = path.parent
    found = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file() and file != path)
    names = sorted(file.as_posix() for file in found if not any(part.startswith(".") for part in file.parts))
    with ThreadPoolExecutor(_THREADS) as pool:
        checksums = dict(zip(names, pool.map(_synced_checksum, (folder / name for name in names)), strict=True))
    sizes = {name: (folder / name).stat().st_size for name in names}
    manifest = {"format_version": FORMAT_VERSION, **contents, "files": sizes, "checksums": checksums}
    write_json(path, manifest | {_OWN_CHECKSUM: _checksum_of(manifest)})


def read_manifest(path: Path) -> dict[str, Any] | None:
    """Return a manifest, or None if it is damaged. One from a later release is an error."""
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version, _ = int(manifest["format_version"]), manifest["fingerprint"].keys()
        manifest.get("files", {}).keys()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    if version > FORMAT_VERSION:
        raise InputError(f"{path.parent} was written by a newer prmtrain. Upgrade prmtrain.")
    return None if version >= 3 and manifest.pop(_OWN_CHECKSUM, None) != _checksum_of(manifest) else manifest


def manifest_path(folder: Path) -> Path | None:
    return next((path for name in (MANIFEST_FILE, MODEL_MANIFEST_FILE) if (path := folder / name).is_file()), None)


def damage(folder: Path, manifest: Mapping[str, Any], patterns: Sequence[str] = ("*",)) -> str | None:
    """Say what is wrong with the files whose names match `patterns`, or return None if nothing is."""
    sizes = manifest.get("files") or {file.name: file.stat().st_size for file in folder.glob("[!.]*") if file.is_file()}
    names = [name for name in sizes if any(fnmatch(name, pattern) for pattern in patterns)]
    checksums = manifest.get("checksums", {})
    with ThreadPoolExecutor(_THREADS) as pool:
        faults = pool.map(lambda name: _fault(folder / name, sizes[name], checksums.get(name)), names)
        return "; ".join(f"{name} {fault}" for name, fault in zip(names, faults, strict=True) if fault) or None


def _fault(file: Path, size: int, checksum: str | None) -> str | None:
    try:
        if (found := file.stat().st_size) != size:
            return f"is damaged: it has {found:,} bytes, not {size:,}"
        if checksum is not None:
            return None if _checksum(file) == checksum else "is damaged: its checksum has changed"
        return None if _is_well_formed(file) else "is damaged"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def _is_well_formed(file: Path) -> bool:
    """Check a file that has no checksum. torch's archives hold their own, but safetensors has none for its weights."""
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            with safe_open(file, "np"):
                pass
        elif file.suffix in (".pt", ".pth", ".bin"):
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
    except (ValueError, EOFError, NotImplementedError, SafetensorError, zipfile.BadZipFile):
        return False
    return True


def _synced_checksum(file: Path) -> str:
    with file.open("rb+") as stream:  # a power cut must not leave a manifest of files that never reached the disk
        os.fsync(stream.fileno())
    return _checksum(file)


def _checksum(file: Path) -> str:
    algorithm: Any = xxhash.xxh3_128
    with file.open("rb") as stream:
        return str(hashlib.file_digest(stream, algorithm).hexdigest())


def _checksum_of(manifest: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
