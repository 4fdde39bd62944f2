"""Formats with one solution per row and its steps in a list."""

import re
from dataclasses import replace
from typing import ClassVar

from prmtrain.data.formats.base import Reader, get, get_integer
from prmtrain.data.rows import Row
from prmtrain.errors import InputError
from prmtrain.types import TRACE_FORMAT_VERSION, Label, Trace

_FOVER_TASK = re.compile(r".*\n\n\*\* Task \*\*\n(.*?)\n\n\*\* Sotluion \*\*\n", re.DOTALL)


class _ListReader(Reader):
    """`fields` names the problem, the steps and the labels."""

    unused: ClassVar[tuple[str, ...]] = ()

    def read(self, row: Row) -> list[Trace]:
        problem, steps, labels = self.fields
        given = get(row.fields, labels, list, optional=True)
        return [
            self.trace(
                row,
                get(row.fields, problem, str),
                get(row.fields, steps, list),
                () if given is None else given,
                used=self.unused,
            )
        ]


class TraceReader(_ListReader):
    fields = ("problem", "steps", "labels")
    optional_labels = "labels"

    def read(self, row: Row) -> list[Trace]:
        version = get_integer(row.fields, "format_version", optional=True)
        if version is not None and version > TRACE_FORMAT_VERSION:
            raise InputError(f"the row has format version {version}, from a newer prmtrain. Upgrade prmtrain")
        if row.fields["steps"] == [] and "is_correct" in row.fields:  # one of PRM800K's scored samples
            self.counts["samples_without_steps"] += 1
            row = replace(row, fields=row.fields | {"steps": [""]})
        return super().read(row)


class TRLReader(_ListReader):
    fields = ("prompt", "completions", "labels")
    optional_labels = "labels"


class FoVerReader(_ListReader):
    """Despite the name `error_labels`, true means correct. Labels are local, so nothing is cut at an error."""

    fields = ("problem", "solution_steps", "error_labels")
    optional_labels = "error_labels"
    unused = ("messages", "messages_for_prediction")  # the same text again, as a conversation


def fover_instruction(row: Row | None) -> str | None:
    """The task's text in the first turn of a row's conversation, if it has one."""
    try:
        turn = next(turn for turn in row.fields["messages"] if turn["role"] == "user")  # type: ignore[union-attr]
        return found[1] if (found := _FOVER_TASK.match(turn["content"])) else None
    except (AttributeError, KeyError, TypeError, StopIteration):
        return None


class ProcessBenchReader(Reader):
    """`label` is the first wrong step, from 0, or -1. Nothing is known of the steps after it."""

    fields = ("problem", "steps", "label")

    def read(self, row: Row) -> list[Trace]:
        steps, error = get(row.fields, "steps", list), get_integer(row.fields, "label")
        if not -1 <= error < len(steps):
            raise InputError(f"'label' is {error}, but with {len(steps)} steps it must be from -1 to {len(steps) - 1}")
        labels: list[Label] = [True] * len(steps)
        if error >= 0:
            labels[error:] = [False] + [None] * (len(steps) - error - 1)
        trace = self.trace(row, get(row.fields, "problem", str), steps, labels, used=["final_answer_correct"])
        outcome = get(row.fields, "final_answer_correct", bool, optional=True)
        return [trace if outcome is None else replace(trace, correct=outcome)]
