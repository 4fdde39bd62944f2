"""Paths into a row's nested fields. Wherever `columns` takes a name, it takes a JMESPath expression too.

A path's value is added to the row, with the path as its key, and is a column like any other from then on. Unlike in
plain JMESPath, names match in any letter case, and `steps[*].label` keeps nulls, so that no label moves.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jmespath
from jmespath import exceptions, functions, visitor

from prmtrain.data.fields import fold, key_of, numbered_steps
from prmtrain.data.rows import Row
from prmtrain.errors import first_line

_SYNTAX = re.compile(r'[.\[(|"]')


class _Functions(functions.Functions):
    @functions.signature({"types": ["array-string", "string"]})
    def _func_numbered(self, solution: list[str] | str) -> list[str]:
        """`numbered(solution)` gives the steps that start at "Step 1:", "Step 2:" and so on."""
        return numbered_steps(solution)


class _Walk(visitor.TreeInterpreter):
    """One evaluation. It notes which names it met, since JMESPath gives null for a misspelt name as for a null."""

    def __init__(self) -> None:
        super().__init__(_OPTIONS)
        self.met: dict[str, bool] = {}

    def visit_field(self, node: Any, value: Any) -> Any:
        name = node["value"]
        key = key_of(value, name) if isinstance(value, dict) else None
        self.met[name] = self.met.get(name, False) or key is not None
        return None if key is None else value[key]

    def visit_projection(self, node: Any, value: Any) -> Any:
        items = self.visit(node["children"][0], value)
        return [self.visit(node["children"][1], item) for item in items] if isinstance(items, list) else None

    def visit_value_projection(self, node: Any, value: Any) -> Any:
        items = self.visit(node["children"][0], value)
        return [self.visit(node["children"][1], item) for item in items.values()] if isinstance(items, dict) else None


_OPTIONS = visitor.Options(custom_functions=_Functions())


def with_paths(row: Row, columns: Iterable[str]) -> Row:
    """Return the row with a field for each of the stated columns that is a path, and that leads somewhere."""
    if not isinstance(row.fields, dict):
        return row
    found = {}
    for path in columns:
        if _SYNTAX.search(path) and key_of(row.fields, path) is None and (parsed := _parsed(path)) is not None:
            walk = _Walk()
            try:
                value = walk.visit(parsed, row.fields)
            except (ValueError, TypeError) as error:
                if all(walk.met.values()):
                    return row.refused(f"the path {path!r} fails: {first_line(error)}")
                continue
            if all(walk.met.values()) or any(item is not None for item in (value if type(value) is list else [value])):
                found[path] = value
    return replace(row, fields=row.fields | found) if found else row


def first_name(path: str) -> str:
    """Return the name of the row's own field at which a path starts, in snake case."""
    return fold(re.split(r"[.\[]", path)[0].strip('"'))


@lru_cache(maxsize=256)
def _parsed(path: str) -> Any:
    try:
        return jmespath.compile(path).parsed
    except exceptions.JMESPathError:  # it may be a column's name, such as "Score (a, b)"
        return None
