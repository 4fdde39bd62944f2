"""The items of `label rollouts`: solutions in any format of traces, or problems for the policy to solve first."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

from prmtrain.data.fields import Names
from prmtrain.data.ledger import Ledger
from prmtrain.data.problems import PROBLEM_FIELDS, bare_problem, gold_of, is_problem, row_id
from prmtrain.data.read import Parser, each_row
from prmtrain.data.rows import Row, peek
from prmtrain.data.sources import Listing
from prmtrain.errors import InputError
from prmtrain.labelling.runner import Item
from prmtrain.types import Trace

# Neighbours with one problem share the rollouts from their common steps, and the time limit.
_SOLUTIONS_PER_ITEM = 16


def rollout_items(listing: Listing, ledger: Ledger) -> Iterator[Item]:
    """An item's data is a `Problem`, or a list of traces with the same problem and gold answer."""
    source = listing.source
    parser = Parser(listing, ledger)
    for table in listing.open(ledger):
        if source.format is None and source.step_separator is None and is_problem(peek(table.rows())[0], source):
            yield from each_row(table, partial(_item, Names(source, ledger, PROBLEM_FIELDS)), ledger)
        else:
            yield from _groups(_with_gold(parser.traces(table), ledger))
    parser.report()


def _item(names: Names, row: Row) -> Item:
    row = names.problem_row(row)
    if not (problem := bare_problem(row.fields)).gold_answer:
        raise InputError("rollouts need the problem's answer, in 'gold_answer' or 'answer' or boxed in 'solution'")
    return Item(row_id(row), problem, row.origin)


def _with_gold(traces: Iterable[Trace], ledger: Ledger) -> Iterator[Trace]:
    for trace in traces:
        try:
            if not (gold := gold_of(trace)):
                raise InputError("rollouts need the problem's answer, in 'gold_answer'")
            if not any(step.strip() for step in trace.steps):
                raise InputError("the solution has no text")
        except InputError as error:
            ledger.reject("invalid_traces_skipped", f"{trace.origin}: {error}.", trace.to_dict())
        else:
            yield replace(trace, gold_answer=gold)


def _groups(traces: Iterable[Trace]) -> Iterator[Item]:
    for _, same in groupby(traces, lambda trace: (trace.problem, trace.gold_answer)):
        group = list(same)
        for start in range(0, len(group), _SOLUTIONS_PER_ITEM):
            yield Item(str(group[start].id), group[start : start + _SOLUTIONS_PER_ITEM], group[start].origin)
