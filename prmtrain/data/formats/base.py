"""What the readers share. A reader raises InputError with the cause; its caller adds the file and line."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from prmtrain.config.recipe import PRM800KOptions, Source
from prmtrain.config.registry import FORMATS
from prmtrain.data.fields import COMMON, fold
from prmtrain.data.labels import Scale, word_label
from prmtrain.data.ledger import Ledger
from prmtrain.data.messages import text_of
from prmtrain.data.rows import Row
from prmtrain.data.steps import split_solution
from prmtrain.errors import InputError, brief
from prmtrain.types import Label, Trace

_KIND_NAMES = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "an integer"}
_MISSING = object()
STEP_LISTS = ("steps", "solution_steps", "completions")


class Format(ABC):
    """Turns the rows of one file into traces, in order.

    A subclass sets `name` and `fields`, and implements `read`. Defining it registers it: rows that have its fields are
    then detected as this format, and a source's `format` can name it.
    """

    name: ClassVar[str]
    precedence: ClassVar[int] = 100  # of two formats that fit a row equally well, the lower wins
    fields: ClassVar[tuple[str, ...]]  # those that identify the format
    optional_labels: ClassVar[str | None] = None  # the one among them that unlabelled rows lack
    roles: ClassVar[Mapping[str, str]] = {}  # those that synonyms may stand for, as "problem", "steps" or "labels"
    scaled: ClassVar[str | None] = None  # the one that lists labels on the source's scale
    optional: ClassVar[tuple[str, ...]] = ()  # the other fields that it reads
    passed_on: ClassVar[tuple[str, ...]] = ()  # those among them that stay in a trace's `extra`
    unless: ClassVar[tuple[str, ...]] = ()  # a row that has one of these is in another format

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS.add(cls)

    def __init__(self, options: PRM800KOptions, ledger: Ledger, scale: Scale, source: Source) -> None:
        self.options = options
        self.ledger = ledger
        self.scale = scale
        self.source = source
        self._known = {*self.fields, *self.optional, *COMMON}.difference(self.passed_on)

    @staticmethod
    def fits(own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        """Whether the types of the format's own fields, and of all the row's, tell for this format."""
        return True

    @abstractmethod
    def read(self, row: Row) -> list[Trace]: ...

    def finish(self) -> list[Trace]:
        """The traces still held back when the file ends."""
        return []

    def doubt(self) -> str | None:
        """Why the file, once read, may be in another format than its field names say."""
        return None

    def problem(self, row: Row) -> str:
        problem = row.fields[self.fields[0]]
        return problem if type(problem) is str else text_of(problem, self.fields[0], "user", self.ledger)

    def steps(self, row: Row) -> list[Any]:
        """From a list of strings or of the assistant's messages, or from one string."""
        key = self.fields[1]
        if isinstance(steps := row.fields[key], str):
            return split_solution(steps, self.source.step_separator, self.ledger)
        if type(steps) is not list:
            raise InputError(f"{key!r} must be a list, not {'null' if steps is None else brief(steps)}")
        if steps and type(steps[0]) in (dict, list):
            return [text_of(step, f"{key}[{place}]", "assistant", self.ledger) for place, step in enumerate(steps)]
        return steps

    def trace(self, row: Row, problem: str, steps: Sequence[str], labels: Sequence[Label]) -> Trace:
        """A trace with the row's id, answers and outcome, and its unused fields as `extra`."""
        fields = row.fields
        correct, known = fields.get("correct"), self._known
        return Trace(
            problem,
            steps,
            labels,
            id=row.default_id if fields.get("id") is None else fields["id"],
            answer=answer_text(fields, "answer"),
            gold_answer=answer_text(fields, "gold_answer"),
            correct=None if correct is None else outcome(correct),
            extra={} if fields.keys() <= known else {key: value for key, value in fields.items() if key not in known},
            origin=row.origin,
        )


def is_outcome(given: Any) -> bool:
    return given in (None, 0, 1) or isinstance(word_label(given), bool)


def outcome(given: Any) -> bool | None:
    if not is_outcome(given):
        raise InputError(f"'correct' must be true or false, not {brief(given)}")
    return None if given is None else given == 1 or word_label(given) is True


def get(fields: Any, key: str, kind: type, *, optional: bool = False, within: str = "") -> Any:
    """A field of the given type. An optional one may be absent or null."""
    if not isinstance(fields, dict):
        raise InputError(f"{within or 'the row'} must be an object, not {brief(fields)}")
    if (value := fields.get(key, _MISSING)) is _MISSING and within:
        value = member(fields, key, _MISSING)
    if type(value) is kind:
        return value
    if optional and (value is None or value is _MISSING):
        return None
    if kind is int and isinstance(value, float) and value.is_integer():  # as tables with nulls store integers
        return int(value)
    name = f"{within}.{key}" if within else key
    if value is _MISSING:
        raise InputError(f"the field {name!r} is missing")
    raise InputError(f"{name!r} must be {_KIND_NAMES[kind]}, not {'null' if value is None else brief(value)}")


def get_integer(fields: Any, key: str, *, optional: bool = False, within: str = "") -> Any:
    return get(fields, key, int, optional=optional, within=within)


def member(fields: Mapping[str, Any], key: str, default: Any = None) -> Any:
    """A field of an inner object, in any letter case. A row's own fields have been renamed by now."""
    if key in fields:
        return fields[key]
    return next((value for name, value in fields.items() if fold(name) == key), default)


def answer_text(fields: Mapping[str, Any], key: str) -> str | None:
    if (value := fields.get(key)) is None or type(value) is str:
        return value
    if isinstance(value, float) and math.isnan(value):  # an empty cell, as pandas has it
        return None
    return str(value) if isinstance(value, int | float) else get(fields, key, str, optional=True)
