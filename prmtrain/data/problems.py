"""Files of bare problems, such as GSM8K or MATH: telling them from files of solutions, and finding their answers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from prmtrain.config.recipe import Source
from prmtrain.data.detect import all_formats
from prmtrain.data.fields import MARKER, PROBLEMS, Names, fold, kinds_of, problem_keys, spellings
from prmtrain.data.formats.base import answer_text
from prmtrain.data.ledger import Ledger
from prmtrain.data.presets import with_preset
from prmtrain.data.read import each_row, read_source
from prmtrain.data.rows import Row, peek
from prmtrain.data.shapes import Shape
from prmtrain.data.sources import Listing
from prmtrain.errors import InputError
from prmtrain.types import Trace
from prmtrain.verify.extract import boxed, last_box

PROBLEM_FIELDS = ("solution", "ground_truth")  # these may hold the answer, as the common fields may
_PAIRS = ("chosen", "rejected", "pos", "neg")  # a preference data set is a source of problems too


def solution_fields() -> set[str]:
    """Return the field names that mark a row as a solution. A problem may come with a chat or a value of its own."""
    fields = {name for each in all_formats().values() for name in each.fields}
    return fields.difference(PROBLEMS, ("answer", "ground_truth", "messages", "conversations", "value"), _PAIRS)


def is_problem(fields: Mapping[str, Any], source: Source) -> bool:
    """Return whether a row has a problem and none of the fields of a solution's format."""
    columns = source.columns or {}
    names = {*map(fold, fields)}.difference(map(fold, columns.values())).union(columns)
    marked = "value" in names and _has_markers(fields)  # OpenRLHF's rows
    sampled = "ground_truth" in names and any(isinstance(each, dict) and "solution" in each for each in fields.values())
    is_bare = names.isdisjoint(solution_fields()) and not (marked or sampled or _has_shape(fields, source))
    return is_bare and not names.isdisjoint(PROBLEMS)


def _has_shape(fields: Mapping[str, Any], source: Source) -> bool:
    """Return whether a row has steps in a published data set's fields, or in a shape that must be undone first."""
    stated, preset = with_preset(source, row := Row(dict(fields), source.path, 1))
    return preset is not None or Shape(row, stated).finds_steps


def problem_texts(listing: Listing, ledger: Ledger) -> Iterator[str]:
    """Yield the problem of every row. If the problem has a field to itself, the rest of the row may be in any form."""
    names = Names(listing.source, ledger)
    for table in listing.tables:
        if _has_problem_field(first := peek(table.rows())[0]) and not _has_shape(first, listing.source):
            yield from (row.fields["problem"] for row in each_row(table, names.problem_row, ledger))
        else:
            yield from (trace.problem for trace in read_source(replace(listing, tables=[table]), ledger))


def _has_problem_field(fields: Mapping[str, Any]) -> bool:
    """Return whether a field holds the problem's text and nothing else.

    PRM800K's `question` is an object, Math-Shepherd's `input` and rStar-Math's `prompt` have steps too, and PRMBench's
    solutions answer its `modified_question`.
    """
    names = spellings(fields, {})
    if (
        not (keys := problem_keys(names, kinds_of(fields)))
        or "modified_question" in names
        or {"pos", "neg"} <= names.keys()
    ):
        return False
    return not isinstance(fields[keys[0]], dict) and not _has_markers({key: fields[key] for key in keys})


def _has_markers(fields: Mapping[str, Any]) -> bool:
    return any(fold(key) == "input" and isinstance(text, str) and f" {MARKER}" in text for key, text in fields.items())


@dataclass(frozen=True)
class Problem:
    """A problem without a solution. `extra` holds the other fields of its row."""

    text: str
    gold_answer: str
    extra: Mapping[str, Any]


def bare_problem(fields: Mapping[str, Any]) -> Problem:
    """Return the problem in a row that has our field names.

    The gold answer may follow GSM8K's `####`, or be boxed in a worked solution. It is "" if the row has none.
    """
    if found := sorted(solution_fields().intersection(map(fold, fields))):
        raise InputError(f"the row has {found[0]!r}, but the rows before it are problems without solutions")
    Trace(text := fields["problem"], [""])  # checks the text
    worked = answer_text(fields, "ground_truth") or answer_text(fields, "answer") or ""
    gold = answer_text(fields, "gold_answer") or worked.rpartition("####")[2]
    gold = boxed(gold) or gold.strip() or boxed(solution := str(fields.get("solution"))) or last_box(solution) or ""
    used = ("problem", "id", "gold_answer", "ground_truth", "answer", "solution")
    return Problem(text, gold, {key: value for key, value in fields.items() if key not in used})


def gold_of(trace: Trace) -> str | None:
    """Return a trace's gold answer, also under PRM800K's name for it, or None if it is missing or blank."""
    gold = trace.gold_answer or answer_text(trace.extra, "ground_truth_answer")
    return gold if gold and gold.strip() else None


def row_id(row: Row) -> Any:
    """Return a row's own `id`, or else its default id."""
    return row.default_id if row.fields.get("id") is None else row.fields["id"]
