"""The items of `label rollouts`: solutions in any format of traces, or problems for the policy to solve first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from prmtrain.config.recipe import OnInvalid, PRM800KOptions
from prmtrain.data.bare import SOLUTION_FIELDS, is_problem
from prmtrain.data.fields import Names, fold
from prmtrain.data.formats.base import answer_text
from prmtrain.data.parse import Parser
from prmtrain.data.rows import Row, peek
from prmtrain.data.sources import Listing
from prmtrain.errors import InputError, reject
from prmtrain.evaluation.answers import boxed
from prmtrain.labelling.runner import Item
from prmtrain.labelling.stepwise import row_id
from prmtrain.types import Trace

# Neighbours with one problem share the rollouts from their common steps, and the time limit.
_SOLUTIONS_PER_ITEM = 16
PROBLEM_FIELDS = ("solution", "ground_truth")  # that may hold the answer, beside the common ones


@dataclass(frozen=True)
class Problem:
    text: str
    gold_answer: str
    extra: Mapping[str, Any]


def rollout_items(listing: Listing, counts: Counter[str], on_invalid: OnInvalid) -> Iterator[Item]:
    """An item's data is a `Problem`, or a list of traces with the same problem and gold answer."""
    counts.update(listing.counts)
    source = listing.source
    parser = Parser(listing, PRM800KOptions(), counts)
    for table in listing.tables:
        if source.format is None and source.step_separator is None and is_problem(peek(table.rows())[0], source):
            yield from table.parse(partial(_item, Names(source, counts, PROBLEM_FIELDS)), counts, on_invalid)
        else:
            yield from _groups(_with_gold(parser.traces(table, on_invalid), counts, on_invalid))
    parser.report()


def _item(names: Names, row: Row) -> Item:
    row = names.problem_row(row)
    if not (problem := bare_problem(row.fields)).gold_answer:
        raise InputError("rollouts need the problem's answer, in 'gold_answer' or 'answer' or boxed in 'solution'")
    return Item(row_id(row), problem, row.origin)


def bare_problem(fields: Mapping[str, Any]) -> Problem:
    """Its gold answer is empty if the row has none."""
    if found := sorted(SOLUTION_FIELDS.intersection(map(fold, fields))):
        raise InputError(f"the row has {found[0]!r}, but the rows before it are problems without solutions")
    Trace(text := fields["problem"], [""])  # checks the text
    worked = answer_text(fields, "ground_truth") or answer_text(fields, "answer") or ""
    gold = answer_text(fields, "gold_answer") or worked.rpartition("####")[2]
    gold = boxed(gold) or gold.strip() or boxed(str(fields.get("solution"))) or ""
    used = ("problem", "id", "gold_answer", "ground_truth", "answer", "solution")
    return Problem(text, gold, {key: value for key, value in fields.items() if key not in used})


def gold_of(trace: Trace) -> str | None:
    gold = trace.gold_answer or answer_text(trace.extra, "ground_truth_answer")
    return gold if gold and gold.strip() else None


def _with_gold(traces: Iterable[Trace], counts: Counter[str], on_invalid: OnInvalid) -> Iterator[Trace]:
    for trace in traces:
        try:
            if not (gold := gold_of(trace)):
                raise InputError("rollouts need the problem's answer, in 'gold_answer'")
            if not any(step.strip() for step in trace.steps):
                raise InputError("the solution has no text")
        except InputError as error:
            reject(f"{trace.origin}: {error}.", on_invalid, trace.to_dict())
            counts["invalid_traces_skipped"] += 1
        else:
            yield replace(trace, gold_answer=gold)


def _groups(traces: Iterable[Trace]) -> Iterator[Item]:
    for _, same in groupby(traces, lambda trace: (trace.problem, trace.gold_answer)):
        group = list(same)
        for start in range(0, len(group), _SOLUTIONS_PER_ITEM):
            yield Item(str(group[start].id), group[start : start + _SOLUTIONS_PER_ITEM], group[start].origin)
