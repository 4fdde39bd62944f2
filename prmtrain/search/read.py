"""The problems of a source: bare ones as in GSM8K and MATH, HumanEval's and MBPP's, or those of a file of solutions."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from prmtrain.config.recipe import OnInvalid, PRM800KOptions
from prmtrain.data.bare import is_problem
from prmtrain.data.fields import Names, fold
from prmtrain.data.parse import Parser
from prmtrain.data.read import describe_counts
from prmtrain.data.rows import Row, peek
from prmtrain.data.sources import Listing
from prmtrain.errors import InputError
from prmtrain.labelling.code import problems as code
from prmtrain.labelling.code.labeller import code_item
from prmtrain.labelling.rollouts.read import PROBLEM_FIELDS, bare_problem, gold_of
from prmtrain.labelling.stepwise import row_id
from prmtrain.search.problems import Problem, Program
from prmtrain.search.steps import BOUNDARIES, Boundary
from prmtrain.types import Trace


def read_problems(
    listing: Listing, counts: Counter[str], on_invalid: OnInvalid, boundary: Boundary | None
) -> list[Problem]:
    counts.update(listing.counts)
    source, parser, usual = listing.source, Parser(listing, PRM800KOptions(), counts), BOUNDARIES["blank-line"]
    problems: list[Problem] = []
    solved: dict[tuple[str, str | None], Problem] = {}
    for table in listing.tables:
        first = peek(table.rows())[0]
        if {*map(fold, first), *(source.columns or ())} & {"canonical_solution", "entry_point", "test_list"}:
            if boundary is not None and not boundary.code:
                raise InputError(f"{table.name} holds code, whose steps are lines. Leave out --separator.")
            problems += table.parse(partial(_program, Names(source, counts, code.FIELDS)), counts, on_invalid)
        elif source.format is None and source.step_separator is None and is_problem(first, source):
            names = Names(source, counts, PROBLEM_FIELDS)
            problems += table.parse(partial(_question, names, boundary or usual), counts, on_invalid)
        else:
            for problem in _posed(parser.traces(table, on_invalid), boundary or usual, counts):
                if solved.setdefault((problem.text, problem.gold_answer), problem) is problem:
                    problems.append(problem)
    if not problems:
        raise InputError(f"{source.path} has no problem to solve ({describe_counts(counts)}).")
    return problems


def _question(names: Names, boundary: Boundary, row: Row) -> Problem:
    row = names.problem_row(row)
    given = bare_problem(row.fields)
    return Problem(row_id(row), given.text, boundary, given.gold_answer or None, given.extra, row.origin)


def _program(names: Names, row: Row) -> Program:
    item = code_item(row := names.standard(row))
    given: code.Problem = item.data
    return Program(
        item.id,
        given.text,
        BOUNDARIES["code-line"],
        origin=row.origin,
        given="".join(f"{line}\n" for line in given.given),
        example="" if given.given else row.fields["test_list"][0],
        imports=given.imports,
        tests=given.tests,
    )


def _posed(traces: Iterable[Trace], boundary: Boundary, counts: Counter[str]) -> Iterator[Problem]:
    """A solution's other fields describe it and not its problem, so they are left behind with it."""
    for trace in traces:
        counts["solutions_set_aside"] += 1
        yield Problem(trace.id or 0, trace.problem, boundary, gold_of(trace), origin=trace.origin)
