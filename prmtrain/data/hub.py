"""Finding the files of a data set's split: on the Hub, in a folder with the Hub's layout, or saved by `datasets`.

`datasets` finds and downloads the files, but we parse them. It fails on a type of label that first appears late,
cannot skip a bad line, and turns 1 into 1.0 beside a float.
"""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from prmtrain.compat import SAVED_DATA_FILES, without_dataset_telemetry
from prmtrain.config.recipe import Source
from prmtrain.errors import InputError, brief, first_line, suggest

logger = logging.getLogger(__name__)

SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv")
PACKED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_DATA_FILE = re.compile(rf".*({'|'.join(map(re.escape, SUFFIXES))})({'|'.join(map(re.escape, PACKED_SUFFIXES))})?")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Split:
    """One split of a data set, downloaded but not yet read."""

    name: str
    files: list[tuple[str, Path]]  # each with its name in messages
    unread_files: int  # data files in its folder that belong to no split
    rows: Iterable[dict[str, Any]] | None = None  # in place of the files, where only `datasets` can read the files


def pick(source: Source, splits: Sequence[str], defaults: Sequence[str]) -> str:
    """Return the split to read: the source's own, the only one, or the first of `defaults` that exists."""
    if source.split is None:
        wanted = splits if len(splits) == 1 else defaults
        if found := next((split for split in wanted if split in splits), None):
            return found
        raise InputError(f"{source.path} has the splits {', '.join(splits)}. Choose one with `split` or --split.")
    if source.split not in splits:
        advice = suggest(source.split, splits) or " Choose one with `split` or --split."
        raise InputError(f"{source.path} has no split {source.split!r}; it has {', '.join(splits)}.{advice}")
    return source.split


def saved_files(source: Source, folder: Path, defaults: Sequence[str]) -> list[Path] | None:
    """Return the split's Arrow files if `save_to_disk` wrote the folder, and otherwise None."""
    has_splits = (folder / "dataset_dict.json").is_file()
    if not has_splits and not all((folder / name).is_file() for name in ("state.json", "dataset_info.json")):
        return None
    if source.data_files is not None:  # `datasets` reads those, whatever else is there
        return None
    for key in ("subset", "revision", *(() if has_splits else ("split",))):
        if getattr(source, key) is not None:
            raise InputError(f"{source.path} is one saved data set, so it has no {key}. Leave that out.")
    try:
        if has_splits:
            split = pick(source, json.loads((folder / "dataset_dict.json").read_bytes())["splits"], defaults)
            logger.info("Reading the %s split of %s.", split, source.path)
            folder /= split
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / each["filename"] for each in state[SAVED_DATA_FILES]]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{folder} is a damaged saved data set ({first_line(error)}). Save it again.") from None


def load(source: Source, path: Path, defaults: Sequence[str]) -> Split:
    """Find a split in a folder, or download it from the Hub."""
    import datasets

    place = str(path.resolve()) if path.is_dir() else source.path
    try:
        with without_dataset_telemetry():
            builder = datasets.load_dataset_builder(
                place, source.subset, data_files=source.data_files, revision=source.revision
            )
        if builder.config.data_files is None:  # it fell back on its cache of tables, which lacks the files
            raise ConnectionError
        split = pick(source, [str(name) for name in builder.config.data_files], defaults)
        name, files = f"{source.path}[{split}]", [str(file) for file in builder.config.data_files[split]]
        logger.info("Reading the %s split of %s (files: %d).", split, source.path, len(files))
        whole_folder = path.is_dir() and source.data_files is None and source.subset is None
        unread = _warn_of_unread(path, chain(*builder.config.data_files.values())) if whole_folder else 0
        if all(map(_DATA_FILE.fullmatch, files)):
            downloads = map(Path, datasets.DownloadManager().download(files))
            names = [file if path.is_dir() else f"{source.path}/{Path(file).name}" for file in files]
            return Split(name, list(zip(names, downloads, strict=True)), unread)
        builder.download_and_prepare()
        return Split(name, [], unread, builder.as_dataset(split))
    except InputError:
        raise
    except Exception as error:  # `datasets` and its HTTP client share no base class
        if path.is_dir():
            raise InputError(f"cannot load {source.path} as a folder of data: {first_line(error)}") from error
        raise InputError(
            f"cannot load {source.path} as a Hub data set (no local file has that name): {_explain(error, source)}"
        ) from error


def _explain(error: BaseException | None, source: Source) -> str:
    """Return why a data set did not load, with the remedy. `datasets` wraps the cause, or keeps only its text."""
    from datasets.exceptions import DatasetNotFoundError
    from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RevisionNotFoundError

    causes: list[BaseException] = []
    while error is not None and len(causes) < 10:
        causes.append(error)
        error = error.__cause__ or error.__context__
    kinds, said = {kind for cause in causes for kind in type(cause).__mro__}, first_line(causes[0])
    if GatedRepoError in kinds or "is a gated dataset" in said:
        return f"it is gated. Ask for access on its page on the Hub, then {_LOG_IN}."
    if RevisionNotFoundError in kinds:
        return f"it has no branch, tag or commit {source.revision!r}. Correct the source's `revision`."
    if DatasetNotFoundError in kinds:
        return f"the Hub has no such data set. Check the name; for a private one, {_LOG_IN}."
    if kinds & {ConnectionError, LocalEntryNotFoundError} or "TransportError" in {kind.__name__ for kind in kinds}:
        return (
            "the Hub cannot be reached. Check the network and that HF_HUB_OFFLINE is not set, or fetch the data "
            f"elsewhere with `hf download {source.path} --repo-type dataset --local-dir D` and give that folder."
        )
    return said


def _warn_of_unread(folder: Path, claimed: Iterable[str]) -> int:
    """Warn of the folder's data files that are in no split, and return their number. `datasets` says nothing."""
    folder, known = folder.resolve(), {Path(file).resolve() for file in claimed}
    files = (file for file in folder.rglob("*") if _DATA_FILE.fullmatch(file.name) and file.resolve() not in known)
    names = sorted(name for file in files if not (name := str(file.relative_to(folder))).startswith("."))
    if names:
        logger.warning("In no split of %s, and not read: %s. A glob reads every file.", folder, brief(names))
    return len(names)
