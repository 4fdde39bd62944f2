"""From the rows of one source to traces: their format, their field names and the scale of their labels."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from prmtrain.config.recipe import OnInvalid, PRM800KOptions
from prmtrain.data.fields import check_columns, kinds_of, renamed
from prmtrain.data.formats import READERS
from prmtrain.data.formats.base import Reader, is_outcome
from prmtrain.data.formats.detect import KNOWN_NAMES, Reading, detect
from prmtrain.data.labels import Scale
from prmtrain.data.rows import Row
from prmtrain.data.sources import Listing, Table
from prmtrain.errors import InputError
from prmtrain.types import Trace

logger = logging.getLogger(__name__)

_MOST_SHAPES = 1024


class Parser:
    """One for all the files of a source, since they share a scale. Each file has a format of its own."""

    def __init__(self, listing: Listing, options: PRM800KOptions, counts: Counter[str]) -> None:
        self._listing, self._options, self._counts = listing, options, counts
        self._readings: dict[tuple[Any, ...], Reading] = {}  # by a row's keys and the types of its values
        self._announced: set[str] = set()
        self._settled: tuple[Reading, Reader] | None = None  # by a file's first good row
        self._scale = Scale(listing, counts, self._given_labels)

    def traces(self, table: Table, on_invalid: OnInvalid) -> Iterator[Trace]:
        check_columns(self._listing.source, KNOWN_NAMES)
        with self._scale.deciding():
            for traces in table.parse(self._read, self._counts, on_invalid):
                yield from traces
        settled, self._settled = self._settled, None
        if settled:
            self._check_format(table, *settled)
            yield from settled[1].finish()

    def report(self) -> None:
        """Say how the labels were read, once all the files have been."""
        self._scale.report()

    def _read(self, row: Row) -> list[Trace]:
        reading = self._reading(row.fields)
        first, reader = self._settled or (reading, self._reader(reading.format))
        if reading.format != first.format:
            raise InputError(
                f"the row is in the {reading.format} format, but the rows before it are in the {first.format} format"
            )
        traces = reader.read(self._renamed(row, reading) if reading.renames else row)
        self._settled = first, reader
        return traces

    def _renamed(self, row: Row, reading: Reading) -> Row:
        """A `Correct` that holds no outcome is the data's own field, and passes through."""
        if reading.outcome is None or is_outcome(row.fields[reading.outcome]):
            return renamed(row, reading.renames)
        self._counts["correct_fields_passed_through_unread"] += 1
        return renamed(row, {key: name for key, name in reading.renames.items() if key != reading.outcome})

    def _check_format(self, table: Table, reading: Reading, reader: Reader) -> None:
        """A file that spells its fields as the format does is believed."""
        if self._listing.source.format is None and (doubt := reader.doubt()):
            if not {*reading.renames.values()}.isdisjoint(reader.fields):
                raise InputError(f"{table.name}: {doubt}.")
            logger.warning("%s: %s.", table.name, doubt)

    def _reader(self, name: str) -> Reader:
        return READERS[name](self._options, self._counts, self._scale, self._listing.source)

    def _reading(self, fields: dict[str, Any]) -> Reading:
        shape = (*fields, *map(type, fields.values()))
        if (reading := self._readings.get(shape)) is None:
            if len(self._readings) == _MOST_SHAPES:
                self._readings.clear()
            reading = self._readings[shape] = detect(kinds_of(fields), self._listing.source)
            note = ", ".join(f"{key!r} as {name!r}" for key, name in sorted(reading.renames.items()))
            if note and note not in self._announced:
                self._announced.add(note)
                logger.info("%s: reading %s, in the %s format.", self._listing.source.path, note, reading.format)
        return reading

    def _given_labels(self, row: Row) -> tuple[str, object] | None:
        return None if (key := self._reading(row.fields).labels) is None else (key, row.fields[key])
