"""Formats with one solution per row and its steps in a list."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from prmtrain.data.formats.base import Reader, get, get_integer
from prmtrain.data.rows import Row
from prmtrain.errors import InputError
from prmtrain.types import TRACE_FORMAT_VERSION, Label, Trace


class _ListReader(Reader):
    """`fields` names the problem, the steps and the labels."""

    def read(self, row: Row) -> list[Trace]:
        given = get(row.fields, self.fields[2], list, optional=True)
        labels = () if given is None else self.scale.read(given)
        return [self.trace(row, self.problem(row), self.steps(row), labels)]


class TraceReader(_ListReader):
    fields = ("problem", "steps", "labels")
    optional_labels = scaled = "labels"
    roles: ClassVar = {"problem": "problem", "steps": "steps", "labels": "labels"}

    def read(self, row: Row) -> list[Trace]:
        version = get_integer(row.fields, "format_version", optional=True)
        if version is not None and version > TRACE_FORMAT_VERSION:
            raise InputError(f"the row has format version {version}, from a newer prmtrain. Upgrade prmtrain")
        if row.fields["steps"] == [] and "is_correct" in row.fields:  # one of PRM800K's scored samples
            self.counts["samples_without_steps"] += 1
            row = replace(row, fields=row.fields | {"steps": [""]})
        return super().read(row)


class TRLReader(_ListReader):
    """With any other name for one of its fields, a row is read as a trace."""

    fields = ("prompt", "completions", "labels")
    optional_labels = scaled = "labels"


class FoVerReader(_ListReader):
    """Despite the name `error_labels`, true means correct. Labels are local, so nothing is cut at an error."""

    fields = ("problem", "solution_steps", "error_labels")
    optional_labels = scaled = "error_labels"
    roles: ClassVar = {"problem": "problem"}
    optional = ("messages", "messages_for_prediction")  # the same text again, as a conversation


class ProcessBenchReader(Reader):
    """`label` is the first wrong step, from 0, or -1. Nothing is known of the steps after it."""

    fields = ("problem", "steps", "label")
    roles: ClassVar = {"problem": "problem"}
    optional = ("final_answer_correct",)

    @staticmethod
    def fits(own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        """Beside a solution in one string, a lone `label` is as a rule its outcome."""
        return own["label"] is not list and own["steps"] is not str

    def read(self, row: Row) -> list[Trace]:
        steps, error = self.steps(row), get_integer(row.fields, "label")
        if not -1 <= error < len(steps):
            raise InputError(f"'label' is {error}, but with {len(steps)} steps it must be from -1 to {len(steps) - 1}")
        labels: list[Label] = [True] * len(steps)
        if error >= 0:
            labels[error:] = [False] + [None] * (len(steps) - error - 1)
        trace = self.trace(row, self.problem(row), steps, labels)
        outcome = get(row.fields, "final_answer_correct", bool, optional=True)
        return [trace if outcome is None else replace(trace, correct=outcome)]
