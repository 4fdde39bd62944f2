"""The one way from a source to traces. Every row becomes traces, or an error, or a count."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping

from prmtrain.config.recipe import DataSection, FormatName, OnInvalid, PRM800KOptions, Source, ZeroMeans
from prmtrain.config.section import validate
from prmtrain.data.parse import Parser
from prmtrain.data.sources import Listing, list_source
from prmtrain.errors import InputError
from prmtrain.types import Trace

logger = logging.getLogger(__name__)


def read_traces(
    path: str | os.PathLike[str],
    *,
    format: FormatName | None = None,
    split: str | None = None,
    on_invalid: OnInvalid = "error",
    columns: Mapping[str, str] | None = None,
    step_separator: str | None = None,
    zero_means: ZeroMeans | None = None,
) -> list[Trace]:
    """Read a file, a glob or a Hub data set. The format is detected unless given; what is left out is logged.

    `columns` maps our field names to the file's, `step_separator` parts a solution that is one string, and
    `zero_means` states whether the label 0 is wrong or neutral.
    """
    fields = {"columns": columns, "step_separator": step_separator, "zero_means": zero_means}
    source = {"path": os.fspath(path), "format": format, "split": split, **fields}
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
    parser, found = Parser(listing, options, counts), False
    counts.update(listing.counts)
    for table in listing.tables:
        for trace in parser.traces(table, on_invalid):
            found = True
            yield trace
    if not found:
        raise InputError(f"{listing.source.path} gave no traces ({describe_counts(counts)}).")
    parser.report()


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items() if count)
