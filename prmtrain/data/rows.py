"""The rows of a file, whatever holds them. Containers are told apart by content, and text tables also by name.

A row that cannot be parsed is passed on with its fault, so that the reader decides between stopping and skipping.
"""

import io
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from prmtrain.data.containers import cells, streams
from prmtrain.data.containers.base import FETCH_AGAIN, Row
from prmtrain.data.containers.json_text import json_rows
from prmtrain.data.containers.table import DELIMITERS, CellReader, table_rows
from prmtrain.errors import InputError, first_line
from prmtrain.runtime.files import LFS_POINTER

__all__ = ["Row", "file_rows", "peek"]

_PEEKED = 1000
_ARROW = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_NOT_TEXT = {
    rb"(?s)PK\x03\x04.*(\[Content_Types\]|xl/|opendocument)|\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV UTF-8",
    rb"(?s)PK\x03\x04|7z\xbc\xaf|.{257}ustar[\0 ]": "is an archive. Unpack it first",
    rb"\x80[\x02-\x05]": "is a pickle, which could run code and is never read. Save the data as JSONL or Parquet",
}
_NOT_DATA = {
    re.escape(LFS_POINTER): "is a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
    rb"(?i)\s*<(!doctype|!--|\?xml|html|head|body|meta|script|title|h1|error)\b": (
        "is an HTML or XML page, not the data. A download may have saved an error or a log-in page: "
        "fetch the file's raw address, or give the data set's Hub id"
    ),
    rb"(?i)\s*([45]\d\d:? [\w ]+|[\w ]*not found|invalid username or password|access to .* is restricted.*"
    rb'|\{"(error|message)": ?"[^"]*"\})\.?\s*\Z': (
        "holds a server's error message, not the data. Check the address and your access, and download it again"
    ),
}


def peek(rows: Iterator[Row]) -> tuple[dict[str, Any], Iterator[Row]]:
    """The fields of the first row that is an object, if one comes early, and all the rows again."""
    head = []
    for row in islice(rows, _PEEKED):
        head.append(row)
        if isinstance(row.fields, dict):
            return row.fields, chain(head, rows)
    return {}, chain(head, rows)


def file_rows(
    file: Path | streams.Pipe, name: str, reader_of: Callable[[str], CellReader] = lambda _: cells.any_value
) -> Iterator[Row]:
    """The rows of a file, which messages call `name`. `reader_of` says how each column of a text table is read."""
    packed = None
    try:
        with streams.opened(file) as stream:
            if kind := _arrow_kind(stream):
                from prmtrain.data.containers.arrow import arrow_rows

                yield from arrow_rows(stream, name, kind)
            else:
                packed = streams.unpacked(stream)
                yield from _text_rows(packed or stream, name, reader_of)
    except UnicodeError as error:
        raise InputError(f"{name} is not text, or is damaged or cut off ({error}). Save it as UTF-8.") from None
    except streams.UNPACKING_ERRORS as error:
        if packed is None or getattr(error, "errno", None):
            raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or first_line(error)}.") from error
        said = first_line(error)
        raise InputError(f"{name} is a damaged compressed file, or was cut off ({said}). {FETCH_AGAIN}.") from None


def _arrow_kind(stream: io.BufferedReader) -> str | None:
    return next((kind for magic, kind in _ARROW.items() if stream.peek().startswith(magic)), None)


def _text_rows(stream: io.BufferedReader, name: str, reader_of: Callable[[str], CellReader]) -> Iterator[Row]:
    if kind := _arrow_kind(stream):
        raise InputError(f"{name} is a compressed {kind} file. Unpack it first.")
    _refuse(stream.peek(), name, _NOT_TEXT)
    stream = streams.as_utf8(stream)
    _refuse(head := stream.peek(), name, _NOT_DATA)
    return table_rows(stream, name, reader_of) if _is_table(head, name) else json_rows(stream, name)


def _refuse(head: bytes, name: str, kinds: dict[bytes, str]) -> None:
    for pattern, advice in kinds.items():
        if re.match(pattern, head[:4096]):
            raise InputError(f"{name} {advice}.")


def _is_table(head: bytes, name: str) -> bool:
    """JSON lines may start with a bad row, so text that is not JSON is a table only if its name or its look says so."""
    first, second, *_ = [*head.strip().split(b"\n", 2), b""]
    if not first or first.startswith((b"{", b"[")) or re.search(r"\.jsonl?(\.\w+)?$", name.lower()):
        return False
    if re.search(r"\.[ct]sv(\.\w+)?$", name.lower()):
        return True
    return any(mark in first for mark in DELIMITERS.encode()) and b"{" not in (first[:1], second.lstrip()[:1])
