"""From tables of other shapes to rows that hold one solution each, with its steps in a list.

A file may keep its rows under keys, several solutions in a row, or a solution's steps in rows, columns or objects of
their own. Each function here undoes one of those, whatever the fields are called. The first row says which apply.
"""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, islice, pairwise
from typing import Any

from prmtrain.config.recipe import Source
from prmtrain.data.fields import LABELS, MARKER, PROBLEMS, SOLUTIONS, STEPS, fold, key_of
from prmtrain.data.paths import first_name, with_paths
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief

SHAPE_COLUMNS = ("solutions", "step", "step_number")  # what `columns` may state here, beside the formats' fields

_SOLUTION = (*STEPS, *SOLUTIONS)
_STEP = ("step", "step_text", "step_content")
_TEXT = ("text", "content")  # these hold a step only in a step's object, or beside its number
_NUMBER = ("step_number", "step_index", "step_idx", "step_num", "step_no", "step_nr", "step_id", "step_#", "step_no.")
_ID = ("id", "trace_id", "solution_id", "sample_id", "response_id")
# The names of what each step has, by our name for the list of them.
_OF_A_STEP = {
    "steps": (*_STEP, *_TEXT),
    "labels": ("label", "labels", "step_label", "step_correct", "verdict"),
    "ratings": ("rating", "step_rating"),
    "step_scores": ("score", "step_score"),
}
_OUTCOMES = ("correct", "is_correct", "correct?", "is_correct?")  # these are labels if each step has its own
_OF_A_TRACE = ("id", "answer", "gold_answer", *PROBLEMS)
_OF_A_SOLUTION = ("answer", "pred", "score", "prm_score", "orm_score", "first_error", *_OUTCOMES)
_NUMBERED = re.compile(r"(?:step_?(\d{1,5})_(\w+)|(\D+?)_?(\d{1,5}))")
_SPLIT = re.compile(r"(train(ing)?|test|val(id(ation)?)?|dev|eval)(_[a-z_]+)?")
_SOLUTION_NAME = re.compile(r"model|generator|sample|solution|trace|attempt|run")
_OTHER_SOLUTIONS = ("process", "conversations", "messages", "next_response")  # of formats that need no shape

_Columns = dict[str, str]
_Change = Callable[[Iterator[Row]], Iterator[Row]]


def under_keys(rows: Iterator[Row], columns: Mapping[str, str]) -> Iterator[Row]:
    """Yield a file's rows or, if it is one object without a problem, the rows under its keys."""
    head = list(islice(rows, 1))
    names = {first_name(columns["problem"])} if "problem" in columns else {*PROBLEMS}

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and not names.isdisjoint(map(fold, value))

    whole = head[0].fields if head and isinstance(head[0].fields, dict) and "solutions" not in columns else {}
    held = {key: value for key, value in whole.items() if any(map(is_row, _as_list(value)))}
    own = {*names, *_SOLUTION, *map(first_name, columns.values())}
    if is_keyed := bool(held) and own.isdisjoint(map(fold, whole)):
        head += islice(rows, 1)
    if not is_keyed or len(head) > 1:
        yield from chain(head, rows)
        return
    if sum(bool(_SPLIT.fullmatch(fold(key))) for key in held) > 1:
        choice = f"--column solutions={next(iter(held))}"
        raise InputError(f"{head[0].source} holds the splits {', '.join(held)}. Choose one, as with {choice}.")
    kinds = {*map(type, held.values())}
    held = {key: value for key, value in whole.items() if key in held or (len(held) > 1 and type(value) in kinds)}
    notes = (*head[0].notes, *["keys_not_read"] * (len(whole) - len(held)))
    for key, value in held.items():
        for place, fields in enumerate(_as_list(value)):
            yield replace(head[0], fields=fields, part=f"{key}/{place}" if type(value) is list else key, notes=notes)
            notes = ()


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
        if key := _solutions_key(self._fields, self._columns, source):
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
        item = next(iter(_as_list(_listed(self._fields[key]))), None)
        steps = _find(item, columns, "steps", *_SOLUTION, *_TEXT) if isinstance(item, dict) else key
        self._then(partial(_solutions, key, dict(columns)))
        self._then(lambda row: [with_paths(row, paths)])  # these may lead into a solution
        if steps is not None:
            columns.setdefault("steps", steps)
            if isinstance(self._fields.get(steps), str):  # as in the formats of samples
                self._separator = self._separator or "\n\n"

    def _gather_steps(self) -> Collection[str]:
        """Arrange for the steps to come in a list of strings, and return the keys that become lists with them."""
        fields, columns = self._fields, self._columns
        key = _find(fields, columns, "steps", *STEPS)
        if key and isinstance(steps := fields[key], list) and "step" not in columns:
            if _has_step_objects(steps):
                self._then(partial(_from_objects, key, dict(columns)))
                return list(steps[0])
            if steps and isinstance(steps[0], list):
                self._then(partial(_from_lines, key))
            return ()
        step, number = _step_and_number(fields, columns)
        is_whole = _find(fields, columns, *_OTHER_SOLUTIONS) or f" {MARKER}" in str(fields.get("input"))
        if step and ("step" in columns or not (self._separator or is_whole or (key and not number))):
            self._changes.append(partial(_from_rows, step, number, dict(columns)))
            if number:
                columns.pop("step_number", None)
            return fields
        if not key and _find(families := _families(fields), columns, "steps", "step"):
            self._then(partial(_from_columns, dict(columns)))
            return families
        return ()


def _each(reshape: Callable[[Row], Iterable[Row]], rows: Iterator[Row]) -> Iterator[Row]:
    """Reshape each good row. One that cannot be reshaped becomes a bad row."""
    for row in rows:
        try:
            yield from [*reshape(row)] if isinstance(row.fields, dict) else [row]
        except InputError as error:
            yield row.refused(str(error))


def _find(fields: Collection[str], columns: _Columns, *names: str) -> str | None:
    """Return the key that is stated for one of `names`, or else the first of them that the row has unclaimed."""
    if stated := [columns[name] for name in names if name in columns]:
        return key_of(fields, stated[0])
    taken = {*map(fold, columns.values())}
    return next((key for name in names if name not in taken and (key := key_of(fields, name))), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


# Several solutions in a row.


def _listed(value: Any) -> Any:
    """Return objects that are kept under names as a list, each with its `name`, and anything else as it is."""
    is_named = isinstance(value, dict) and all(isinstance(each, dict) for each in value.values())
    return [{"name": name} | each for name, each in value.items()] if is_named else value


def _solutions_key(fields: dict[str, Any], columns: _Columns, source: Source) -> str | None:
    """Return the key of a list of whole solutions, or None if the row has only one."""

    def holds_objects(key: str) -> bool:
        item = next(iter(items), None) if isinstance(items := _listed(fields[key]), list) else None
        return isinstance(item, dict) and not _has_step_objects([item]) and bool(_find(item, own, "steps", *_SOLUTION))

    def holds_lists(key: str | None) -> bool:
        return key is not None and isinstance(fields[key], list) and any(type(each) is list for each in fields[key])

    if "solutions" in columns:
        return _find(fields, columns, "solutions")
    if source.format not in (None, "trace"):
        return None
    if "response" in columns and not (_find(fields, columns, "pred") and _find(fields, columns, "score")):
        return _find(fields, columns, "response")  # with those two, it is the qwen_samples format
    key = _find(fields, columns, "steps", *STEPS)
    own = {} if key else columns
    if key is not None:
        return (
            key if holds_objects(key) or (holds_lists(key) and holds_lists(_find(fields, columns, *LABELS))) else None
        )
    found = [] if source.step_separator and _find(fields, columns, *SOLUTIONS) else [*filter(holds_objects, fields)]
    return found[0] if len(found) == 1 else None


def _solutions(key: str, columns: _Columns, row: Row) -> Iterator[Row]:
    """Yield a row for each solution, with the fields that they share. A list of outcomes or labels is dealt out."""
    shared = dict(row.fields)
    if not (items := _listed(shared.pop(key_of(shared, key), None))) or not isinstance(items, list):
        raise InputError(f"{key!r} must list at least one solution, not {brief(items)}")
    ours = {fold(theirs): name for name, theirs in columns.items()}
    dealt, notes = {}, row.notes
    for name, value in list(shared.items()):
        meaning = ours.get(fold(name), fold(name))
        if any(
            isinstance(each, dict) and _find(each, {}, *PROBLEMS[:2])
            for each in _as_list(value)[:1]
            if type(value) is list
        ):
            del shared[name]  # another split
            notes += ("keys_not_read",)
        elif isinstance(value, list) and meaning in (*_OF_A_SOLUTION, *LABELS, "step_scores", "error_steps"):
            if len(value) != len(items) or (meaning in LABELS and not any(type(each) is list for each in value)):
                if meaning == "answer":
                    continue
                raise InputError(f"{name!r} must have an entry for each of the {len(items)} solutions in {key!r}")
            dealt[name] = shared.pop(name)
        elif meaning == "answer" and "answer" not in columns and not _find(shared, columns, "gold_answer"):
            shared["gold_answer"] = shared.pop(name)  # one answer for all the solutions is the problem's
    for place, item in enumerate(items):
        own = {name: values[place] for name, values in dealt.items()} | (item if type(item) is dict else {key: item})
        fields = {f"input_{name}" if name in own else name: value for name, value in shared.items()} | own
        if (name := _find(shared, columns, "id")) and shared[name] is not None:
            fields[name] = f"{shared[name]}/{own.get(name, place)}"
        yield replace(row, fields=fields, part=f"{row.part}/{place}".lstrip("/"), notes=() if place else notes)


# A solution's steps in objects, lists, columns or rows of their own.


def _has_step_objects(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict) or _find(first, {}, "role", "from"):
        return False
    return any(isinstance(first.get(key_of(first, name)), str) for name in _OF_A_STEP["steps"])


def _from_objects(key: str, columns: _Columns, row: Row) -> list[Row]:
    """Read `steps: [{text, label}, ...]`. Each field of the objects becomes a list."""
    rest = dict(row.fields)
    if not isinstance(items := rest.get(key), list) or not all(isinstance(item, dict) for item in items):
        return [row]
    lists = {name: [item.get(name) for item in items] for name in dict.fromkeys(chain(*items))}
    texts = {name: values for name, values in lists.items() if isinstance(values[0], str)}
    if name := _find(texts, {}, *_OF_A_STEP["steps"]):
        rest[key] = lists.pop(name)
    return [_with_lists(row, rest, lists, columns | {"steps": key})]


def _from_lines(key: str, row: Row) -> list[Row]:
    """Read steps that are lists of lines."""
    steps = _as_list(row.fields.get(key))
    if not all(type(step) is list and all(isinstance(line, str) for line in step) for step in steps):
        return [row]
    notes = (*row.notes, *["lists_of_lines_joined_into_a_step"] * len(steps))
    return [replace(row, fields=row.fields | {key: [*map("\n".join, steps)]}, notes=notes)]


def _families(fields: Mapping[str, Any]) -> dict[str, dict[int, str]]:
    """Return the keys that have a number, such as `label_2` or `step_2_label`, by their name and then their number."""
    families: dict[str, dict[int, str]] = {}
    for key in fields:
        if found := _NUMBERED.fullmatch(fold(key)):
            families.setdefault("step" if found[2] in _TEXT else found[2] or found[3], {})[
                int(found[1] or found[4])
            ] = key
    return families


def _from_columns(columns: _Columns, row: Row) -> list[Row]:
    """Read `step_1, label_1, step_2, label_2, ...`. A short solution leaves the last columns empty."""
    families, rest = _families(row.fields), dict(row.fields)
    steps = families.get(str(_find(families, columns, "steps", "step")), {})
    filled = [number for number in sorted(steps) if not _is_empty(rest[steps[number]])]
    if gaps := [number for number in range(min([1, *steps]), max(filled, default=0)) if number not in filled]:
        raise InputError(f"step {gaps[0]} is empty or missing, but a later step is not")
    lists = {}
    for name, keys in families.items():
        if keys is steps or keys.keys() == steps.keys() or _find({name: None}, columns, *chain(*_OF_A_STEP.values())):
            values = {number: rest.pop(key) for number, key in keys.items()}
            lists[name] = [values.pop(number, None) for number in filled]
            if stray := [keys[number] for number, value in values.items() if not _is_empty(value)]:
                raise InputError(f"{stray[0]!r} is filled in, but that step has no text")
    return [_with_lists(row, rest, lists, columns)]


def _is_empty(value: Any) -> bool:
    return value is None or str(value).strip() in ("", "nan", "NaN")  # as pandas leaves it


def _step_and_number(fields: dict[str, Any], columns: _Columns) -> tuple[str | None, str | None]:
    """Return the keys of the text and the number, if the row holds one step. `step` may be either."""
    number = _find(fields, columns, "step_number", *_NUMBER)
    own = _find(fields, columns, "step") if number is None and "step" not in columns else None
    if own and _place(fields[own]) is not None and _find(fields.keys() - {own}, columns, "steps", *_STEP, *_TEXT):
        number = own
    step = _find(fields.keys() - {number or ""}, columns, "step", "steps", *_STEP, *(_TEXT if number else ()))
    value = fields.get(step or "")
    return step if isinstance(value, str) or (number and value is None) else None, number


def _from_rows(step: str, number: str | None, columns: _Columns, rows: Iterator[Row]) -> Iterator[Row]:
    """Read a row for each step. The whole table is held in memory, since a trace's rows need not be neighbours."""
    read = list(rows)
    good = [row for row in read if isinstance(row.fields, dict)]
    groups, keys = _groups(good, number, columns), dict.fromkeys(chain(*(row.fields for row in good)))
    doubted = _beside_bad_rows(read, groups, both_sides=number is None)
    yield from (row for row in read if not isinstance(row.fields, dict))
    named = (_find(keys, columns, ours, *theirs) for ours, theirs in _OF_A_STEP.items() if ours in LABELS)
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


def _groups(rows: list[Row], number: str | None, columns: _Columns) -> list[list[Row]]:
    """Return each solution's rows in order: those with one problem and id or, without ids, a run of rising numbers.

    As in a spreadsheet, a row may leave out the id and the problem that an earlier row has.
    """
    groups: dict[tuple[str, str], list[Row]] = {}
    problems: dict[str | None, Any] = {}  # by id
    name, last, runs = None, None, 0
    for row in rows:
        fields, place = row.fields, _place(row.fields.get(number))
        ids = [fields[key] for each in _ID if (key := _find(fields, columns, each))]
        if (problem := fields.get(_find(fields, columns, *PROBLEMS))) is not None or ids.count(None) < len(ids):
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
    if fold(key) in (*_OF_A_TRACE, *_OUTCOMES):  # these may stand in the last row only
        values = [value for value in values if value is not None]
    return any(value is not None and value != values[0] for value in values[1:])


def _with_lists(row: Row, rest: dict[str, Any], lists: dict[str, list[Any]], columns: _Columns) -> Row:
    """Return the row with the fields `rest`, and the lists that have an entry for each step under our names."""
    stated = {*columns, *(many for one, many in (("step", "steps"), ("label", "labels")) if one in columns)}
    names: dict[str, str] = {}
    for ours, theirs in _OF_A_STEP.items():
        is_labelled = ours in LABELS and not {*stated, *names.values()}.isdisjoint(LABELS)
        key = _find(lists, columns, *theirs, *(_OUTCOMES if ours == "labels" else ()))
        if key and not (is_labelled or ours in stated or key_of(rest, ours)):
            names[key] = ours
    own = {names.get(key) or (f"step_{key}" if key in rest else key): values for key, values in lists.items()}
    return replace(row, fields=rest | own)
