"""A solution whose steps are in objects, lists, columns or rows of their own, gathered into one row with lists."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

from prmtrain.data.fields import LABELS, PROBLEMS, find_key, fold, key_of
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief

_STEP = ("step", "step_text", "step_content")
TEXT = ("text", "content")  # these hold a step only in a step's object, or beside its number
_NUMBER = ("step_number", "step_index", "step_idx", "step_num", "step_no", "step_nr", "step_id", "step_#", "step_no.")
_ID = ("id", "trace_id", "solution_id", "sample_id", "response_id")
# The names of what each step has, by our name for the list of them.
_OF_A_STEP = {
    "steps": (*_STEP, *TEXT),
    "labels": ("label", "labels", "step_label", "step_correct", "verdict"),
    "ratings": ("rating", "step_rating"),
    "step_scores": ("score", "step_score"),
}
OUTCOMES = ("correct", "is_correct", "correct?", "is_correct?")  # these are labels if each step has its own
_OF_A_TRACE = ("id", "answer", "gold_answer", *PROBLEMS)
_NUMBERED = re.compile(r"(?:step_?(\d{1,5})_(\w+)|(\D+?)_?(\d{1,5}))")
_SOLUTION_NAME = re.compile(r"model|generator|sample|solution|trace|attempt|run")

Columns = dict[str, str]


def has_step_objects(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict) or find_key(first, {}, "role", "from"):
        return False
    return any(isinstance(first.get(key_of(first, name)), str) for name in _OF_A_STEP["steps"])


def from_objects(key: str, columns: Columns, row: Row) -> list[Row]:
    """Read `steps: [{text, label}, ...]`. Each field of the objects becomes a list."""
    rest = dict(row.fields)
    if not isinstance(items := rest.get(key), list) or not all(isinstance(item, dict) for item in items):
        return [row]
    lists = {name: [item.get(name) for item in items] for name in dict.fromkeys(chain(*items))}
    texts = {name: values for name, values in lists.items() if isinstance(values[0], str)}
    if name := find_key(texts, {}, *_OF_A_STEP["steps"]):
        rest[key] = lists.pop(name)
    return [_with_lists(row, rest, lists, columns | {"steps": key})]


def from_lines(key: str, row: Row) -> list[Row]:
    """Read steps that are lists of lines."""
    steps = as_list(row.fields.get(key))
    if not all(type(step) is list and all(isinstance(line, str) for line in step) for step in steps):
        return [row]
    notes = (*row.notes, *["lists_of_lines_joined_into_a_step"] * len(steps))
    return [replace(row, fields=row.fields | {key: [*map("\n".join, steps)]}, notes=notes)]


def families_of(fields: Mapping[str, Any]) -> dict[str, dict[int, str]]:
    """Return the keys that have a number, such as `label_2` or `step_2_label`, by their name and then their number."""
    families: dict[str, dict[int, str]] = {}
    for key in fields:
        if found := _NUMBERED.fullmatch(fold(key)):
            families.setdefault("step" if found[2] in TEXT else found[2] or found[3], {})[int(found[1] or found[4])] = (
                key
            )
    return families


def from_columns(columns: Columns, row: Row) -> list[Row]:
    """Read `step_1, label_1, step_2, label_2, ...`. A short solution leaves the last columns empty."""
    families, rest = families_of(row.fields), dict(row.fields)
    steps = families.get(str(find_key(families, columns, "steps", "step")), {})
    filled = [number for number in sorted(steps) if not _is_empty(rest[steps[number]])]
    if gaps := [number for number in range(min([1, *steps]), max(filled, default=0)) if number not in filled]:
        raise InputError(f"step {gaps[0]} is empty or missing, but a later step is not")
    lists = {}
    for name, keys in families.items():
        if (
            keys is steps
            or keys.keys() == steps.keys()
            or find_key({name: None}, columns, *chain(*_OF_A_STEP.values()))
        ):
            values = {number: rest.pop(key) for number, key in keys.items()}
            lists[name] = [values.pop(number, None) for number in filled]
            if stray := [keys[number] for number, value in values.items() if not _is_empty(value)]:
                raise InputError(f"{stray[0]!r} is filled in, but that step has no text")
    return [_with_lists(row, rest, lists, columns)]


def _is_empty(value: Any) -> bool:
    return value is None or str(value).strip() in ("", "nan", "NaN")  # as pandas leaves it


def step_and_number(fields: dict[str, Any], columns: Columns) -> tuple[str | None, str | None]:
    """Return the keys of the text and the number, if the row holds one step. `step` may be either."""
    number = find_key(fields, columns, "step_number", *_NUMBER)
    own = find_key(fields, columns, "step") if number is None and "step" not in columns else None
    if own and _place(fields[own]) is not None and find_key(fields.keys() - {own}, columns, "steps", *_STEP, *TEXT):
        number = own
    step = find_key(fields.keys() - {number or ""}, columns, "step", "steps", *_STEP, *(TEXT if number else ()))
    value = fields.get(step or "")
    return step if isinstance(value, str) or (number and value is None) else None, number


def from_rows(step: str, number: str | None, columns: Columns, rows: Iterator[Row]) -> Iterator[Row]:
    """Read a row for each step. The whole table is held in memory, since a trace's rows need not be neighbours."""
    read = list(rows)
    good = [row for row in read if isinstance(row.fields, dict)]
    groups, keys = _groups(good, number, columns), dict.fromkeys(chain(*(row.fields for row in good)))
    doubted = _beside_bad_rows(read, groups, both_sides=number is None)
    yield from (row for row in read if not isinstance(row.fields, dict))
    named = (find_key(keys, columns, ours, *theirs) for ours, theirs in _OF_A_STEP.items() if ours in LABELS)
    of_steps = {step, number, *named} | {key for key in keys for group in groups if _varies(key, group)}
    start = 0 if any(_place(row.fields.get(number)) == 0 for row in good) else 1
    for group in groups:
        lists: dict[Any, list[Any]] = {key: [row.fields.get(key) for row in group] for key in keys}
        notes = (*chain(*(row.notes for row in group)), *["rows_joined_to_the_step_before"] * (len(group) - 1))
        whole = replace(group[0], fields=dict(lists), notes=notes)
        if not doubted.isdisjoint(map(id, group)):
            yield whole.refused("a row next to this solution's cannot be read, and may be one of its steps")
            continue
        if number is not None and [*map(_place, lists.pop(number))] != [*range(start, start + len(group))]:
            yield whole.refused(
                f"this solution's steps are numbered {brief(whole.fields[number])}, and must run from {start} without "
                "gaps or repeats. A solution is the rows with one problem and id; state that with --column id=NAME"
            )
            continue
        filled = {key: [each for each in lists.pop(key) if each is not None] for key in keys if key not in of_steps}
        yield _with_lists(whole, {key: values[0] if values else None for key, values in filled.items()}, lists, columns)


def _beside_bad_rows(rows: list[Row], groups: list[list[Row]], *, both_sides: bool) -> set[int]:
    """Return the `id` of each row whose solution may go on in a bad row. Step numbers show a missing first step."""
    places = {id(row): place for place, row in enumerate(row for row in rows if isinstance(row.fields, dict))}
    bad = [place for place, row in enumerate(rows) if id(row) not in places]
    if bad and any(max(own := [places[id(row)] for row in group]) - min(own) >= len(group) for group in groups):
        cause = rows[bad[0]].error or "a row must be an object"
        raise InputError(
            f"{rows[bad[0]].origin}: {cause}. It cannot be skipped, since it may be a step of any solution."
        )
    return {id(row) for place in bad for row in rows[max(place - 1, 0) : place + 1 + both_sides]}


def _groups(rows: list[Row], number: str | None, columns: Columns) -> list[list[Row]]:
    """Return each solution's rows in order: those with one problem and id or, without ids, a run of rising numbers.

    As in a spreadsheet, a row may leave out the id and the problem that an earlier row has.
    """
    groups: dict[tuple[str, str], list[Row]] = {}
    problems: dict[str | None, Any] = {}  # by id
    name, last, runs = None, None, 0
    for row in rows:
        fields, place = row.fields, _place(row.fields.get(number))
        ids = [fields[key] for each in _ID if (key := find_key(fields, columns, each))]
        if (problem := fields.get(find_key(fields, columns, *PROBLEMS))) is not None or ids.count(None) < len(ids):
            name = repr(ids) if ids.count(None) < len(ids) else None
        is_new = problem not in (None, problems.get(name))
        runs += is_new or (place is not None and last is not None and place <= last)
        problems[name], last = problems.get(name) if problem is None else problem, place
        groups.setdefault((repr(problems[name]), name or str(runs)), []).append(row)
    if number is None and name and len({problem for problem, _ in groups}) < len(groups) == len(rows):
        raise InputError(f"{rows[0].source}: each step has its own id. State the solution's with --column id=NAME.")
    if number is None and name is None:
        _refuse_counters(groups.values())
    return [sorted(group, key=lambda row: _place(row.fields.get(number)) or 0) for group in groups.values()]


def _refuse_counters(groups: Iterable[list[Row]]) -> None:
    """Refuse rows that were grouped by their problem alone, if a column shows several solutions in a group."""
    for rows in groups:
        for key in rows[0].fields:
            places = [_place(row.fields.get(key)) for row in rows]
            steps = {
                after - before if after != places[0] else 0
                for before, after in pairwise(places)
                if before is not None and after is not None
            }
            restarts = None not in places and places[0] in (0, 1) and 2 in places and steps == {0, 1}
            if restarts or (_SOLUTION_NAME.search(fold(key)) and _varies(key, rows)):
                raise InputError(
                    f"{rows[0].origin}: these rows may hold several solutions to one problem. State {key!r} with "
                    f"--column step_number={shlex.quote(key)} if it numbers the steps, and otherwise as the `id`."
                )


def _place(number: Any) -> int | None:
    found = re.fullmatch(r"(?:step)?\s*(\d{1,9})(?:\.0?)?", str(number).strip().lower())
    return int(found[1]) if found else None


def _varies(key: str, group: list[Row]) -> bool:
    """Return whether a field belongs to the steps. One that belongs to the trace may be empty after its first row."""
    values = [row.fields.get(key) for row in group]
    if fold(key) in (*_OF_A_TRACE, *OUTCOMES):  # these may stand in the last row only
        values = [value for value in values if value is not None]
    return any(value is not None and value != values[0] for value in values[1:])


def _with_lists(row: Row, rest: dict[str, Any], lists: dict[str, list[Any]], columns: Columns) -> Row:
    """Return the row with the fields `rest`, and the lists that have an entry for each step under our names."""
    stated = {*columns, *(many for one, many in (("step", "steps"), ("label", "labels")) if one in columns)}
    names: dict[str, str] = {}
    for ours, theirs in _OF_A_STEP.items():
        is_labelled = ours in LABELS and not {*stated, *names.values()}.isdisjoint(LABELS)
        key = find_key(lists, columns, *theirs, *(OUTCOMES if ours == "labels" else ()))
        if key and not (is_labelled or ours in stated or key_of(rest, ours)):
            names[key] = ours
    own = {names.get(key) or (f"step_{key}" if key in rest else key): values for key, values in lists.items()}
    return replace(row, fields=rest | own)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
