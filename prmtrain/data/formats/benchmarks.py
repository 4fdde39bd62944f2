"""Benchmarks that name the wrong steps of each solution."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from prmtrain.data.fields import fold
from prmtrain.data.formats.base import Format, answer_text, get, get_integer
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.types import Label, Trace


class BigBenchMistakeFormat(Format):
    """`mistake_index` is the first wrong step, from 0, or null. Nothing is known of the steps after it."""

    name = "bigbench_mistake"
    precedence = 7
    fields = ("input", "steps", "mistake_index")
    roles: ClassVar = {"input": "problem"}
    optional = ("target",)

    @staticmethod
    def fits(own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        """A row with our own `problem` is a trace, whose other fields pass through."""
        names = {*map(fold, row)}
        return "input" in names or "problem" not in names

    def read(self, row: Row) -> list[Trace]:
        steps, error = self.steps(row), get_integer(row.fields, "mistake_index", optional=True)
        labels: list[Label] = [True] * len(steps)
        if error is not None:
            if not 0 <= error < len(steps):
                raise InputError(f"'mistake_index' is {error}, but there are {len(steps)} steps, counted from 0")
            labels[error:] = [False] + [None] * (len(steps) - error - 1)
        trace = self.trace(row, self.problem(row), steps, labels)
        gold = answer_text(row.fields, "target")
        return [trace if gold is None else replace(trace, gold_answer=gold, correct=trace.answer == gold)]


class PRMBenchFormat(Format):
    """`error_steps` counts from 1 and may name several steps. All the others are correct."""

    name = "prmbench"
    precedence = 8
    fields = ("modified_question", "modified_process", "error_steps")
    optional = passed_on = ("idx", "classification")

    def read(self, row: Row) -> list[Trace]:
        fields = row.fields
        steps, errors = self.steps(row), get(fields, "error_steps", list)
        if not all(type(error) in (int, float) and error >= 1 and error % 1 == 0 for error in errors):
            raise InputError(f"'error_steps' must hold step numbers from 1, not {brief(errors)}")
        wrong = set(errors)
        labels = [number not in wrong for number in range(1, len(steps) + 1)]
        trace = self.trace(row, self.problem(row), steps, labels)
        self.ledger.count("error_steps_past_the_end_ignored", sum(error > len(steps) for error in errors))
        if "id" not in fields and "idx" in fields:  # `idx` repeats across classes
            trace = replace(trace, id=f"{fields.get('classification')}_{fields['idx']}")
        return [trace]
