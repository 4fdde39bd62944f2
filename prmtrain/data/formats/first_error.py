"""Formats that label a solution by the number of its first wrong step, or by the numbers of all its wrong steps."""

from collections.abc import Mapping
from dataclasses import replace
from types import NoneType
from typing import Any, ClassVar

from prmtrain.data.fields import LABELS, FieldError, fold, heading_number
from prmtrain.data.formats.base import Format, answer_text, get
from prmtrain.data.labels import word_label
from prmtrain.data.rows import Row
from prmtrain.data.step_numbers import step_numbers
from prmtrain.errors import InputError, brief, counted
from prmtrain.types import Label, Trace

_TELLING_ROWS = 5  # fewer say little about what a column holds


class FirstErrorFormat(Format):
    """The steps before the first error are correct, and nothing is known of those after it.

    Subclasses have the same three fields under other names. `counts_from` is set if their publisher says where
    the numbers start; otherwise the user or the file must.
    """

    name = "first_error"
    precedence = 18
    fields = ("problem", "steps", "first_error")
    roles: ClassVar = {"problem": "problem", "steps": "steps", "first_error": "first_error"}
    unless: ClassVar[tuple[str, ...]] = LABELS
    counts_from: ClassVar[int | None] = None
    names_all: ClassVar = False  # whether the steps that are not named are all correct

    def read(self, row: Row) -> list[Trace]:
        problem, key, _ = self.fields
        steps = self.steps(row, key)
        trace = self.trace(row, self.problem(row, problem), steps)
        try:
            errors = self.errors(row, trace)
        except InputError:  # a field that only has the name must not stop a command that can do without labels
            source = self.source
            is_stated = source.format or source.first_step is not None or self.fields[2] in (source.columns or ())
            if is_stated or self.numbering.asks or self.counts_from is not None:
                raise
            errors = None
        if errors is None:
            self.ledger.drop("solutions_left_unlabelled")
            return [replace(trace, extra={**trace.extra, self.fields[2]: row.fields[self.fields[2]]})]
        known = len(steps) if self.names_all or len(errors) != 1 else errors[0] + 1
        labels: list[Label] = [place not in errors if place < known else None for place in range(len(steps))]
        return [replace(trace, labels=labels)]

    def errors(self, row: Row, trace: Trace) -> list[int] | None:
        """Return the wrong steps, from 0, or None if the row does not say."""
        key, steps = self.fields[2], trace.steps
        given, stated = row.fields[key], self.source.columns or {}
        if (numbers := step_numbers(given)) is None:
            if len(quoted := [place for place, step in enumerate(steps) if step.strip() == str(given).strip()]) == 1:
                return quoted
            raise InputError(f"{key!r} must be a step's number, one step's text, or N/A for none, not {brief(given)}")
        usual = self.counts_from if self.source.format or key not in stated else None
        is_odd = (isinstance(given, str) and not numbers) or (len(steps) in numbers and usual == 0)
        start = self.numbering.start(row, self.source.first_step, usual, is_odd=is_odd, is_needed=key in stated)
        if start is None or (usual is None and self.numbering.is_unjudged(given, trace.correct)):
            return None
        if numbers == [0] and start == 1 and self.counts_from != 1 and self.numbering.zero_is_none():
            self.ledger.count("first_errors_of_zero_read_as_none")
            return []
        return self.checked(numbers, start, steps)

    def checked(self, numbers: list[int], start: int, steps: Any) -> list[int]:
        key = self.fields[2]
        for number in numbers:
            if not 0 <= number - start < len(steps):
                size, last = counted(len(steps), "step"), len(steps) - 1 + start
                raise InputError(f"{key!r} is {number}, but with {size} it must be from {start} to {last}, or -1")
            headed = [at for at, step in enumerate(steps, 1) if heading_number(step) == number] if start == 1 else []
            if headed and number not in headed:
                raise InputError(
                    f"{key!r} is {number}, but 'Step {number}:' is entry {headed[0]} of the steps. To join each "
                    "heading to the lines after it, state the steps as numbered(NAME)"
                )
        return sorted({number - start for number in numbers})


class ErrorStepsFormat(FirstErrorFormat):
    """`error_steps` lists the wrong steps, and all the others are correct."""

    name = "error_steps"
    precedence = 19
    fields = ("problem", "steps", "error_steps")
    roles: ClassVar = {"problem": "problem", "steps": "steps", "error_steps": "error_steps"}
    names_all = True


class ProcessBenchFormat(FirstErrorFormat):
    """ProcessBench. `label` is the first wrong step, from 0, or -1 if there is none."""

    name = "processbench"
    precedence = 1
    fields = ("problem", "steps", "label")
    roles: ClassVar = {"problem": "problem"}
    optional = ("final_answer_correct",)
    unless = ()
    counts_from = 0
    _latest_error = -1
    _has_start = False  # whether a row has 0 or -1
    _long_rows = 0  # with more than two steps, and no outcome

    @classmethod
    def fits(cls, own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        """Beside a solution in one string, a single `label` is as a rule its outcome."""
        kinds = (int, float, NoneType, *([] if "input" in row else [str]))  # Math-Shepherd's `label` is text
        return own["label"] in kinds and own["steps"] not in (str, int, float)

    def read(self, row: Row) -> list[Trace]:
        given, is_stated = (
            row.fields["label"],
            self.source.first_step is not None or "label" in (self.source.columns or ()),
        )
        if not is_stated and isinstance(given, str | None) and (not given or step_numbers(given) != []):
            advice = "If it numbers the first wrong step, state --first-step 0 or 1"
            raise FieldError(f"'label' must be an integer, not {'null' if given is None else brief(given)}", advice)
        outcome = get(row.fields, "final_answer_correct", bool, optional=True)
        (trace,) = super().read(row)
        error = trace.labels.index(False) if False in trace.labels else -1
        if self.source.format is None:
            _check_against_step_labels(trace, error)
        self._latest_error = max(self._latest_error, error)
        self._has_start |= error <= 0
        self._long_rows += len(trace.steps) > 2 and outcome is None
        return [trace if outcome is None else replace(trace, correct=outcome)]

    def ambiguity(self) -> str | None:
        if self._long_rows < _TELLING_ROWS or self.source.first_step is not None:
            return None
        if self._latest_error != 1:
            reason = "'label' is never 0 or -1, so it may count from 1. Say where it starts with --first-step"
            return None if self._has_start or "label" in (self.source.columns or ()) else reason
        return (
            "'label' is never above 1, so it may be each solution's outcome, though in the processbench format it is "
            "the first wrong step. Say which with --column correct=label or --format processbench, or in a source's "
            "`columns` or `format`"
        )


class BigBenchMistakeFormat(FirstErrorFormat):
    """BIG-Bench Mistake. `mistake_index` is the first wrong step, from 0, or null if there is none."""

    name = "bigbench_mistake"
    precedence = 7
    fields = ("input", "steps", "mistake_index")
    roles: ClassVar = {"input": "problem"}
    optional = ("target",)
    unless = ()
    counts_from = 0

    @classmethod
    def fits(cls, own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        """A row that has `problem` in place of `input` is one of ours, whose other fields pass through."""
        names = {*map(fold, row)}
        return "input" in names or "problem" not in names

    def read(self, row: Row) -> list[Trace]:
        (trace,), gold = super().read(row), answer_text(row.fields, "target")
        return [trace if gold is None else replace(trace, gold_answer=gold, correct=trace.answer == gold)]


class PRMBenchFormat(ErrorStepsFormat):
    """PRMBench. `error_steps` counts from 1, and some of its numbers are past the last step."""

    name = "prmbench"
    precedence = 8
    fields = ("modified_question", "modified_process", "error_steps")
    roles: ClassVar = {}
    optional = passed_on = ("idx", "classification")
    unless = ()
    counts_from = 1

    def read(self, row: Row) -> list[Trace]:
        get(row.fields, "error_steps", list)
        (trace,) = super().read(row)
        if "id" not in row.fields and "idx" in row.fields:  # `idx` repeats across classes
            trace = replace(trace, id=f"{row.fields.get('classification')}_{row.fields['idx']}")
        return [trace]

    def checked(self, numbers: list[int], start: int, steps: Any) -> list[int]:
        if any(number < start for number in numbers):
            raise InputError(f"'error_steps' must hold step numbers from {start}, not {brief(numbers)}")
        self.ledger.count("error_steps_past_the_end_ignored", sum(number - start >= len(steps) for number in numbers))
        return [number - start for number in numbers]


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
