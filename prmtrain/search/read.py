"""The problems of a source: bare ones as in GSM8K and MATH, HumanEval's and MBPP's, or those of a file of solutions."""

from collections.abc import Iterable, Iterator
from functools import partial

from prmtrain.data import programs as code
from prmtrain.data.fields import Names, fold
from prmtrain.data.ledger import Ledger
from prmtrain.data.problems import PROBLEM_FIELDS, bare_problem, gold_of, is_problem, row_id
from prmtrain.data.read import Parser, each_row
from prmtrain.data.rows import Row, peek
from prmtrain.data.sources import Listing
from prmtrain.errors import InputError
from prmtrain.search.problems import Problem, Program
from prmtrain.search.steps import BOUNDARIES, Boundary
from prmtrain.types import Trace


def read_problems(listing: Listing, ledger: Ledger, boundary: Boundary | None) -> list[Problem]:
    source, parser, usual = listing.source, Parser(listing, ledger), BOUNDARIES["blank-line"]
    problems: list[Problem] = []
    solved: dict[tuple[str, str | None], Problem] = {}
    for table in listing.open(ledger):
        first = peek(table.rows())[0]
        if {*map(fold, first), *(source.columns or ())} & {"canonical_solution", "entry_point", "test_list"}:
            if boundary is not None and not boundary.code:
                raise InputError(f"{table.name} holds code, whose steps are lines. Leave out --separator.")
            problems += each_row(table, partial(_program, Names(source, ledger, code.FIELDS)), ledger)
        elif source.format is None and source.step_separator is None and is_problem(first, source):
            names = Names(source, ledger, PROBLEM_FIELDS)
            problems += each_row(table, partial(_question, names, boundary or usual), ledger)
        else:
            for problem in _posed(parser.traces(table), boundary or usual, ledger):
                if solved.setdefault((problem.text, problem.gold_answer), problem) is problem:
                    problems.append(problem)
    if not problems:
        raise InputError(f"{source.path} has no problem to solve ({ledger.describe()}).")
    return problems


def _question(names: Names, boundary: Boundary, row: Row) -> Problem:
    row = names.problem_row(row)
    given = bare_problem(row.fields)
    return Problem(row_id(row), given.text, boundary, given.gold_answer or None, given.extra, row.origin)


def _program(names: Names, row: Row) -> Program:
    given = code.read_problem((row := names.standard(row)).fields)
    return Program(
        code.program_id(row),
        given.text,
        BOUNDARIES["code-line"],
        origin=row.origin,
        given="".join(f"{line}\n" for line in given.given),
        example="" if given.given else row.fields["test_list"][0],
        imports=given.imports,
        tests=given.tests,
    )


def _posed(traces: Iterable[Trace], boundary: Boundary, ledger: Ledger) -> Iterator[Problem]:
    """A solution's other fields describe it and not its problem, so they are left behind with it."""
    for trace in traces:
        ledger.count("solutions_set_aside")
        yield Problem(trace.id or 0, trace.problem, boundary, gold_of(trace), origin=trace.origin)
