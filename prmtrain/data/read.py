"""Rows to traces: the first of the five files that take a row to the loss. The next is `data/pipeline.py`.

A row is one record of the user's data. A trace is a problem, its steps and their labels (`types.py`). The ledger
(`ledger.py`) records whatever is counted or left out. `docs/architecture.md` follows two rows all the way.

A source is listed as tables (`sources.py`), and a table yields rows (`rows.py`). Here each row is matched to a format
(`detect.py`), which turns it into traces (`formats/`). Every row ends as traces, as an error or as a ledger entry.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from prmtrain.config.recipe import DataSection, OnInvalid, PRM800KOptions, ZeroMeans
from prmtrain.config.registry import FORMATS
from prmtrain.config.section import validate
from prmtrain.data.detect import Match, detect, known_fields
from prmtrain.data.fields import check_columns, renamed
from prmtrain.data.formats.base import Format, is_outcome
from prmtrain.data.formats.prm800k import RawFormat
from prmtrain.data.in_memory import as_sources
from prmtrain.data.labels import LabelScale
from prmtrain.data.ledger import Ledger
from prmtrain.data.rows import Row
from prmtrain.data.sources import Listing, Table, list_source
from prmtrain.errors import InputError, brief
from prmtrain.types import Trace

logger = logging.getLogger(__name__)

T = TypeVar("T")


def read_traces(
    path: str | os.PathLike[str] | Iterable[Any],
    *,
    format: str | None = None,
    split: str | None = None,
    on_invalid: OnInvalid = "error",
    columns: Mapping[str, str] | None = None,
    step_separator: str | None = None,
    zero_means: ZeroMeans | None = None,
) -> list[Trace]:
    """Read a file, a glob, a Hub data set or rows in memory. Whatever is left out is counted and logged.

    Args:
        path: Where the data is; or a `datasets.Dataset`, a DataFrame or an iterable of rows.
        format: The name of the rows' format. By default it is detected from their fields.
        split: The split of a data set.
        on_invalid: "error" raises `InputError` at a bad row; "skip" logs it and goes on.
        columns: From our field names to the data's, such as `{"problem": "body"}`.
        step_separator: What separates the steps of a solution that is one string.
        zero_means: Whether the label 0 is "wrong" or "neutral". By default it is neutral if any label is -1.
    """
    keys = {"format": format, "split": split, "columns": columns, "step_separator": step_separator}
    keys = {key: value for key, value in (keys | {"zero_means": zero_means}).items() if value is not None}
    sources = as_sources({"path" if isinstance(path, str | os.PathLike) else "rows": path, **keys}, "read_traces")
    ledger = Ledger(validate(DataSection, {"on_invalid": on_invalid}, "read_traces").on_invalid)
    traces = list(read_source(list_source(sources[0]), ledger))
    logger.log(logging.WARNING if ledger.has_dropped else logging.INFO, "%s: %s", sources[0].path, ledger.describe())
    return traces


def read_source(listing: Listing, ledger: Ledger, options: PRM800KOptions | None = None) -> Iterator[Trace]:
    """Yield the traces of all of a source's tables, one at a time. A source that gives none is an error."""
    parser, found = Parser(listing, ledger, options), False
    for table in listing.open(ledger):
        for trace in parser.traces(table):
            found = True
            yield trace
    if not found:
        raise InputError(f"{listing.source.path} gave no traces ({ledger.describe()}).")
    parser.report()


def each_row(table: Table, parse: Callable[[Row], T], ledger: Ledger) -> Iterator[T]:
    """Yield `parse(row)` for each good row, and reject the others.

    `parse` raises `InputError` with the cause alone. The file and line are added here.
    """
    row = None
    for row in table.rows():
        ledger.count("rows_read")
        try:
            if row.error is not None or not isinstance(row.fields, dict):
                raise InputError(row.error or f"a row must be an object, not {brief(row.fields)}")
            parsed = parse(row)
        except InputError as error:
            reason = f"{row.origin}: {str(error).removesuffix('.')}."
            ledger.reject("invalid_rows_skipped", reason, row.fields if row.error is None else row.text)
        except Exception as error:  # such as a mistake in a user's own format
            error.add_note(f"It happened at {row.origin}.")
            raise
        else:
            yield parsed
    if row is None:
        advice = " Check the download or the command that wrote it." if table.file else ""
        ledger.reject("empty_files_skipped", f"{table.name} is empty: it has no rows.{advice}")


class Parser:
    """Turns the tables of one source into traces.

    The first good row of a table fixes that table's format. What the label 0 means is decided once for the source.
    `advice` ends the message for a row in no known format.
    """

    def __init__(self, listing: Listing, ledger: Ledger, options: PRM800KOptions | None = None, advice: str = ""):
        self._source, self._ledger, self._options, self._advice = listing.source, ledger, options, advice
        self._scale = LabelScale(listing, ledger, self._labels_of)
        self._detect_once = lru_cache(maxsize=1024)(self._detect)
        self._announced: set[str] = set()
        self._current: tuple[Match, Format] | None = None  # of the table that is being read

    def traces(self, table: Table) -> Iterator[Trace]:
        """Yield the traces of one table."""
        check_columns(self._source, known_fields())
        with self._scale.deciding():
            for traces in each_row(table, self._read_row, self._ledger):
                yield from traces
        current, self._current = self._current, None
        if current is not None:
            self._check_format(table, *current)
            yield from current[1].finish()

    def report(self) -> None:
        """Record how the labels were read. Call it after the last table."""
        self._scale.report()

    def _read_row(self, row: Row) -> list[Trace]:
        match = self._match(row.fields)
        first, format = self._current or (match, self._new_format(match.format))
        if match.format != first.format:
            raise InputError(
                f"the row is in the {match.format} format, but the rows before it are in the {first.format} format"
            )
        traces = format.read(self._renamed(row, match) if match.renames else row)
        if not isinstance(traces, list) or (traces and not isinstance(traces[0], Trace)):
            raise TypeError(f"{type(format).__name__}.read must return a list of Traces, not {brief(traces)}.")
        self._current = first, format
        return traces

    def _match(self, fields: dict[str, Any]) -> Match:
        return self._detect_once(tuple(fields), *map(type, fields.values()))

    def _detect(self, keys: tuple[str, ...], *types: type) -> Match:
        """Detect the format of all rows with these keys and types, and tell the user which fields are renamed."""
        match = detect(dict(zip(keys, types, strict=True)), self._source, self._advice)
        note = ", ".join(f"{key!r} as {name!r}" for key, name in sorted(match.renames.items()))
        if note and note not in self._announced:
            self._announced.add(note)
            logger.info("%s: reading %s, in the %s format.", self._source.path, note, match.format)
        return match

    def _new_format(self, name: str) -> Format:
        format: Format = FORMATS[name]()
        format.source, format.ledger, format.scale = self._source, self._ledger, self._scale
        if isinstance(format, RawFormat) and self._options is not None:
            format.options = self._options
        return format

    def _renamed(self, row: Row, match: Match) -> Row:
        """Give the row the format's field names. A field such as `Correct` keeps its own unless it is an outcome."""
        if match.outcome is None or is_outcome(row.fields[match.outcome]):
            return renamed(row, match.renames)
        self._ledger.count("correct_fields_passed_through_unread")
        return renamed(row, {key: name for key, name in match.renames.items() if key != match.outcome})

    def _check_format(self, table: Table, match: Match, format: Format) -> None:
        """Report a table whose values suggest another format than the one detected.

        That is a warning if its fields have the format's exact names, and an error if they only resemble them.
        """
        if self._source.format is None and (reason := format.ambiguity()):
            if not {*match.renames.values()}.isdisjoint(format.fields):
                raise InputError(f"{table.name}: {reason}.")
            self._ledger.warn(f"{table.name}: {reason}.")

    def _labels_of(self, row: Row) -> tuple[str, object] | None:
        """Return the key and value of a row's labels, for the pass that decides what 0 means."""
        key = self._match(row.fields).labels
        return None if key is None else (key, row.fields[key])
