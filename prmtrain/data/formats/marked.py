"""Formats whose solution is one text with a marker after each step, and whose labels are in a list."""

import re
from collections.abc import Mapping
from typing import ClassVar

from prmtrain.data.formats.base import STEP_LISTS, Format, get
from prmtrain.data.formats.first_step import MARKER, separate_problem, unnumbered
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.types import Label, Trace

_MARKER = re.compile(rf"(?<![\u0400-\u04ff]){MARKER}(?![\u0400-\u04ff])")  # not within a Russian word
_OPENR_TAG = "\n" * 5


class _MarkedFormat(Format):
    def cut(self, row: Row, key: str, marker: str) -> tuple[list[str], list[Label]]:
        """The steps and their labels. Text after the last marker is a step too, which may lack a label."""
        text, given = get(row.fields, key, str), get(row.fields, self.fields[-1], list)
        marker = self.source.step_separator or marker
        parts = _MARKER.split(text) if marker == MARKER else text.split(marker)
        markers = len(parts) - 1
        if not parts[-1].strip():
            parts.pop()
        if not given or len(given) not in (markers, len(parts)):
            raise InputError(
                f"{key!r} has {markers} step markers {brief(marker)} but there are {len(given)} labels; another "
                "marker is stated with --step-separator, or a source's `step_separator`"
            )
        return parts, [*self.scale.read(given), *[None] * (len(parts) - len(given))]


class OpenRLHFFormat(_MarkedFormat):
    """`input` holds the problem too."""

    name = "openrlhf"
    precedence = 15
    fields = ("input", "value")
    roles: ClassVar = {"value": "labels"}
    scaled = "value"
    unless = STEP_LISTS

    @staticmethod
    def fits(own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        return own["value"] is list

    def read(self, row: Row) -> list[Trace]:
        problem, steps, labels = separate_problem(*self.cut(row, "input", MARKER), self.ledger, guess=True)
        return [self.trace(row, problem, steps, labels)]


class OpenRFormat(_MarkedFormat):
    """OpenR's own files have either marker."""

    name = "openr"
    precedence = 14
    fields = ("question", "process", "label")
    roles: ClassVar = {"question": "problem", "label": "labels"}
    scaled = "label"
    unless = STEP_LISTS

    @staticmethod
    def fits(own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        return own["label"] is list

    def read(self, row: Row) -> list[Trace]:
        process = get(row.fields, "process", str)
        tagged = _OPENR_TAG in process and not process.rstrip().endswith(MARKER)
        parts, labels = self.cut(row, "process", _OPENR_TAG if tagged else MARKER)
        return [self.trace(row, self.problem(row), [*map(unnumbered, parts)], labels)]
