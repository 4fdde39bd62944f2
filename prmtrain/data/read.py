"""The one way from a source to traces. Every row becomes traces, or an error, or a count."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping

from prmtrain.config.recipe import DataSection, FormatName, OnInvalid, PRM800KOptions, Source
from prmtrain.config.section import validate
from prmtrain.data.formats import READERS, detect, require_fields
from prmtrain.data.formats.base import Reader
from prmtrain.data.rows import Row
from prmtrain.data.sources import Listing, list_source
from prmtrain.errors import InputError, brief, reject
from prmtrain.types import Trace

logger = logging.getLogger(__name__)


def read_traces(
    path: str | os.PathLike[str],
    *,
    format: FormatName | None = None,
    split: str | None = None,
    on_invalid: OnInvalid = "error",
) -> list[Trace]:
    """Read a file, a glob or a Hub data set. The format is detected unless given; what is left out is logged."""
    source = {"path": os.fspath(path), "format": format, "split": split}
    data = validate(DataSection, {"train": source, "on_invalid": on_invalid}, "read_traces")
    counts: Counter[str] = Counter()
    traces = list(read_source(data.train[0], counts, on_invalid=data.on_invalid, options=data.prm800k))
    left_out = any("dropped" in name or "skipped" in name for name in +counts)
    logger.log(logging.WARNING if left_out else logging.INFO, "%s: %s", path, describe_counts(counts))
    return traces


def read_source(
    given: Source | Listing, counts: Counter[str], *, on_invalid: OnInvalid, options: PRM800KOptions
) -> Iterator[Trace]:
    listing = list_source(given) if isinstance(given, Source) else given
    source, found = listing.source, False
    counts.update(listing.counts)
    for table in listing.tables:
        before = counts["rows_read"]
        for trace in _read_table(table.rows(), source.format, counts, on_invalid, options):
            found = True
            yield trace
        if counts["rows_read"] == before:
            reject(f"{table.name} is empty.", on_invalid)
            counts["empty_files_skipped"] += 1
    if not found:
        raise InputError(f"{source.path} gave no traces ({describe_counts(counts)}).")


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items() if count)


def _read_table(
    rows: Iterator[Row], given: str | None, counts: Counter[str], on_invalid: OnInvalid, options: PRM800KOptions
) -> Iterator[Trace]:
    reader: Reader | None = None
    settled: str | None = None  # by the first good row
    for row in rows:
        counts["rows_read"] += 1
        try:
            name = _format_of(row, given, settled)
            if reader is None or settled is None:
                reader = READERS[name](options, counts)
            traces = reader.read(row)
        except InputError as error:
            reject(f"{row.origin}: {error}.", on_invalid)
            counts["invalid_rows_skipped"] += 1
        else:
            settled = name
            yield from traces
    if reader is not None:
        yield from reader.finish()


def _format_of(row: Row, given: str | None, settled: str | None) -> str:
    if row.fault is not None:
        raise InputError(row.fault)
    if not isinstance(row.fields, dict):
        raise InputError(f"a row must be an object, not {brief(row.fields)}")
    if given is not None:
        require_fields(row.fields, given)
        return given
    name = detect(row.fields)
    if settled not in (None, name):
        raise InputError(f"the row is in the {name} format, but the rows before it are in the {settled} format")
    return name
