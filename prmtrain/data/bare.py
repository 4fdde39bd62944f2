"""Telling a file of bare problems, such as GSM8K or MATH, from a file of solutions."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from prmtrain.config.recipe import OnInvalid, PRM800KOptions, Source
from prmtrain.data.fields import PROBLEMS, Names, fold, kinds_of, problem_keys, spellings
from prmtrain.data.formats import READERS
from prmtrain.data.formats.first_step import MARKER
from prmtrain.data.read import read_source
from prmtrain.data.rows import peek
from prmtrain.data.sources import Listing

# A problem may come with a chat that poses it, or with a value of its own.
SOLUTION_FIELDS = {name for reader in READERS.values() for name in reader.fields}.difference(
    PROBLEMS, ("answer", "ground_truth", "messages", "conversations", "value")
)


def is_problem(fields: Mapping[str, Any], source: Source) -> bool:
    columns = source.columns or {}
    names = {*map(fold, fields)}.difference(map(fold, columns.values())).union(columns)
    marked = "value" in names and _has_markers(fields)  # OpenRLHF's rows
    sampled = "ground_truth" in names and any(isinstance(each, dict) and "solution" in each for each in fields.values())
    return not names.isdisjoint(PROBLEMS) and names.isdisjoint(SOLUTION_FIELDS) and not (marked or sampled)


def problem_texts(listing: Listing, counts: Counter[str], on_invalid: OnInvalid) -> Iterator[str]:
    """The problem of every row. Where it has a field to itself, nothing else in the row needs to be understood."""
    names = Names(listing.source, counts)
    for table in listing.tables:
        if _has_problem_field(peek(table.rows())[0]):
            yield from (row.fields["problem"] for row in table.parse(names.problem_row, counts, on_invalid))
        else:
            alone = replace(listing, tables=[table])
            yield from (t.problem for t in read_source(alone, counts, on_invalid=on_invalid, options=PRM800KOptions()))


def _has_problem_field(fields: Mapping[str, Any]) -> bool:
    """PRM800K's `question` is an object, and PRMBench's solutions answer its `modified_question`."""
    names = spellings(fields, {})
    if not (keys := problem_keys(names, kinds_of(fields))) or "modified_question" in names:
        return False
    return not isinstance(fields[keys[0]], dict) and not _has_markers({key: fields[key] for key in keys})


def _has_markers(fields: Mapping[str, Any]) -> bool:
    return any(fold(key) == "input" and isinstance(text, str) and f" {MARKER}" in text for key, text in fields.items())
