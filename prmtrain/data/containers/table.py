"""CSV and TSV. The first line names the columns, and a comma, a tab, a semicolon or a bar separates them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

from prmtrain.data.containers.base import CUT_OFF, MOST_ROW_CHARACTERS, NOT_UTF8, TOO_LARGE, Row, bad_row
from prmtrain.errors import InputError, brief, counted

DELIMITERS = "\t,;|"
_ABOVE_HEADER = re.compile(rf"[{DELIMITERS} \r\n]*|sep=.\s*")  # empty rows, and Excel's note of the separator
_NOT_DECODED = re.compile("[\udc80-\udcff]")  # what bytes that are not UTF-8 were decoded as

CellReader = Callable[[str], Any]


def table_rows(stream: IO[str], name: str, reader_of: Callable[[str], CellReader]) -> Iterator[Row]:
    """Yield the rows of a table. `reader_of(column)` returns the function that reads that column's cells."""
    records = _records(stream, name)
    number, text, names = next(records, (1, "", []))
    header = [cell.strip() for cell in names]
    if _NOT_DECODED.search(text):
        raise InputError(f"{name}, line {number}: {NOT_UTF8}.")
    if repeated := [column for column, times in Counter(header).items() if column and times > 1]:
        raise InputError(
            f"{name}, line {number}: the column {brief(repeated[0])} is repeated. The first line must name the columns."
        )
    readers = [reader_of(column) for column in header]
    # Files that were joined repeat the header.
    for item, (number, text, cells) in enumerate((record for record in records if record[2] != names), 1):
        try:
            yield Row(_fields(cells, header, readers, text), name, number, item=item)
        except InputError as error:
            yield bad_row(text, str(error), name, number, item)


def _records(stream: IO[str], name: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the line number, text and cells of each row that is not empty, starting with the header."""
    lines = iter(partial(stream.readline, MOST_ROW_CHARACTERS + 1), "")
    number, header = next((each for each in enumerate(lines, 1) if not _ABOVE_HEADER.fullmatch(each[1])), (1, ""))
    held: list[str] = []  # the lines of the current row

    def remembered() -> Iterator[str]:
        for line in chain([header], lines):
            if len(line) > MOST_ROW_CHARACTERS:
                raise InputError(f"{name}, line {number}: {TOO_LARGE}.")
            held.append(line)
            # Whatever turned the rows' line ends into CRLF did the same to those inside a cell.
            yield line.replace("\r\n", "\n") if header.endswith("\r\n") else line
        if held:
            raise InputError(f"{name}, line {number}: a quotation mark is not closed, or {CUT_OFF}.")

    reader = csv.reader(remembered(), strict=True, **_dialect(header, name))
    try:
        while (cells := _next_cells(reader)) is not None:
            if any(map(str.strip, cells)):
                yield number, "".join(held), [cells[0].removeprefix("\ufeff"), *cells[1:]]
            number += len(held)
            held.clear()
    except csv.Error as error:  # after broken quoting no row can be trusted, so it cannot be skipped
        cause = str(error).partition(" - ")[0]
        raise InputError(
            f"{name}, line {number}: not valid CSV ({cause}). Quote the cell, and double the quotes inside it."
        ) from None


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """Read one row under our limit on a cell's size. `csv` has one limit for the process, so it is then put back."""
    limit = csv.field_size_limit(MOST_ROW_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)


def _dialect(header: str, name: str) -> dict[str, Any]:
    """Return the options for `csv`. The delimiter is the one that the header has most often outside quotes.

    `csv.Sniffer` prefers any comma, so a list in a row, or a column's name such as `Score (a, b)`, misleads it.
    """
    unquoted = '"'.join(header.split('"')[::2])
    delimiter = max(("\t" if ".tsv" in name.lower() else ",") + DELIMITERS, key=unquoted.count)
    return {
        "delimiter": delimiter,
        "skipinitialspace": unquoted.count(f"{delimiter} ") == unquoted.count(delimiter) > 0,
    }


def _fields(cells: list[str], header: list[str], readers: list[CellReader], text: str) -> dict[str, Any]:
    """Return a row's values by column. A first column without a name is pandas' index, and is not read."""
    if not text.isascii() and _NOT_DECODED.search(text):
        raise InputError(NOT_UTF8)
    if any(header[len(cells) :]) and not text.endswith("\n"):
        raise InputError(f"the row has {counted(len(cells), 'cell')} for {len(header)} columns: {CUT_OFF}")
    if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
        raise InputError(
            f"the row has {counted(len(cells), 'cell')}, but the first line names {len(header)}: {brief(header)}. "
            "Put the columns' names first, and quote each cell that holds the separator"
        )
    fields = {}
    for place, (column, read, cell) in enumerate(zip(header, readers, cells, strict=False)):
        if column:
            try:
                fields[column] = read(cell)
            except InputError as error:
                raise InputError(f"in the column {column!r}, {error}") from None
        elif place and cell.strip():
            raise InputError(f"column {place + 1} holds {brief(cell)}, but has no name in the first line")
    return fields
