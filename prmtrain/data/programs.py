"""Reading MBPP's and HumanEval's rows as one kind of problem, whose steps are the lines of its solution."""

import ast
import warnings
from dataclasses import dataclass
from typing import Any

from prmtrain.data.formats.base import get
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.types import Trace

FIELDS = (
    *("task_id", "prompt", "canonical_solution", "entry_point", "test"),  # HumanEval's
    *("text", "code", "test_list", "test_setup_code", "test_imports"),  # MBPP's
)
MAX_DEPTH = 150  # of a syntax tree; comparing two of them recurses


@dataclass(frozen=True)
class Problem:
    """A programming problem with its solution and tests. The lines of `given` and then of `steps` are the program."""

    text: str
    given: tuple[str, ...]  # HumanEval's signature and docstring, which are never mutated
    steps: tuple[str, ...]
    imports: str  # run before the program
    tests: str  # run after it
    blank_lines: int  # left out of `steps`


def read_problem(fields: dict[str, Any]) -> Problem:
    """Return the problem in a row of either data set. Its code is compiled to check it, but never run."""
    if "canonical_solution" in fields:
        text, solution = get(fields, "prompt", str), get(fields, "canonical_solution", str)
        if not (name := get(fields, "entry_point", str)).isidentifier():
            raise InputError(f"'entry_point' must be a function's name, not {brief(name)}")
        given, imports, tests = _lines(text), "", f"{get(fields, 'test', str)}\ncheck({name})"
    elif "test_list" in fields:
        text, solution = get(fields, "text" if "text" in fields else "prompt", str), get(fields, "code", str)
        if not (asserts := _joined(fields, "test_list")).strip():
            raise InputError("'test_list' is empty, so no mutant could fail")
        setup = get(fields, "test_setup_code", str, optional=True) or ""
        given, imports, tests = [], _joined(fields, "test_imports"), f"{setup}\n{asserts}".lstrip("\n")
    else:
        raise InputError(
            "the row is neither MBPP's (prompt or text, code, test_list) nor HumanEval's (prompt, "
            f"canonical_solution, test, entry_point); its fields are {brief(list(fields))}"
        )
    lines = _lines(solution)
    needed = _significant_lines(parse("\n".join(given + lines), "the solution"), given + lines)
    steps = [line for at, line in enumerate(lines, len(given)) if line.strip() or at in needed]
    if not steps:
        raise InputError("the solution is empty")
    parse(imports, "'test_imports'")
    parse(tests, "the test code")
    Trace(text, steps)  # refuses what could not be written
    return Problem(text, tuple(given), tuple(steps), imports, tests, len(lines) - len(steps))


def parse(source: str, name: str) -> ast.Module:
    """Return a program's syntax tree. It is compiled too, since `ast` alone accepts a `break` outside a loop."""
    too_deep = InputError(f"{name} is nested more than {MAX_DEPTH} deep")
    try:
        with warnings.catch_warnings(action="ignore"):  # MBPP is full of "\d"
            tree = ast.parse(source)
            level: list[ast.AST] = [tree]
            for _ in range(MAX_DEPTH):
                level = [child for node in level for child in ast.iter_child_nodes(node)]
            if not level:
                compile(source, name, "exec", dont_inherit=True)
    except SyntaxError as error:
        where = f" at its line {error.lineno}" if error.lineno else ""
        raise InputError(f"{name} is not valid Python ({error.msg}{where})") from None
    except ValueError as error:
        raise InputError(f"{name} is not valid Python ({error})") from None
    except (RecursionError, MemoryError):
        raise too_deep from None
    if level:
        raise too_deep
    return tree


def _lines(text: str) -> list[str]:
    """Return the lines as Python counts them. `splitlines` also breaks at characters that a string may hold."""
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")


def _significant_lines(tree: ast.Module, lines: list[str]) -> set[int]:
    """Return the indices at which even a blank line is part of the program: in a string, or after a backslash."""
    strings = (node for node in ast.walk(tree) if isinstance(node, ast.Constant | ast.JoinedStr))
    inside = {at for node in strings for at in range(node.lineno, node.end_lineno or 0)}
    return inside | {at for at, line in enumerate(lines, 1) if line.endswith("\\")}


def _joined(fields: dict[str, Any], key: str) -> str:
    """Return an optional field that lists lines of code as one text."""
    lines = get(fields, key, list, optional=True) or []
    if not all(isinstance(line, str) for line in lines):
        raise InputError(f"{key!r} must be a list of strings, not {brief(lines)}")
    return "\n".join(lines)


def program_id(row: Row) -> Any:
    """Return a row's `id`, or else its `task_id`, or else its default id."""
    return next((row.fields[key] for key in ("id", "task_id") if row.fields.get(key) is not None), row.default_id)
