"""One object that keeps its rows under keys, and one row that holds several solutions, parted into rows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from prmtrain.config.recipe import Source
from prmtrain.data.fields import LABELS, PROBLEMS, SOLUTIONS, STEPS, find_key, fold, key_of
from prmtrain.data.paths import first_name
from prmtrain.data.rows import Row
from prmtrain.data.shapes.steps import OUTCOMES, Columns, as_list, has_step_objects
from prmtrain.errors import InputError, brief

SOLUTION = (*STEPS, *SOLUTIONS)
_OF_A_SOLUTION = ("answer", "pred", "score", "prm_score", "orm_score", "first_error", *OUTCOMES)
_SPLIT = re.compile(r"(train(ing)?|test|val(id(ation)?)?|dev|eval)(_[a-z_]+)?")


def under_keys(rows: Iterator[Row], columns: Mapping[str, str]) -> Iterator[Row]:
    """Yield a file's rows or, if it is one object without a problem, the rows under its keys."""
    head = list(islice(rows, 1))
    names = {first_name(columns["problem"])} if "problem" in columns else {*PROBLEMS}

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and not names.isdisjoint(map(fold, value))

    whole = head[0].fields if head and isinstance(head[0].fields, dict) and "solutions" not in columns else {}
    held = {key: value for key, value in whole.items() if any(map(is_row, as_list(value)))}
    own = {*names, *SOLUTION, *map(first_name, columns.values())}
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
        for place, fields in enumerate(as_list(value)):
            yield replace(head[0], fields=fields, part=f"{key}/{place}" if type(value) is list else key, notes=notes)
            notes = ()


def listed(value: Any) -> Any:
    """Return objects that are kept under names as a list, each with its `name`, and anything else as it is."""
    is_named = isinstance(value, dict) and all(isinstance(each, dict) for each in value.values())
    return [{"name": name} | each for name, each in value.items()] if is_named else value


def solutions_key(fields: dict[str, Any], columns: Columns, source: Source) -> str | None:
    """Return the key of a list of whole solutions, or None if the row has only one."""

    def holds_objects(key: str) -> bool:
        item = next(iter(items), None) if isinstance(items := listed(fields[key]), list) else None
        return isinstance(item, dict) and not has_step_objects([item]) and bool(find_key(item, own, "steps", *SOLUTION))

    def holds_lists(key: str | None) -> bool:
        return key is not None and isinstance(fields[key], list) and any(type(each) is list for each in fields[key])

    if "solutions" in columns:
        return find_key(fields, columns, "solutions")
    if source.format not in (None, "trace"):
        return None
    if "response" in columns and not (find_key(fields, columns, "pred") and find_key(fields, columns, "score")):
        return find_key(fields, columns, "response")  # with those two, it is the qwen_samples format
    key = find_key(fields, columns, "steps", *STEPS)
    own = {} if key else columns
    if key is not None:
        return (
            key
            if holds_objects(key) or (holds_lists(key) and holds_lists(find_key(fields, columns, *LABELS)))
            else None
        )
    found = [] if source.step_separator and find_key(fields, columns, *SOLUTIONS) else [*filter(holds_objects, fields)]
    return found[0] if len(found) == 1 else None


def each_solution(key: str, columns: Columns, row: Row) -> Iterator[Row]:
    """Yield a row for each solution, with the fields that they share. A list of outcomes or labels is dealt out."""
    shared = dict(row.fields)
    if not (items := listed(shared.pop(key_of(shared, key), None))) or not isinstance(items, list):
        raise InputError(f"{key!r} must list at least one solution, not {brief(items)}")
    ours = {fold(theirs): name for name, theirs in columns.items()}
    dealt, notes = {}, row.notes
    for name, value in list(shared.items()):
        meaning = ours.get(fold(name), fold(name))
        if any(
            isinstance(each, dict) and find_key(each, {}, *PROBLEMS[:2])
            for each in as_list(value)[:1]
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
        elif meaning == "answer" and "answer" not in columns and not find_key(shared, columns, "gold_answer"):
            shared["gold_answer"] = shared.pop(name)  # one answer for all the solutions is the problem's
    for place, item in enumerate(items):
        own = {name: values[place] for name, values in dealt.items()} | (item if type(item) is dict else {key: item})
        fields = {f"input_{name}" if name in own else name: value for name, value in shared.items()} | own
        if (name := find_key(shared, columns, "id")) and shared[name] is not None:
            fields[name] = f"{shared[name]}/{own.get(name, place)}"
        yield replace(row, fields=fields, part=f"{row.part}/{place}".lstrip("/"), notes=() if place else notes)
