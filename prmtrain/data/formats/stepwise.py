"""Formats with one solution in each row and its steps in a list: ours, other trainers', and the benchmarks'."""

from collections.abc import Mapping
from dataclasses import replace
from types import NoneType
from typing import Any, ClassVar

from prmtrain.data.fields import LABELS, fold
from prmtrain.data.formats.base import Format, answer_text, get, get_integer
from prmtrain.data.labels import word_label
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief, counted
from prmtrain.types import TRACE_FORMAT_VERSION, Label, Trace

_TELLING_ROWS = 5  # fewer say little about what a column holds


class _ListFormat(Format):
    """A format whose three fields are the problem, the steps and the labels, in that order."""

    def read(self, row: Row) -> list[Trace]:
        problem, steps, _ = self.fields
        labels = self.labels(row)
        return [self.trace(row, self.problem(row, problem), self.steps(row, steps), labels)]


class TraceFormat(_ListFormat):
    """prmtrain's own rows, as `Trace.to_dict` writes them."""

    name = "trace"
    precedence = 0
    fields = ("problem", "steps", "labels")
    label_field = optional_labels = "labels"
    roles: ClassVar = {"problem": "problem", "steps": "steps", "labels": "labels"}

    def read(self, row: Row) -> list[Trace]:
        version = row.fields.get("format_version")
        if version not in (None, 1) and get(row.fields, "format_version", int) > TRACE_FORMAT_VERSION:
            raise InputError(f"the row has format version {version}, from a newer prmtrain. Upgrade prmtrain")
        if row.fields["steps"] == [] and "is_correct" in row.fields:  # one of PRM800K's scored samples
            self.ledger.count("samples_without_steps")
            row = replace(row, fields=row.fields | {"steps": [""]})
        return super().read(row)


class TRLFormat(_ListFormat):
    """TRL's stepwise supervision. With any other name for one of its fields, a row is read in the trace format."""

    name = "trl"
    precedence = 3
    fields = ("prompt", "completions", "labels")
    label_field = optional_labels = "labels"


class FoVerFormat(_ListFormat):
    """FoVer. Despite the name `error_labels`, true means correct. Steps after an error keep their own labels."""

    name = "fover"
    precedence = 2
    fields = ("problem", "solution_steps", "error_labels")
    label_field = optional_labels = "error_labels"
    roles: ClassVar = {"problem": "problem"}
    optional = ("messages", "messages_for_prediction")  # the same text again, as a conversation


class ProcessBenchFormat(Format):
    """ProcessBench. `label` is the first wrong step, from 0, or -1 if there is none."""

    name = "processbench"
    precedence = 1
    fields = ("problem", "steps", "label")
    roles: ClassVar = {"problem": "problem"}
    optional = ("final_answer_correct",)
    _latest_error = -1
    _long_rows = 0  # with more than two steps, and no outcome

    @classmethod
    def fits(cls, own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        """Beside a solution in one string, a single `label` is as a rule its outcome."""
        return own["label"] in (int, float, NoneType) and own["steps"] not in (str, int, float)

    def read(self, row: Row) -> list[Trace]:
        steps, error = self.steps(row, "steps"), get_integer(row.fields, "label")
        if not -1 <= error < len(steps):
            size = counted(len(steps), "step")
            raise InputError(f"'label' is {error}, but with {size} it must be from -1 to {len(steps) - 1}")
        labels = _labels(steps, None if error < 0 else error)
        outcome = get(row.fields, "final_answer_correct", bool, optional=True)
        trace = self.trace(row, self.problem(row, "problem"), steps, labels, correct=outcome)
        if self.source.format is None:
            _check_against_step_labels(trace, error)
        self._latest_error = max(self._latest_error, error)
        self._long_rows += len(steps) > 2 and outcome is None
        return [trace]

    def ambiguity(self) -> str | None:
        if self._latest_error != 1 or self._long_rows < _TELLING_ROWS:
            return None
        return (
            "'label' is never above 1, so it may be each solution's outcome, though in the processbench format it is "
            "the first wrong step. Say which with --column correct=label or --format processbench, or in a source's "
            "`columns` or `format`"
        )


class BigBenchMistakeFormat(Format):
    """BIG-Bench Mistake. `mistake_index` is the first wrong step, from 0, or null if there is none."""

    name = "bigbench_mistake"
    precedence = 7
    fields = ("input", "steps", "mistake_index")
    roles: ClassVar = {"input": "problem"}
    optional = ("target",)

    @classmethod
    def fits(cls, own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        """A row that has `problem` in place of `input` is one of ours, whose other fields pass through."""
        names = {*map(fold, row)}
        return "input" in names or "problem" not in names

    def read(self, row: Row) -> list[Trace]:
        steps, error = self.steps(row, "steps"), get_integer(row.fields, "mistake_index", optional=True)
        if error is not None and not 0 <= error < len(steps):
            raise InputError(f"'mistake_index' is {error}, but the row has {counted(len(steps), 'step')}, from 0")
        trace = self.trace(row, self.problem(row, "input"), steps, _labels(steps, error))
        gold = answer_text(row.fields, "target")
        return [trace if gold is None else replace(trace, gold_answer=gold, correct=trace.answer == gold)]


class PRMBenchFormat(Format):
    """PRMBench. `error_steps` counts from 1 and may name several steps. All the others are correct."""

    name = "prmbench"
    precedence = 8
    fields = ("modified_question", "modified_process", "error_steps")
    optional = passed_on = ("idx", "classification")

    def read(self, row: Row) -> list[Trace]:
        steps, errors = self.steps(row, "modified_process"), get(row.fields, "error_steps", list)
        if not all(type(error) in (int, float) and error >= 1 and error % 1 == 0 for error in errors):
            raise InputError(f"'error_steps' must hold step numbers from 1, not {brief(errors)}")
        wrong = set(errors)
        labels = [number not in wrong for number in range(1, len(steps) + 1)]
        trace = self.trace(row, self.problem(row, "modified_question"), steps, labels)
        self.ledger.count("error_steps_past_the_end_ignored", sum(error > len(steps) for error in errors))
        if "id" not in row.fields and "idx" in row.fields:  # `idx` repeats across classes
            trace = replace(trace, id=f"{row.fields.get('classification')}_{row.fields['idx']}")
        return [trace]


def _labels(steps: list[str], error: int | None) -> list[Label]:
    """Return the labels of a solution whose first wrong step is `error`. Nothing is known of the steps after it."""
    return [True] * len(steps) if error is None else [*[True] * error, False, *[None] * (len(steps) - error - 1)]


def _check_against_step_labels(trace: Trace, error: int) -> None:
    """Refuse a row whose list of step labels contradicts `label`, which is then likely to be its outcome.

    A 0 in the list may mean wrong or neutral, so it contradicts nothing.
    """
    for key, given in trace.extra.items():
        if type(given) is list and len(given) == len(trace.steps) and fold(key) in LABELS:
            said: list[Any] = [word_label(each) if isinstance(each, str) else each for each in given]
            before = said if error < 0 else said[:error]
            if any(each is False or each == -1 for each in before) or (error >= 0 and said[error] == 1):
                raise InputError(
                    f"'label' is {error}, which as the first wrong step contradicts {key!r}. Say which holds the "
                    f"labels with --column labels={key} or --format processbench, or a source's `columns` or `format`"
                )
