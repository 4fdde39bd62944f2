"""Rows out of JSON, JSONL and Parquet files, told apart by content. Each row knows where it came from.

JSONL and Parquet are streamed; a JSON array is held in memory. A row that cannot be parsed is passed on with its
fault, so that the reader decides between stopping and skipping.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import jiter

from prmtrain.errors import InputError, first_line
from prmtrain.files import LFS_POINTER

_SPACE = re.compile(r"\s*")
_NOT_DATA = {
    LFS_POINTER: "is a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
    b"\x1f\x8b": "is compressed. Unpack it first",
    b"\x28\xb5\x2f\xfd": "is compressed. Unpack it first",
    b"PK\x03\x04": "is compressed. Unpack it first",
    codecs.BOM_UTF16_LE: "is UTF-16. Save it as UTF-8",
    codecs.BOM_UTF16_BE: "is UTF-16. Save it as UTF-8",
}


@dataclass(frozen=True, slots=True)
class Row:
    fields: Any
    source: str
    number: int  # from 1
    unit: str = "line"
    fault: str | None = None
    item: int | None = None  # the place in a JSON array, from 1, since its rows may share a line

    @property
    def origin(self) -> str:
        return f"{self.source}, {self.unit} {self.number}" + (f" (row {self.item})" if self.item else "")

    @property
    def default_id(self) -> str:
        return f"{self.source.rpartition('/')[2]}:{self.item or self.number}"


def peek(rows: Iterator[Row]) -> tuple[dict[str, Any], Iterator[Row]]:
    """The fields of the first row that is an object, if any is, and all the rows again."""
    head = []
    for row in rows:
        head.append(row)
        if isinstance(row.fields, dict):
            return row.fields, chain(head, rows)
    return {}, iter(head)


def file_rows(path: Path, name: str) -> Iterator[Row]:
    """The rows of the file at `path`, which messages call `name`."""
    try:
        with path.open("rb") as stream:
            head = stream.peek(64)
            for magic, advice in _NOT_DATA.items():
                if head.startswith(magic):
                    raise InputError(f"{name} {advice}.")
            yield from _parquet_rows(path, name) if head.startswith(b"PAR1") else _json_rows(stream, name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or first_line(error)}.") from error


def _json_rows(stream: Iterable[bytes], name: str) -> Iterator[Row]:
    lines = ((number, line.removeprefix(codecs.BOM_UTF8)) for number, line in enumerate(stream, 1))
    for number, line in lines:
        if line.lstrip().startswith(b"[") or line.rstrip().endswith((b"{", b"[", b",")):
            yield from _document_rows(b"\n" * (number - 1) + line + b"".join(rest for _, rest in lines), name)
        elif line.strip():
            yield from (
                _line_row(text, name, at) for at, text in chain([(number, line)], lines) if text and not text.isspace()
            )


def _line_row(line: bytes, name: str, number: int) -> Row:
    with suppress(ValueError):  # several times faster than `json`, which has the last word on any line that it refuses
        return Row(jiter.from_json(line, cache_mode="keys", catch_duplicate_keys=True), name, number)
    try:
        return Row(json.loads(line.decode().rstrip(), object_pairs_hook=_unique_fields), name, number)
    except (ValueError, RecursionError) as error:
        return Row(None, name, number, fault=_json_fault(error))


def _document_rows(data: bytes, name: str) -> Iterator[Row]:
    """The items of a JSON array, or indented objects one after another. Broken syntax cannot be skipped."""
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: {_json_fault(error)}.") from None
    decoder = json.JSONDecoder(object_pairs_hook=_unique_fields)
    at = _skip_space(text, 0)
    in_array = text.startswith("[", at)
    at, line, counted, item = _skip_space(text, at + in_array), 1, 0, 0
    try:
        while not text.startswith("]", at) if in_array else at < len(text):
            if in_array and item:
                if not text.startswith(",", at):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
                at = _skip_space(text, at + 1)
            line, counted, item = line + text.count("\n", counted, at), at, item + 1
            fields, end = decoder.raw_decode(text, at)
            yield Row(fields, name, line, item=item)
            at = _skip_space(text, end)
        if in_array and (at := _skip_space(text, at + 1)) < len(text):
            raise json.JSONDecodeError("Text follows the array", text, at)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}, line {getattr(error, 'lineno', line)}: {_json_fault(error)}.") from None


def _skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    assert match is not None
    return match.end()


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field {max(fields, key=names.count)!r} is repeated")
    return fields


def _json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    if isinstance(error, UnicodeDecodeError):
        return "not UTF-8 text"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _parquet_rows(path: Path, name: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(1024))
            yield from (Row(fields, name, number, "row") for number, fields in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} is a damaged Parquet file: {first_line(error)}") from None
