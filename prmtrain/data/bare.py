"""Telling a file of bare problems, such as GSM8K or MATH, from a file of solutions."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prmtrain.config.recipe import OnInvalid, PRM800KOptions, Source
from prmtrain.data.fields import PROBLEMS, Names, fold
from prmtrain.data.formats import READERS
from prmtrain.data.read import read_source
from prmtrain.data.rows import peek
from prmtrain.data.sources import Listing

# A problem may come with a chat that poses it, or with a value of its own.
SOLUTION_FIELDS = {name for reader in READERS.values() for name in reader.fields}.difference(
    PROBLEMS, ("answer", "messages", "conversations", "value")
)


def is_problem(fields: Mapping[str, Any], source: Source) -> bool:
    columns = source.columns or {}
    names = {*map(fold, fields)}.difference(map(fold, columns.values())).union(columns)
    return not names.isdisjoint(PROBLEMS) and names.isdisjoint(SOLUTION_FIELDS)


def problem_texts(listing: Listing, counts: Counter[str], on_invalid: OnInvalid) -> Iterator[str]:
    """The problem of every row, in a source of either kind."""
    if listing.tables and is_problem(peek(listing.tables[0].rows())[0], listing.source):
        names = Names(listing.source, counts)
        for table in listing.tables:
            yield from (row.fields["problem"] for row in table.parse(names.problem_row, counts, on_invalid))
    else:
        yield from (t.problem for t in read_source(listing, counts, on_invalid=on_invalid, options=PRM800KOptions()))
