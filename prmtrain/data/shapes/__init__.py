"""From tables of other shapes to rows that hold one solution each, with its steps in a list.

A file may keep its rows under keys, several solutions in a row, or a solution's steps in rows, columns or objects of
their own. `solutions.py` and `steps.py` undo those, whatever the fields are called, and `Shape` chooses among them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial, reduce
from typing import Any

from prmtrain.config.recipe import Source
from prmtrain.data.fields import MARKER, STEPS, find_key, key_of
from prmtrain.data.paths import with_paths
from prmtrain.data.rows import Row
from prmtrain.data.shapes.solutions import SOLUTION, each_solution, listed, solutions_key
from prmtrain.data.shapes.steps import (
    TEXT,
    as_list,
    families_of,
    from_columns,
    from_lines,
    from_objects,
    from_rows,
    has_step_objects,
    step_and_number,
)
from prmtrain.errors import InputError

SHAPE_COLUMNS = ("solutions", "step", "step_number")  # what `columns` may state here, beside the formats' fields
_OTHER_SOLUTIONS = ("process", "conversations", "messages", "next_response")  # of formats that need no shape

_Change = Callable[[Iterator[Row]], Iterator[Row]]


class Shape:
    """The changes that one table needs, which are worked out on its first row. Calling it makes them to all the rows.

    `source` describes the changed rows, so it lacks the columns that were only stated for the shape. `finds_steps`
    is false for a row that is left as it is, or only lists some texts beside its problem.
    """

    def __init__(self, first: Row, source: Source) -> None:
        self._first, self._changes = first, list[_Change]()
        self._columns, self._separator = dict(source.columns or {}), source.step_separator
        paths = tuple(self._columns.values())
        if paths:
            self._then(lambda row: [with_paths(row, paths)])
        if key := solutions_key(self._fields, self._columns, source):
            self._part_solutions(key, paths)
        gathered = self._gather_steps()
        is_stated = "solutions" in (source.columns or ())
        self.finds_steps = bool(gathered or (key and (is_stated or self._separator == source.step_separator)))
        for one, many in (("step", "steps"), ("label", "labels")):
            if key_of(gathered, self._columns.get(one, "")):
                self._columns[many] = self._columns.pop(one)
        if name := next((name for name in SHAPE_COLUMNS if name in self._columns), None):
            column = self._columns[name]
            raise InputError(f"{first.origin}: {column!r}, stated for {name!r}, is missing or holds something else.")
        self.source = source.model_copy(update={"columns": self._columns or None, "step_separator": self._separator})

    def __call__(self, rows: Iterator[Row]) -> Iterator[Row]:
        return reduce(lambda changed, change: change(changed), self._changes, rows)

    @property
    def _fields(self) -> dict[str, Any]:
        return self._first.fields or {}

    def _then(self, reshape: Callable[[Row], Iterable[Row]]) -> None:
        self._changes.append(partial(_each, reshape))
        self._first = next(_each(reshape, iter([self._first])))

    def _part_solutions(self, key: str, paths: tuple[str, ...]) -> None:
        columns = self._columns = {ours: path for ours, path in self._columns.items() if key_of([key], path) is None}
        item = next(iter(as_list(listed(self._fields[key]))), None)
        steps = find_key(item, columns, "steps", *SOLUTION, *TEXT) if isinstance(item, dict) else key
        self._then(partial(each_solution, key, dict(columns)))
        self._then(lambda row: [with_paths(row, paths)])  # these may lead into a solution
        if steps is not None:
            columns.setdefault("steps", steps)
            if isinstance(self._fields.get(steps), str):  # as in the formats of samples
                self._separator = self._separator or "\n\n"

    def _gather_steps(self) -> Collection[str]:
        """Arrange for the steps to come in a list of strings, and return the keys that become lists with them."""
        fields, columns = self._fields, self._columns
        key = find_key(fields, columns, "steps", *STEPS)
        if key and isinstance(steps := fields[key], list) and "step" not in columns:
            if has_step_objects(steps):
                self._then(partial(from_objects, key, dict(columns)))
                return list(steps[0])
            if steps and isinstance(steps[0], list):
                self._then(partial(from_lines, key))
            return ()
        step, number = step_and_number(fields, columns)
        is_whole = find_key(fields, columns, *_OTHER_SOLUTIONS) or f" {MARKER}" in str(fields.get("input"))
        if step and ("step" in columns or not (self._separator or is_whole or (key and not number))):
            self._changes.append(partial(from_rows, step, number, dict(columns)))
            if number:
                columns.pop("step_number", None)
            return fields
        if not key and find_key(families := families_of(fields), columns, "steps", "step"):
            self._then(partial(from_columns, dict(columns)))
            return families
        return ()


def _each(reshape: Callable[[Row], Iterable[Row]], rows: Iterator[Row]) -> Iterator[Row]:
    """Reshape each good row. One that cannot be reshaped becomes a bad row."""
    for row in rows:
        try:
            yield from [*reshape(row)] if isinstance(row.fields, dict) else [row]
        except InputError as error:
            yield row.refused(str(error))
