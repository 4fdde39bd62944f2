"""The items of `label rollouts`: solutions in any format of traces, or problems for the policy to solve first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

from prmtrain.config.recipe import OnInvalid, PRM800KOptions
from prmtrain.data.formats import READERS
from prmtrain.data.formats.base import answer_text, get
from prmtrain.data.read import read_source
from prmtrain.data.rows import Row, peek
from prmtrain.data.sources import Listing, Table
from prmtrain.errors import InputError, brief, reject
from prmtrain.evaluation.answers import boxed
from prmtrain.labelling.runner import Item
from prmtrain.types import Trace

# Neighbours with one problem share the rollouts from their common steps, and the time limit.
_SOLUTIONS_PER_ITEM = 16
_PROBLEM_FIELDS = ("problem", "question")
_SOLUTION_FIELDS = {name for reader in READERS.values() for name in reader.fields} - {*_PROBLEM_FIELDS, "answer"}


@dataclass(frozen=True)
class Problem:
    text: str
    gold_answer: str
    extra: Mapping[str, Any]


def rollout_items(listing: Listing, counts: Counter[str], on_invalid: OnInvalid) -> Iterator[Item]:
    """An item's data is a `Problem`, or a list of traces with the same problem and gold answer."""
    counts.update(listing.counts)
    for table in listing.tables:
        fields, rows = peek(table.rows())
        if not fields:
            if (first := next(rows, None)) is None:
                reject(f"{table.name} is empty.", on_invalid)
                counts["empty_files_skipped"] += 1
                continue
            rows = chain([first], rows)
        is_problem = not fields.keys().isdisjoint(_PROBLEM_FIELDS) and _SOLUTION_FIELDS.isdisjoint(fields)
        if is_problem and listing.source.format is None:
            yield from _problems(rows, counts, on_invalid)
        else:
            peeked = replace(listing, tables=[Table(table.name, rows.__iter__)], counts=Counter())
            traces = read_source(peeked, counts, on_invalid=on_invalid, options=PRM800KOptions())
            yield from _groups(_with_gold(traces, counts, on_invalid))


def _problems(rows: Iterable[Row], counts: Counter[str], on_invalid: OnInvalid) -> Iterator[Item]:
    for row in rows:
        counts["rows_read"] += 1
        try:
            problem = _problem(row)
        except InputError as error:
            reject(f"{row.origin}: {error}.", on_invalid)
            counts["invalid_rows_skipped"] += 1
        else:
            yield Item(row.default_id if row.fields.get("id") is None else row.fields["id"], problem, row.origin)


def _problem(row: Row) -> Problem:
    fields = row.fields
    if row.fault is not None or not isinstance(fields, dict):
        raise InputError(row.fault or f"a row must be an object, not {brief(fields)}")
    if found := sorted(_SOLUTION_FIELDS.intersection(fields)):
        raise InputError(f"the row has {found[0]!r}, but the rows before it are problems without solutions")
    name = "question" if "question" in fields and "problem" not in fields else "problem"
    if not (text := get(fields, name, str)).strip():
        raise InputError(f"{name!r} is empty")
    Trace(text, [""])  # checks the text
    gold = answer_text(fields, "gold_answer") or (answer_text(fields, "answer") or "").rpartition("####")[2]
    if not (gold := boxed(gold) or gold.strip() or boxed(str(fields.get("solution"))) or ""):
        raise InputError("rollouts need the problem's answer, in 'gold_answer' or 'answer' or boxed in 'solution'")
    used = (name, "id", "gold_answer", "answer", "solution")
    return Problem(text, gold, {key: value for key, value in fields.items() if key not in used})


def _with_gold(traces: Iterable[Trace], counts: Counter[str], on_invalid: OnInvalid) -> Iterator[Trace]:
    for trace in traces:
        try:
            gold = trace.gold_answer or answer_text(trace.extra, "ground_truth_answer")
            if not (gold or "").strip():
                raise InputError("rollouts need the problem's answer, in 'gold_answer'")
            if not any(step.strip() for step in trace.steps):
                raise InputError("the solution has no text")
        except InputError as error:
            reject(f"{trace.origin}: {error}.", on_invalid)
            counts["invalid_traces_skipped"] += 1
        else:
            yield replace(trace, gold_answer=gold)


def _groups(traces: Iterable[Trace]) -> Iterator[Item]:
    for _, same in groupby(traces, lambda trace: (trace.problem, trace.gold_answer)):
        group = list(same)
        for start in range(0, len(group), _SOLUTIONS_PER_ITEM):
            yield Item(str(group[start].id), group[start : start + _SOLUTIONS_PER_ITEM], group[start].origin)
