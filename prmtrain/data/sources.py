"""What a source's path names: a file, a glob, standard input, the demonstration data, or a data set."""

import glob
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from prmtrain.config.recipe import Source
from prmtrain.data import arithmetic, splits
from prmtrain.data.containers import cells
from prmtrain.data.containers.streams import Pipe
from prmtrain.data.containers.table import CellReader
from prmtrain.data.fields import PROBLEMS, SOLUTIONS, STEPS, fold
from prmtrain.data.rows import Row, file_rows
from prmtrain.errors import InputError, brief, reject, suggest
from prmtrain.files import user_path
from prmtrain.types import Trace

T = TypeVar("T")

STANDARD_INPUT = "-"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_SUFFIXES = {*splits.SUFFIXES, *splits.PACKED_SUFFIXES, ".txt"}
_TEXT_COLUMNS = {*PROBLEMS, *SOLUTIONS, *STEPS, "pred", "gt", "target", "ground_truth", "text", "process", "domain"}
_TEXT_COLUMN = re.compile(r"(?!is_|has_)(\w+_)?(answer|problem|question|response|solution)")
_piped = lru_cache(maxsize=1)(Pipe)  # a recipe may name standard input twice


@dataclass(frozen=True)
class Table:
    """Each call of `rows` starts from the first row."""

    name: str
    rows: Callable[[], Iterator[Row]]
    file: Path | None = None

    def parse(self, parse: Callable[[Row], T], counts: Counter[str], on_invalid: str) -> Iterator[T]:
        """Every row becomes a value, an error, or a count and a reject. `parse` raises InputError with the cause."""
        row = None
        for row in self.rows():
            counts["rows_read"] += 1
            try:
                if row.fault is not None or not isinstance(row.fields, dict):
                    raise InputError(row.fault or f"a row must be an object, not {brief(row.fields)}")
                parsed = parse(row)
            except InputError as error:
                message = f"{row.origin}: {str(error).removesuffix('.')}."
                reject(message, on_invalid, row.fields if row.fault is None else row.text)
                counts["invalid_rows_skipped"] += 1
            else:
                yield parsed
        if row is None:
            reject(
                f"{self.name} is empty: it has no rows. Check the download or the command that wrote it.", on_invalid
            )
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
    return Listing(source, _tables(source, default_splits, counts), counts)


def _tables(source: Source, default_splits: Sequence[str], counts: Counter[str]) -> list[Table]:
    path = user_path(source.path)
    if source.path == arithmetic.NAME:
        split = splits.pick(source, list(arithmetic.PROBLEMS_PER_SPLIT), default_splits)
        return [Table(source.path, lambda: _numbered(map(Trace.to_dict, arithmetic.generate(split)), source.path))]
    if (saved := splits.saved_files(source, path, default_splits)) is not None:
        return [_file_table(file, str(file), source) for file in saved]
    if path.is_dir() or (not path.exists() and _HUB_ID.fullmatch(source.path) and path.suffix not in _FILE_SUFFIXES):
        return _split_tables(splits.load(source, path, default_splits, counts), source)
    for key in ("split", "subset", "data_files", "revision"):
        if getattr(source, key) is not None:
            raise InputError(f"{source.path} is a file, so it has no {key}; that is for Hub data sets and folders.")
    if source.path == STANDARD_INPUT:
        return [_pipe_table(_standard_input, "stdin", source)]
    return [
        _file_table(file, str(file), source)
        if file.is_file()
        else _pipe_table(partial(_open_pipe, file), str(file), source)
        for file in _files(path)
    ]


def _split_tables(split: splits.Split, source: Source) -> list[Table]:
    if split.rows is not None:
        return [Table(split.name, partial(_numbered, split.rows, split.name))]
    tables = [_file_table(file, name, source) for name, file in split.files]
    if all(name.endswith((".json", ".jsonl", ".parquet")) for name, _ in split.files):
        return tables

    def rows() -> Iterator[Row]:  # numbered through the split, which is where such rows have always had their ids from
        joined = enumerate(chain.from_iterable(table.rows() for table in tables), 1)
        return (replace(row, source=split.name, number=number, unit="row", item=None) for number, row in joined)

    return [Table(split.name, rows)]


def _file_table(file: Path, name: str, source: Source) -> Table:
    return Table(name, partial(file_rows, file, name, partial(_cell_reader, source)), file)


def _pipe_table(opener: Callable[[], Pipe], name: str, source: Source) -> Table:
    pipe = cache(opener)  # opening a named pipe waits for its writer
    return Table(name, lambda: file_rows(pipe(), name, partial(_cell_reader, source)))


def _open_pipe(file: Path) -> Pipe:
    try:
        return Pipe(file.open("rb"), owned=True)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from error


def _standard_input() -> Pipe:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("the processes of a launch cannot share standard input. Save the data in a file.")
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("`-` reads standard input, but nothing is piped into it.")
    return _piped(sys.stdin.buffer)


def _cell_reader(source: Source, column: str) -> CellReader:
    """A text table has no types, so the column's name says whether `42` is a number."""
    stated = (name for name, given in (source.columns or {}).items() if fold(given) == fold(column))
    if (name := next(stated, fold(column))) == "id":
        return cells.id_value
    return cells.text_value if name in _TEXT_COLUMNS or _TEXT_COLUMN.fullmatch(name) else cells.any_value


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
