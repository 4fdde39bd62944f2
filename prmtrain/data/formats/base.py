"""What the readers share. A reader raises InputError with the cause; its caller adds the file and line."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from prmtrain.config.recipe import PRM800KOptions
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.types import Label, Trace

_KIND_NAMES = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "an integer"}
_COMMON_FIELDS = ("id", "answer", "gold_answer", "correct", "format_version")


class Reader(ABC):
    """Reads the rows of one file, in order."""

    fields: ClassVar[tuple[str, ...]]  # those that identify the format
    optional_labels: ClassVar[str | None] = None  # the one among them that unlabelled rows lack

    def __init__(self, options: PRM800KOptions, counts: Counter[str]) -> None:
        self.options = options
        self.counts = counts

    @abstractmethod
    def read(self, row: Row) -> list[Trace]: ...

    def finish(self) -> list[Trace]:
        """The traces still held back when the file ends."""
        return []

    def trace(
        self, row: Row, problem: str, steps: Sequence[str], labels: Sequence[Label], *, used: Collection[str] = ()
    ) -> Trace:
        """A trace with the row's id, answers and outcome, and its unused fields as `extra`."""
        fields = row.fields
        correct, known = fields.get("correct"), {*self.fields, *used, *_COMMON_FIELDS}
        return Trace(
            problem,
            steps,
            labels,
            id=row.default_id if fields.get("id") is None else fields["id"],
            answer=answer_text(fields, "answer"),
            gold_answer=answer_text(fields, "gold_answer"),
            correct=bool(correct) if correct in (0, 1) else get(fields, "correct", bool, optional=True),
            extra={key: value for key, value in fields.items() if key not in known},
            origin=row.origin,
        )


def get(fields: Any, key: str, kind: type, *, optional: bool = False, within: str = "") -> Any:
    """A field of the given type. An optional one may be absent or null."""
    if not isinstance(fields, dict):
        raise InputError(f"{within or 'the row'} must be an object, not {brief(fields)}")
    name, value = f"{within}.{key}" if within else key, fields.get(key)
    if value is None and optional:
        return None
    if key not in fields:
        raise InputError(f"the field {name!r} is missing")
    if type(value) is not kind:
        raise InputError(f"{name!r} must be {_KIND_NAMES[kind]}, not {'null' if value is None else brief(value)}")
    return value


def get_integer(fields: Any, key: str, *, optional: bool = False, within: str = "") -> Any:
    """An integer field. Tables with nulls store their integers as floats."""
    if isinstance(fields, dict) and isinstance(value := fields.get(key), float) and value.is_integer():
        return int(value)
    return get(fields, key, int, optional=optional, within=within)


def answer_text(fields: Mapping[str, Any], key: str) -> str | None:
    if (value := fields.get(key)) is None or type(value) is str:
        return value
    return str(value) if isinstance(value, int | float) else get(fields, key, str, optional=True)
