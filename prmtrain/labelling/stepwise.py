"""Rows that bring their steps in a list, under FoVer's names or our own."""

from typing import Any

from prmtrain.data.formats.base import answer_text, get, get_integer, outcome
from prmtrain.data.rows import Row
from prmtrain.errors import InputError
from prmtrain.types import TRACE_FORMAT_VERSION, Trace

LISTS = {"solution_steps": "error_labels", "steps": "labels"}
_OWN = ("id", "problem", "answer", "gold_answer", "correct", "format_version", "labelling")
_CONVERSATIONS = ("messages", "messages_for_prediction")  # the same text again, with the old labels in it


def other_fields(row: Row, *used: str) -> dict[str, Any]:
    known = {*LISTS, *LISTS.values(), *_OWN, *_CONVERSATIONS, *used}
    return {key: value for key, value in row.fields.items() if key not in known}


def row_trace(row: Row, problem: str) -> Trace | None:
    """The row with any labels that it has already; None if it has no steps."""
    fields = row.fields
    if (get_integer(fields, "format_version", optional=True) or 0) > TRACE_FORMAT_VERSION:
        raise InputError("the row has a format version from a newer prmtrain. Upgrade prmtrain")
    key = next((key for key in LISTS if fields.get(key) is not None), None)
    if key is None:
        return None
    return Trace(
        problem,
        get(fields, key, list),
        get(fields, LISTS[key], list, optional=True) or (),
        answer=answer_text(fields, "answer"),
        gold_answer=answer_text(fields, "gold_answer"),
        correct=outcome(fields.get("correct")),
        extra=other_fields(row),
    )
