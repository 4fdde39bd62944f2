"""From a file to its rows: decompress it, decode it, and choose the container by what it holds.

A row that cannot be parsed is yielded with its error, so that the caller decides between stopping and skipping.
"""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from xopen import xopen

from prmtrain.data.containers.base import FETCH_AGAIN, Row
from prmtrain.data.containers.json_text import json_rows
from prmtrain.data.containers.table import DELIMITERS, Columns, table_rows
from prmtrain.errors import InputError, first_line
from prmtrain.runtime.files import LFS_POINTER
from prmtrain.runtime.text import as_text

__all__ = ["Row", "file_rows", "peek"]

_PEEKED_ROWS = 1000
_PEEKED_BYTES = 2**16
_ARROW = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_PZSTD = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # zstd that starts with a skippable frame, which xopen does not know
_WORKBOOK = re.compile(rb"(?s)PK\x03\x04.*(\[Content_Types\]|xl/|docProps/|opendocument)|\xd0\xcf\x11\xe0")
# How files start that are given by mistake, and what to do about each.
_NOT_DATA = {
    rb"(?s)PK\x03\x04|7z\xbc\xaf|.{257}ustar[\0 ]": "is an archive. Unpack it first",
    rb"\x80[\x02-\x05]": "is a pickle, which could run code and is never read. Save the data as JSONL or Parquet",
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

_Pick = Callable[[Sequence[str]], str]


def peek(rows: Iterator[Row]) -> tuple[dict[str, Any], Iterator[Row]]:
    """Return the fields of the first good row, or `{}` if none comes early, and an iterator over all the rows."""
    head = []
    for row in islice(rows, _PEEKED_ROWS):
        head.append(row)
        if isinstance(row.fields, dict):
            return row.fields, chain(head, rows)
    return {}, chain(head, rows)


def file_rows(file: Path, name: str, columns: Columns | None = None, pick_sheet: _Pick = min) -> Iterator[Row]:
    """Yield the rows of a file, which messages call `name`. The last arguments are for tables and workbooks."""
    is_compressed = False
    try:
        # A stream made from the descriptor has no name, so xopen goes by the content and not by the suffix.
        with file.open("rb") as named:
            stored: Any = io.BufferedReader(io.FileIO(named.fileno(), closefd=False), _PEEKED_BYTES)
            unpacked: Any = xopen(stored, "rb", threads=0, format="zst" if _PZSTD.match(stored.peek()) else None)
            is_compressed = unpacked is not stored
            with io.BufferedReader(unpacked, _PEEKED_BYTES) if is_compressed else stored as stream:
                yield from _stream_rows(stream, name, columns or Columns(), pick_sheet, is_compressed)
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(f"{name} is not text, or is damaged or cut off ({error}). Save it as UTF-8.") from None
    except Exception as error:  # the decompressors' errors share no base class
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"cannot read {name}: {error.strerror}.") from error
        if not is_compressed:
            raise
        cause = first_line(error)
        raise InputError(f"{name} is a damaged compressed file, or was cut off ({cause}). {FETCH_AGAIN}.") from None


def _stream_rows(
    stream: io.BufferedReader, name: str, columns: Columns, pick_sheet: _Pick, is_compressed: bool
) -> Iterator[Row]:
    start = stream.peek()
    if kind := next((kind for magic, kind in _ARROW.items() if start.startswith(magic)), None):
        if is_compressed:
            raise InputError(f"{name} is a compressed {kind} file. Unpack it first.")
        from prmtrain.data.containers.arrow import arrow_rows

        return arrow_rows(stream, name, kind)
    if _WORKBOOK.match(start[:4096]):
        from prmtrain.data.containers.workbook import workbook_rows

        return workbook_rows(io.BytesIO(stream.read()), name, columns, pick_sheet)
    text = as_text(stream, "surrogateescape")  # so that a byte which is not UTF-8 spoils only its own row
    head = start.decode(text.encoding, "replace")
    for pattern, advice in _NOT_DATA.items():
        if re.match(pattern, start[:4096]) or re.match(pattern, head[:4096].encode()):
            raise InputError(f"{name} {advice}.")
    if not re.match(r"[^\r\n]*+\r++(?!\n)", head):  # unless CR ends the first line, a CR in a cell is part of its text
        text.reconfigure(newline="\n")
    return table_rows(text, name, columns) if _is_table(head, name) else json_rows(text, name)


def _is_table(head: str, name: str) -> bool:
    """Tell CSV from JSON. JSON lines may start with a bad row, so a table needs its suffix or a separator to show."""
    first, second, *_ = [*re.split(r"\r*\n|\r", head.strip(), maxsplit=2), ""]
    if not first or first.startswith(("{", "[")) or re.search(r"\.jsonl?(\.\w+)?$", name.lower()):
        return False
    if re.search(r"\.[ct]sv(\.\w+)?$", name.lower()):
        return True
    return any(mark in first + second for mark in DELIMITERS) and not second.lstrip().startswith("{")
