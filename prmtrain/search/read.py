"""Reading problems to solve: bare ones as in GSM8K and MATH, HumanEval's and MBPP's, or those of solutions."""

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
from prmtrain.search.problems import BOUNDARIES, Boundary, CodeProblem, SearchProblem
from prmtrain.types import Trace


def read_problems(listing: Listing, ledger: Ledger, boundary: Boundary | None) -> list[SearchProblem]:
    """Return a source's problems. Each file's kind is told from its first row; `boundary` overrides the default."""
    source, parser, usual = listing.source, Parser(listing, ledger), BOUNDARIES["blank-line"]
    problems: list[SearchProblem] = []
    solved: dict[tuple[str, str | None], SearchProblem] = {}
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


def _question(names: Names, boundary: Boundary, row: Row) -> SearchProblem:
    row = names.problem_row(row)
    given = bare_problem(row.fields)
    return SearchProblem(row_id(row), given.text, boundary, given.gold_answer or None, given.extra, row.origin)


def _program(names: Names, row: Row) -> CodeProblem:
    given = code.read_problem((row := names.standard(row)).fields)
    return CodeProblem(
        code.program_id(row),
        given.text,
        BOUNDARIES["code-line"],
        origin=row.origin,
        given="".join(f"{line}\n" for line in given.given),
        example="" if given.given else row.fields["test_list"][0],
        imports=given.imports,
        tests=given.tests,
    )


def _posed(traces: Iterable[Trace], boundary: Boundary, ledger: Ledger) -> Iterator[SearchProblem]:
    """Yield the problem of each solution. The other fields describe the solution, so they are left out."""
    for trace in traces:
        ledger.count("solutions_set_aside")
        yield SearchProblem(trace.id or 0, trace.problem, boundary, gold_of(trace), origin=trace.origin)
