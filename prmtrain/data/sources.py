"""What a source's path names: a file, a glob, the demonstration data, or a data set on the Hub or laid out as one."""

import glob
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from prmtrain.config.recipe import Source
from prmtrain.data import arithmetic
from prmtrain.data.rows import Row, file_rows
from prmtrain.errors import InputError, brief, first_line, reject, suggest
from prmtrain.files import user_path
from prmtrain.types import Trace

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet", ".csv", ".tsv", ".txt", ".gz", ".zst"}
_READ_DIRECTLY = (".json", ".jsonl", ".parquet")


@dataclass(frozen=True)
class Table:
    name: str
    rows: Callable[[], Iterator[Row]]
    file: Path | None = None

    def parse(self, parse: Callable[[Row], Any], counts: Counter[str], on_invalid: str) -> Iterator[Any]:
        row = None
        for row in self.rows():
            counts["rows_read"] += 1
            try:
                if row.fault is not None or not isinstance(row.fields, dict):
                    raise InputError(row.fault or f"a row must be an object, not {brief(row.fields)}")
                parsed = parse(row)
            except InputError as error:
                reject(f"{row.origin}: {str(error).removesuffix('.')}.", on_invalid)
                counts["invalid_rows_skipped"] += 1
            else:
                yield parsed
        if row is None:
            reject(f"{self.name} is empty.", on_invalid)
            counts["empty_files_skipped"] += 1


@dataclass(frozen=True)
class Listing:
    """A source's files, found and downloaded but not yet read."""

    source: Source
    tables: list[Table]
    counts: Counter[str]


def list_source(source: Source, default_splits: Sequence[str] = ("train",)) -> Listing:
    """Without `source.split`, the first default that exists is listed."""
    counts: Counter[str] = Counter()
    return Listing(source, list(_tables(source, default_splits, counts)), counts)


def _tables(source: Source, default_splits: Sequence[str], counts: Counter[str]) -> Iterator[Table]:
    path = user_path(source.path)
    if source.path == arithmetic.NAME:
        split = _pick_split(source, list(arithmetic.PROBLEMS_PER_SPLIT), default_splits)
        yield Table(source.path, lambda: _numbered(map(Trace.to_dict, arithmetic.generate(split)), source.path))
    elif path.is_dir() or (not path.exists() and _HUB_ID.fullmatch(source.path) and path.suffix not in _FILE_SUFFIXES):
        yield from _dataset_tables(source, path, default_splits, counts)
    else:
        for key in ("split", "subset", "data_files", "revision"):
            if getattr(source, key) is not None:
                raise InputError(f"{source.path} is a file, so it has no {key}; that is for Hub data sets and folders.")
        yield from (_file_table(file, str(file)) for file in _files(path))


def _file_table(file: Path, name: str) -> Table:
    return Table(name, partial(file_rows, file, name), file)


def _numbered(rows: Iterable[dict[str, Any]], name: str) -> Iterator[Row]:
    return (Row(fields, name, number, "row") for number, fields in enumerate(rows, 1))


def _files(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 - the pattern may be absolute
    if files := [match for match in matches if match.is_file()]:
        return files
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(f"{path}: no such file.{suggest(path.name, neighbours)}")


def _dataset_tables(source: Source, path: Path, default_splits: Sequence[str], counts: Counter[str]) -> list[Table]:
    from unittest.mock import patch

    import datasets

    try:
        # By default `datasets` also pings a download counter and asks the Hub's viewer for a schema.
        with patch.multiple(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False, USE_PARQUET_EXPORT=False):
            builder = datasets.load_dataset_builder(
                str(path.resolve()) if path.is_dir() else source.path,
                source.subset,
                data_files=source.data_files,
                revision=source.revision,
            )
        split = _pick_split(source, [str(name) for name in builder.config.data_files], default_splits)
        files = [str(file) for file in builder.config.data_files[split]]
        logger.info("Reading the %s split of %s (files: %d).", split, source.path, len(files))
        if path.is_dir() and source.data_files is None and source.subset is None:
            counts["files_dropped_as_in_no_split"] += _unclaimed(path, chain(*builder.config.data_files.values()))
        if all(file.endswith(_READ_DIRECTLY) for file in files):
            # Arrow would force one type on a field: PRM800K mixes nulls and objects, our labels booleans and text.
            downloads = datasets.DownloadManager().download(files)
            names = [file if path.is_dir() else f"{source.path}/{Path(file).name}" for file in files]
            return [_file_table(Path(local), name) for name, local in zip(names, downloads, strict=True)]
        builder.download_and_prepare()
        name = f"{source.path}[{split}]"
        return [Table(name, partial(_numbered, builder.as_dataset(split), name))]
    except InputError:
        raise
    except Exception as error:  # `datasets` and its HTTP client share no base class
        what = "a folder of data" if path.is_dir() else "a Hub data set (no local file has that name)"
        raise InputError(f"cannot load {source.path} as {what}: {first_line(error)}") from error


def _unclaimed(folder: Path, claimed: Iterable[str]) -> int:
    """`datasets` passes over files whose name or type does not match the rest; the user may not expect that."""
    folder, known = folder.resolve(), {Path(file).resolve() for file in claimed}
    files = (file for file in folder.rglob("*") if file.suffix in _READ_DIRECTLY and file.resolve() not in known)
    names = sorted(name for file in files if not (name := str(file.relative_to(folder))).startswith("."))
    if names:
        logger.warning("In no split of %s, and not read: %s. A glob reads every file.", folder, brief(names))
    return len(names)


def _pick_split(source: Source, splits: Sequence[str], defaults: Sequence[str]) -> str:
    if source.split is None:
        wanted = splits if len(splits) == 1 else defaults
        if found := next((split for split in wanted if split in splits), None):
            return found
        raise InputError(f"{source.path} has the splits {', '.join(splits)}. Choose one with `split` or --split.")
    if source.split not in splits:
        raise InputError(f"{source.path} has no split {source.split!r}; it has {', '.join(splits)}.")
    return source.split
