"""Checkpoint folders. A seal, written last, lists a checkpoint's files; without it or them, it is passed over.

At every moment the newest whole checkpoint stays whole: an old one goes only after a newer one is sealed on disk.
"""

import json
import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prmtrain.errors import InputError
from prmtrain.files import write_json

logger = logging.getLogger(__name__)

SEAL_FILE = "checkpoint.json"
SEAL_FORMAT_VERSION = 2  # version 1 holds a fingerprint only
FILLED = "filled_packs"
_TRASH = ".removing"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    folder: Path
    seal: dict[str, Any]


def path_of(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def sealed_steps(run: Path) -> list[int]:
    return [step for step in _steps(run) if (path_of(run, step) / SEAL_FILE).exists()]


def seal(folder: Path, contents: Mapping[str, Any]) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for file in files:  # a power cut must not leave a seal over files that never reached the disk
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
    write_json(folder / SEAL_FILE, {"format_version": SEAL_FORMAT_VERSION, **contents, "files": sizes})


def newest_whole(run: Path) -> Checkpoint | None:
    for step in reversed(sealed_steps(run)):
        folder = path_of(run, step)
        try:
            contents = json.loads((folder / SEAL_FILE).read_bytes())
            version, _ = int(contents["format_version"]), contents["fingerprint"]
        except (ValueError, KeyError, TypeError):
            logger.warning("Passing over %s: its %s is damaged.", folder, SEAL_FILE)
            continue
        if version > SEAL_FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer prmtrain. Upgrade prmtrain.")
        damaged = [name for name, size in contents.get("files", {}).items() if _size(folder / name) != size]
        if not damaged:
            return Checkpoint(step, folder, contents)
        logger.warning("Passing over %s: %s is missing or cut short.", folder, damaged[0])
    return None


def fills_packs(run: Path) -> bool:
    """A run that began under format version 1 keeps its packs, which were not filled, however often it resumes."""
    for step in sealed_steps(run):
        with suppress(OSError, ValueError, AttributeError):  # `newest_whole` reports damage
            return bool(json.loads((path_of(run, step) / SEAL_FILE).read_bytes()).get(FILLED))
    return True


def remove(folder: Path) -> None:
    """Renamed first, so that a kill cannot leave half of it under its name."""
    trash = folder.with_name(_TRASH)
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.replace(trash), ignore_errors=True)


def remove_cut_off(run: Path) -> None:
    shutil.rmtree(run / _TRASH, ignore_errors=True)
    for folder in (path_of(run, step) for step in _steps(run)):
        # With save_only_model there is no seal, and Trainer's state is the last file.
        if not (folder / SEAL_FILE).exists() and not (folder / "trainer_state.json").exists():
            remove(folder)


def remove_old(run: Path, limit: int | None, *, newest: int, best: int | None) -> None:
    """Keep `limit` checkpoints, among them always the newest and the best."""
    if not limit or limit < 0:
        return
    steps = [step for step in _steps(run) if step <= newest]
    for step in [step for step in steps if step not in (newest, best)][: max(len(steps) - limit, 0)]:
        remove(path_of(run, step))


def _steps(run: Path) -> list[int]:
    names = (folder.name.removeprefix("checkpoint-") for folder in run.glob("checkpoint-*/"))
    return sorted(int(name) for name in names if name.isdecimal())


def _size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None
