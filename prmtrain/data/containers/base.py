"""The row that every container yields, the limit on its size, and the messages that the containers share."""

from dataclasses import dataclass, replace
from typing import Any

MOST_ROW_CHARACTERS = 2**26  # so that a damaged text file cannot take all the memory

TOO_LARGE = f"the row is larger than the limit of {MOST_ROW_CHARACTERS >> 20} MiB"
NOT_UTF8 = "not UTF-8 text. Save the file as UTF-8"
FETCH_AGAIN = "Download or write it again"
CUT_OFF = f"the file ends in the middle of a row, so it was cut off. {FETCH_AGAIN}"


@dataclass(slots=True)
class Row:
    """One row of data, and where it was read.

    Attributes:
        fields: The row's values by name. A format always gets a dict.
        source: The name of the file or data set.
        number: The line or row at which it starts, from 1.
        unit: What `number` counts: "line" or "row".
        item: Its place in a JSON array or a CSV file, from 1, since there a row may take several lines.
        error: Why the row could not be parsed. Such a row has its `text`, and no `fields`.
        part: Which part of that line or row it is, if that holds several, such as "q1/0".
        notes: The names of the ledger's counts to raise for it, one for each thing that was changed or left out.
    """

    fields: Any
    source: str
    number: int
    unit: str = "line"
    item: int | None = None
    error: str | None = None
    text: Any = None
    part: str = ""
    notes: tuple[str, ...] = ()

    @property
    def origin(self) -> str:
        """The row's place, as messages name it."""
        item, part = f" (row {self.item})" if self.item else "", f", part {self.part}" if self.part else ""
        return f"{self.source}, {self.unit} {self.number}{item}{part}"

    @property
    def default_id(self) -> str:
        """The id of a row that has none, such as "train.jsonl:7". Stored outputs refer to it."""
        return f"{self.source.rpartition('/')[2]}:{self.item or self.number}{self.part and f'/{self.part}'}"

    def refused(self, error: str) -> "Row":
        """Return this row as a bad one. Its fields are kept as its `text`, for the rejects file."""
        return replace(self, fields=None, error=error, text=self.fields)


def bad_row(text: str, error: str, source: str, number: int, item: int | None = None) -> Row:
    """Return a row that could not be parsed. Bytes that were not UTF-8 appear in its text as escapes."""
    shown = text.rstrip("\r\n").encode(errors="surrogateescape").decode(errors="backslashreplace")
    return Row(None, source, number, error=error, item=item, text=shown)
