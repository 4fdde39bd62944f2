"""CSV and TSV. The first line names the columns, and a comma, a tab, a semicolon or a bar parts them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import IO, Any

from prmtrain.data.containers.base import CUT_OFF, MOST_LINES, MOST_ROW_BYTES, NOT_UTF8, TOO_LARGE, Gap, Row, too_large
from prmtrain.errors import InputError, brief

DELIMITERS = "\t,;|"
_STATED_DELIMITER = re.compile(r"sep=.\s*")  # Excel's line above the header

CellReader = Callable[[str], Any]


class _Lines:
    """A file's lines for `csv`. It keeps those of the current row, for its size and its text."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name, self._size = stream, name, 0
        self.start, self.held, self.ended = 1, list[str](), False
        self.crlf = False

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(MOST_ROW_BYTES + 1 - self._size):
            self._size += len(line)
            if self._size > MOST_ROW_BYTES or len(self.held) == MOST_LINES or too_large(line):
                raise InputError(f"{self._name}, line {self.start}: {TOO_LARGE}. Is a quotation mark not closed?")
            self.held.append(line.decode(errors="surrogateescape"))
            # What turned the rows' line ends into CRLF did the same to those inside a cell.
            yield self.held[-1].replace("\r\n", "\n") if self.crlf else self.held[-1]
        self.ended = True

    def take(self) -> tuple[int, str]:
        """The row's first line, and its text."""
        start, text = self.start, "".join(self.held)
        self.start, self.held, self._size = start + len(self.held), [], 0
        return start, text


def table_rows(stream: IO[bytes], name: str, reader_of: Callable[[str], CellReader]) -> Iterator[Row]:
    """`reader_of` gives the function that reads the cells of a column."""
    records = _records(_Lines(stream, name), name)
    if (first := next(records, None)) is None:
        return
    header = _header(first[2], f"{name}, line {first[0]}")
    readers = {column: reader_of(column) for column in header if column}
    # Joined files repeat the header.
    for item, (number, text, cells) in enumerate((record for record in records if record[2] != first[2]), 1):
        try:
            text.encode()
            yield Row(_fields(cells, header, readers, text), name, number, item=item)
        except (InputError, UnicodeEncodeError) as error:
            shown = text.rstrip("\r\n").encode(errors="surrogateescape").decode(errors="backslashreplace")
            fault = str(error) if isinstance(error, InputError) else NOT_UTF8
            yield Row(None, name, number, fault=fault, item=item, text=shown)


def _records(lines: _Lines, name: str) -> Iterator[tuple[int, str, list[str]]]:
    """The line, text and cells of each row that is not blank. After broken quoting, no row can be trusted."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_BYTES))
    source, gap = iter(lines), Gap(name)
    for first in source:
        if first.strip(f"{DELIMITERS} \r\n"):
            break
        gap.add(lines.take()[0], len(first))
    else:
        return
    lines.crlf = first.endswith("\r\n")
    if _STATED_DELIMITER.fullmatch(first):
        lines.take()
        first = next(source, "")
    try:
        for cells in csv.reader(chain([first], source), **_dialect(first, name)):
            number, text = lines.take()
            if any(cell.strip() for cell in cells):
                yield number, text, [cells[0].removeprefix("\ufeff"), *cells[1:]]
            else:
                gap.add(number, len(text))
    except csv.Error as error:
        fault = f"a quotation mark is not closed, or {CUT_OFF}"
        if not lines.ended:
            fault = f"not valid CSV ({str(error).partition(' - ')[0]}). Quote the cell, and double the quotes inside it"
        raise InputError(f"{name}, line {lines.start}: {fault}.") from None


def _dialect(header: str, name: str) -> dict[str, Any]:
    """From the header alone, since the commas of lists in the rows would mislead `csv.Sniffer`."""
    bare = '"'.join(header.split('"')[::2])
    delimiter = max(("\t" if ".tsv" in name.lower() else ",") + DELIMITERS, key=bare.count)
    spaced = bare.count(f"{delimiter} ") == bare.count(delimiter) > 0
    return {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}


def _header(cells: list[str], origin: str) -> list[str]:
    """The column that pandas writes first, of row numbers, has no name here."""
    header = [cell.strip() for cell in cells]
    if any("\udc80" <= letter <= "\udcff" for column in header for letter in column):
        raise InputError(f"{origin}: {NOT_UTF8}.")
    if repeated := [column for column, number in Counter(header).items() if column and number > 1]:
        raise InputError(
            f"{origin}: the column {brief(repeated[0])} is repeated. The first line must name the columns."
        )
    return header


def _fields(cells: list[str], header: list[str], readers: Mapping[str, CellReader], text: str) -> dict[str, Any]:
    if any(header[len(cells) :]) and not text.endswith("\n"):
        raise InputError(f"the row has {len(cells)} cells for {len(header)} columns: {CUT_OFF}")
    if any(header[len(cells) :]) or any(cell.strip() for cell in cells[len(header) :]):
        raise InputError(
            f"the row has {len(cells)} cells, but the first line names {len(header)}: {brief(header)}. "
            "Put the columns' names first, and quote each cell that holds the separator"
        )
    fields: dict[str, Any] = {}
    for place, (column, cell) in enumerate(zip(header, cells, strict=False)):
        if not column and place and cell.strip():
            raise InputError(f"column {place + 1} holds {brief(cell)}, but has no name in the first line")
        try:
            fields |= {column: readers[column](cell)} if column else {}
        except InputError as error:
            raise InputError(f"in the column {column!r}, {error}") from None
    return fields
