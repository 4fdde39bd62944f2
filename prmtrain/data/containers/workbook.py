"""A sheet of an Excel or OpenDocument workbook. Its cells become text, and are then read as a CSV file's are."""

import datetime
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook

from prmtrain.data.containers.base import FETCH_AGAIN, Row
from prmtrain.data.containers.table import Columns, Record, record_rows
from prmtrain.errors import InputError, first_line

_BROKEN = re.compile(rb'<c r="([A-Z]+)(\d+)"(?:[^>]* t="e"|(?:(?! t="str")[^>])*><f>[^<]*</f>(?:<v ?/>|<v></v>|</c>))')
_FULL_CELL = 32_767  # characters; Excel cuts off the rest


def workbook_rows(
    stream: IO[bytes], name: str, columns: Columns, pick: Callable[[Sequence[str]], str]
) -> Iterator[Row]:
    """Yield the rows of the sheet that `pick` chooses from those that name a known column, or else from all."""
    try:
        book = CalamineWorkbook.from_filelike(stream)
        sheets = {title: sheet for title in book.sheet_names if (sheet := book.get_sheet_by_name(title)).height}
    except CalamineError as error:
        raise InputError(f"{name} is a damaged or locked workbook ({first_line(error)}). {FETCH_AGAIN}.") from None
    if not sheets:
        return
    tables = [title for title, sheet in sheets.items() if _has_header(sheet.to_python(nrows=20), columns)]
    sheet = sheets[pick(tables or list(sheets))]
    grid: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for cells in grid[top + 1 : bottom + 1]:  # a cell that spans rows belongs to each
            cells[left : left + 1] = grid[top][left : left + 1]
    broken = _broken_cells(stream)
    records = (_record(number, cells, broken) for number, cells in enumerate(grid, 1))
    notes = ("other_sheets_not_read",) * (len(sheets) - 1)
    for row in record_rows((each for each in records if any(map(str.strip, each.cells))), name, columns, "row"):
        row.notes, notes = (*row.notes, *notes), ()
        yield row


def _has_header(head: list[list[Any]], columns: Columns) -> bool:
    return any(columns.is_known(str(cell)) for cells in head for cell in cells)


def _broken_cells(stream: IO[bytes]) -> set[tuple[int, int]]:
    """Return the row and place of each cell, in any sheet of an .xlsx file, whose formula failed or was never computed.

    calamine gives those as empty, and an empty first error would mean that there is none.
    """
    if not zipfile.is_zipfile(stream):
        return set()
    with zipfile.ZipFile(stream) as archive:
        sheets = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
        found = [each for sheet in sheets for each in _BROKEN.findall(sheet)]
    return {(int(row), reduce(lambda place, letter: place * 26 + letter - 64, column, 0) - 1) for column, row in found}


def _record(number: int, cells: list[Any], broken: set[tuple[int, int]]) -> Record:
    texts = [f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in cells]  # as Excel shows numbers
    faults = {}
    for place, cell in enumerate(cells):
        if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
            faults[place] = f"the spreadsheet made a date or time of the cell ({cell}). Type it again as text"
        elif cell == "" and (number, place) in broken:
            faults[place] = "the cell's formula has an error, or was never computed"
        elif len(texts[place]) == _FULL_CELL:
            faults[place] = f"the text was cut off at a cell's limit of {_FULL_CELL:,} characters. Use CSV or JSON"
    return Record(number, "\t".join(texts) + "\n", texts, faults)
