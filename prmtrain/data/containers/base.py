"""A row, and the limits that keep a damaged or hostile file from taking all the memory or time there is."""

from dataclasses import dataclass
from typing import Any

from prmtrain.errors import InputError

MOST_ROW_BYTES = 2**26
MOST_VALUES = 5 * 10**6  # in a row; an empty list takes twenty times its bytes in memory
MOST_DEPTH = 200  # jiter's own limit, so the fast path checks it for nothing
MOST_LINES = 10**6  # blank ones between rows, or in one row of a table

TOO_LARGE = f"the row is larger than the limit of {MOST_ROW_BYTES >> 20} MiB or {MOST_VALUES:,} values"
TOO_DEEP = f"nested too deeply; the limit is {MOST_DEPTH} levels"
NOT_UTF8 = "not UTF-8 text. Save the file as UTF-8"
FETCH_AGAIN = "Download or write it again"
CUT_OFF = f"the file ends in the middle of a row, so it was cut off. {FETCH_AGAIN}"


@dataclass(frozen=True, slots=True)
class Row:
    """A row that cannot be parsed has its `fault` and its `text` in place of `fields`."""

    fields: Any
    source: str
    number: int  # from 1
    unit: str = "line"
    fault: str | None = None
    item: int | None = None  # the place in a JSON array or a table, from 1, since its rows are not its lines
    text: str | None = None

    @property
    def origin(self) -> str:
        return f"{self.source}, {self.unit} {self.number}" + (f" (row {self.item})" if self.item else "")

    @property
    def default_id(self) -> str:
        return f"{self.source.rpartition('/')[2]}:{self.item or self.number}"


class Gap:
    """Counts a run of blank lines, which a small compressed file can make endless."""

    def __init__(self, name: str) -> None:
        self._name, self._next, self._lines, self._size = name, 0, 0, 0

    def add(self, number: int, size: int, lines: int = 1) -> None:
        if number != self._next:
            self._lines = self._size = 0
        self._next, self._lines, self._size = number + lines, self._lines + lines, self._size + size
        if self._lines > MOST_LINES or self._size > MOST_ROW_BYTES:
            raise InputError(
                f"{self._name}, line {number}: more blank space than the limit of {MOST_LINES:,} lines or "
                f"{MOST_ROW_BYTES >> 20} MiB between rows."
            )


def too_large(text: str | bytes) -> bool:
    """Judged before parsing, so each comma, colon and opening square bracket counts as a value, even in a string."""
    if not MOST_VALUES < len(text) <= MOST_ROW_BYTES:
        return len(text) > MOST_ROW_BYTES
    return (sum(map(text.count, ",:[")) if isinstance(text, str) else sum(map(text.count, b",:["))) > MOST_VALUES


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        holders = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        if not (level := [member for holder in holders for member in holder]):
            return False
    return True
