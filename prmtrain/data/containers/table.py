"""CSV and TSV, and the rows of any table. A header names the columns, and a comma, tab, semicolon or bar parts them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from prmtrain.data.containers import backslashes
from prmtrain.data.containers.base import CUT_OFF, MOST_ROW_CHARACTERS, NOT_UTF8, TOO_LARGE, Row, bad_row
from prmtrain.data.containers.cells import any_value
from prmtrain.errors import InputError, brief, counted

DELIMITERS = "\t,;|"
_EMPTY = re.compile(rf"[{DELIMITERS} \r\n]*|sep=.\s*")  # or Excel's note of the separator
_NOT_DECODED = re.compile("[\udc80-\udcff]")  # what bytes that are not UTF-8 were decoded as
_MOST_TITLE_LINES = 20

CellReader = Callable[[str], Any]


class Columns(NamedTuple):
    """What a table must be told of its columns' names, since it has no types and may have a title."""

    reader_of: Callable[[str], CellReader] = lambda _: any_value
    is_known: Callable[[str], bool] = lambda _: False


class Record(NamedTuple):
    """A row's cells as text. `faults` says, by place, which of them a spreadsheet has spoilt."""

    number: int
    text: str
    cells: list[str]
    faults: Mapping[int, str] = {}


def table_rows(stream: IO[str], name: str, columns: Columns) -> Iterator[Row]:
    """Yield the rows of a CSV file."""
    lines = enumerate(iter(partial(stream.readline, MOST_ROW_CHARACTERS + 1), ""), 1)
    head = list(islice(lines, _MOST_TITLE_LINES))
    while head and all(_EMPTY.fullmatch(line) for _, line in head):
        head = list(islice(lines, _MOST_TITLE_LINES))
    if filled := [(number, line) for number, line in head if not _EMPTY.fullmatch(line)]:
        # A title need not be valid CSV, so the header is found before the file is parsed.
        ends = (place for place, (_, line) in enumerate(filled, 1) if line.count('"') % 2)  # then a cell goes on
        starts = (line[:10_000].replace('"', "") for _, line in filled[: next(ends, None)])
        titles = _titles([re.split(f"[{DELIMITERS}]", line) for line in starts], columns)
        number, header = filled[titles]
        rest = (line for at, line in chain(head, lines) if at > number)
        yield from record_rows(_records(header, rest, number, name), name, columns, "line", titles)


def record_rows(
    records: Iterator[Record], name: str, columns: Columns, unit: str, titles: int | None = None
) -> Iterator[Row]:
    """Yield a table's rows. If `titles` is given, that many lines were passed over, and the header comes first."""
    head = list(islice(records, 1 if titles is not None else _MOST_TITLE_LINES))
    if titles is None:
        del head[: (titles := _titles([record.cells for record in head], columns))]
    if not head:
        return
    number, text, names, _ = head[0]
    header = [cell.strip() for cell in names]
    if _NOT_DECODED.search(text):
        raise InputError(f"{name}, {unit} {number}: {NOT_UTF8}.")
    if repeated := [column for column, times in Counter(header).items() if column and times > 1]:
        raise InputError(
            f"{name}, {unit} {number}: the column {brief(repeated[0])} is repeated. That {unit} must name the columns."
        )
    readers, notes = [columns.reader_of(column) for column in header], ("title_lines_ignored",) * titles
    # Files that were joined repeat the header.
    for item, record in enumerate((each for each in chain(head, records) if each.cells != names), 1):
        place = item if unit == "line" else None
        try:
            fields, restored = _fields(record, header, readers, columns)
            row = Row(fields, name, record.number, unit, place)
        except InputError as error:
            row, restored = bad_row(record.text, str(error), name, record.number, place), 0
        row.unit, row.notes, notes = unit, (*notes, *(backslashes.RESTORED,) * restored), ()
        yield row


def _titles(head: Sequence[Sequence[str]], columns: Columns) -> int:
    """Return how many of a table's first lines stand above its header.

    That is the first line with two known names, or else with one, or else with two cells.
    """
    filled = [[cell.strip() for cell in cells if cell.strip()] for cells in head]
    known = [min(len({*filter(columns.is_known, cells)}), 2) for cells in filled]
    if any(known) and (len(filled[best := known.index(max(known))]) > len(filled[0]) or max(known) > 1):
        return best
    return 0 if any(known[:1]) else next((place for place, cells in enumerate(filled) if len(cells) > 1), 0)


def _records(header: str, lines: Iterator[str], number: int, name: str) -> Iterator[Record]:
    """Yield each row that is not empty, starting with the header, which is at line `number`."""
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
                yield Record(number, "".join(held), [cells[0].removeprefix("\ufeff"), *cells[1:]])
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


def _fields(
    record: Record, header: list[str], readers: list[CellReader], columns: Columns
) -> tuple[dict[str, Any], int]:
    """Return a row's values by column, and how many backslashes were restored in them.

    A first column without a name is pandas' index, and is not read.
    """
    _, text, cells, faults = record
    if not text.isascii() and _NOT_DECODED.search(text):
        raise InputError(NOT_UTF8)
    if any(header[len(cells) :]) and not text.endswith("\n"):
        raise InputError(f"the row has {counted(len(cells), 'cell')} for {len(header)} columns: {CUT_OFF}")
    if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
        likely = ", such as a list or a number with a decimal comma" if re.search(r"\d,\d", text) else ""
        raise InputError(
            f"the row has {counted(len(cells), 'cell')}, but the header names {len(header)}: {brief(header)}. "
            f"Quote each cell that holds the separator{likely}"
        )
    fields, total = {}, 0
    for place, (column, read, cell) in enumerate(zip(header, readers, cells, strict=False)):
        if column:
            try:
                if place in faults and columns.is_known(column):
                    raise InputError(faults[place])
                value = read(cell)
            except InputError as error:
                raise InputError(f"in the column {column!r}, {error}") from None
            fields[column], restored = backslashes.restored(value, cell) if type(value) in (list, dict) else (value, 0)
            total += restored
        elif place and cell.strip():
            raise InputError(f"column {place + 1} holds {brief(cell)}, but has no name in the header")
    return fields, total
