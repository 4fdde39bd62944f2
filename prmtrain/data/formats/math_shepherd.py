"""Math-Shepherd: `input` has a marker after each step, and `label` is the same text with + or - in its place."""

from collections.abc import Mapping

from prmtrain.data.formats.base import Format, get
from prmtrain.data.formats.first_step import MARKER, separate_problem
from prmtrain.data.rows import Row
from prmtrain.errors import InputError
from prmtrain.types import Label, Trace


class MathShepherdFormat(Format):
    name = "math_shepherd"
    precedence = 6
    fields = ("input", "label")

    @staticmethod
    def fits(own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        return own["label"] is str

    def read(self, row: Row) -> list[Trace]:
        parts, labels = _split(get(row.fields, "input", str), get(row.fields, "label", str))
        if not labels:
            raise InputError(f"'input' has no labelled step marker {MARKER!r}")
        if parts[-1].strip():
            labels.append(None)
        else:
            parts.pop()
        return [self.trace(row, *separate_problem(parts, labels, self.ledger, guess=False))]


def _split(text: str, labelled: str) -> tuple[list[str], list[Label]]:
    """Cut the text at its markers. Labels are read by position, because + and - also occur in the text."""
    first, *rest = text.split(MARKER)
    parts, at = [first], len(first)
    labels: list[Label] = []
    expected = first
    for part in rest:
        sign = MARKER if labelled.startswith(MARKER, at) else labelled[at : at + 1]
        if sign == MARKER:  # in both fields, so it is text
            parts[-1] += MARKER + part
        elif sign in ("+", "-"):
            parts.append(part)
            labels.append(sign == "+")
        else:
            raise InputError(f"'label' has {sign!r} at character {at}, where 'input' has a marker; expected + or -")
        expected += sign + part
        at = len(expected)
    if expected.rstrip() != labelled.rstrip():
        raise InputError("'input' and 'label' differ in more than their markers")
    return parts, labels
