"""Formats with one solution per row and its steps in a list."""

from collections.abc import Mapping
from dataclasses import replace
from types import NoneType
from typing import Any, ClassVar

from prmtrain.data.fields import LABELS, fold
from prmtrain.data.formats.base import Format, get, get_integer
from prmtrain.data.labels import word_label
from prmtrain.data.rows import Row
from prmtrain.errors import InputError
from prmtrain.types import TRACE_FORMAT_VERSION, Label, Trace

_TELLING_ROWS = 5  # fewer say little about what a column holds


class _ListFormat(Format):
    """`fields` names the problem, the steps and the labels."""

    def read(self, row: Row) -> list[Trace]:
        given = get(row.fields, self.fields[2], list, optional=True)
        labels = () if given is None else self.scale.read(given)
        return [self.trace(row, self.problem(row), self.steps(row), labels)]


class TraceFormat(_ListFormat):
    name = "trace"
    precedence = 0
    fields = ("problem", "steps", "labels")
    optional_labels = scaled = "labels"
    roles: ClassVar = {"problem": "problem", "steps": "steps", "labels": "labels"}

    def read(self, row: Row) -> list[Trace]:
        version = get_integer(row.fields, "format_version", optional=True)
        if version is not None and version > TRACE_FORMAT_VERSION:
            raise InputError(f"the row has format version {version}, from a newer prmtrain. Upgrade prmtrain")
        if row.fields["steps"] == [] and "is_correct" in row.fields:  # one of PRM800K's scored samples
            self.ledger.count("samples_without_steps")
            row = replace(row, fields=row.fields | {"steps": [""]})
        return super().read(row)


class TRLFormat(_ListFormat):
    """With any other name for one of its fields, a row is read as a trace."""

    name = "trl"
    precedence = 3
    fields = ("prompt", "completions", "labels")
    optional_labels = scaled = "labels"


class FoVerFormat(_ListFormat):
    """Despite the name `error_labels`, true means correct. Labels are local, so nothing is cut at an error."""

    name = "fover"
    precedence = 2
    fields = ("problem", "solution_steps", "error_labels")
    optional_labels = scaled = "error_labels"
    roles: ClassVar = {"problem": "problem"}
    optional = ("messages", "messages_for_prediction")  # the same text again, as a conversation


class ProcessBenchFormat(Format):
    """`label` is the first wrong step, from 0, or -1. Nothing is known of the steps after it."""

    name = "processbench"
    precedence = 1
    fields = ("problem", "steps", "label")
    roles: ClassVar = {"problem": "problem"}
    optional = ("final_answer_correct",)
    _latest_error, _long_rows = -1, 0

    @staticmethod
    def fits(own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        """Beside a solution in one string, a lone `label` is as a rule its outcome."""
        return own["label"] in (int, float, NoneType) and own["steps"] not in (str, int, float)

    def read(self, row: Row) -> list[Trace]:
        steps, error = self.steps(row), get_integer(row.fields, "label")
        if not -1 <= error < len(steps):
            raise InputError(f"'label' is {error}, but with {len(steps)} steps it must be from -1 to {len(steps) - 1}")
        labels: list[Label] = [True] * len(steps)
        if error >= 0:
            labels[error:] = [False] + [None] * (len(steps) - error - 1)
        trace = self.trace(row, self.problem(row), steps, labels)
        if self.source.format is None:
            _check_against_step_labels(trace, error)
        outcome = get(row.fields, "final_answer_correct", bool, optional=True)
        self._latest_error = max(self._latest_error, error)
        self._long_rows += len(steps) > 2 and outcome is None
        return [trace if outcome is None else replace(trace, correct=outcome)]

    def doubt(self) -> str | None:
        if self._latest_error != 1 or self._long_rows < _TELLING_ROWS:
            return None
        return (
            "'label' is never above 1, so it may be each solution's outcome, though in the processbench format it is "
            "the first wrong step. Say which with --column correct=label or --format processbench, or in a source's "
            "`columns` or `format`"
        )


def _check_against_step_labels(trace: Trace, error: int) -> None:
    """Beside a label for each step, `label` is often the outcome. A 0 among them agrees either way."""
    for key, given in trace.extra.items():
        if type(given) is list and len(given) == len(trace.steps) and fold(key) in LABELS:
            said: list[Any] = [word_label(each) if isinstance(each, str) else each for each in given]
            before = said if error < 0 else said[:error]
            if any(each is False or each == -1 for each in before) or (error >= 0 and said[error] == 1):
                raise InputError(
                    f"'label' is {error}, which as the first wrong step contradicts {key!r}. Say which holds the "
                    f"labels with --column labels={key} or --format processbench, or a source's `columns` or `format`"
                )
