"""Formats whose solution is one text with a marker after each step: Math-Shepherd, OpenRLHF and OpenR.

Some join the problem to the first step, so `separate_problem` has to find where it ends. No label moves to another
step, wherever that cut falls.
"""

import re
from typing import ClassVar

from prmtrain.data.fields import MARKER
from prmtrain.data.formats.base import STEP_LISTS, Format, get
from prmtrain.data.ledger import Ledger
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief, counted
from prmtrain.types import Label, Trace

_MARKER = re.compile(rf"(?<![\u0400-\u04ff]){MARKER}(?![\u0400-\u04ff])")  # not within a Russian word
_OPENR_TAG = "\n" * 5
_NUMBERING = re.compile(r"\A\s*[Ss]tep:? \d+:")
_HEADINGS = ("Step 1:", "step 1:", "Step: 1:")
_SENTENCE_END = re.compile(r"\.\$?(?=\s+\S)|\n(?=\S)")


class MathShepherdFormat(Format):
    """Math-Shepherd. `input` has a marker after each step, and `label` is the same text with + or - in its place."""

    name = "math_shepherd"
    precedence = 6
    fields = ("input", "label")
    types: ClassVar = {"label": str}

    def read(self, row: Row) -> list[Trace]:
        parts, labels = _split_at_signs(get(row.fields, "input", str), get(row.fields, "label", str))
        if not labels:
            raise InputError(f"'input' has no labelled step marker {MARKER!r}")
        if parts[-1].strip():
            labels.append(None)
        else:
            parts.pop()
        return [self.trace(row, *separate_problem(parts, labels, self.ledger, guess=False))]


class _MarkedFormat(Format):
    """A format whose labels are in a list, with one for each marker."""

    unless = STEP_LISTS

    def cut(self, row: Row, key: str, marker: str) -> tuple[list[str], list[Label]]:
        """Return the steps in the field `key`, and their labels. Text after the last marker is a step too."""
        text, given = get(row.fields, key, str), get(row.fields, str(self.label_field), list)
        marker = self.source.step_separator or marker
        self.ledger.used.add("step_separator")
        parts = _MARKER.split(text) if marker == MARKER else text.split(marker)
        markers = len(parts) - 1
        if not parts[-1].strip():
            parts.pop()
        if not given or len(given) not in (markers, len(parts)):
            raise InputError(
                f"{key!r} has {counted(markers, 'step marker')} {brief(marker)} but {counted(len(given), 'label')}; "
                "another marker is stated with --step-separator, or a source's `step_separator`"
            )
        return parts, [*self.labels(row), *[None] * (len(parts) - len(given))]


class OpenRLHFFormat(_MarkedFormat):
    """OpenRLHF. `input` holds the problem and the steps, and `value` the labels."""

    name = "openrlhf"
    precedence = 15
    fields = ("input", "value")
    types: ClassVar = {"value": list}
    roles: ClassVar = {"value": "labels"}
    label_field = "value"

    def read(self, row: Row) -> list[Trace]:
        return [self.trace(row, *separate_problem(*self.cut(row, "input", MARKER), self.ledger, guess=True))]


class OpenRFormat(_MarkedFormat):
    """OpenR. `process` holds the steps, each ended by Math-Shepherd's marker or by five line breaks."""

    name = "openr"
    precedence = 14
    fields = ("question", "process", "label")
    types: ClassVar = {"label": list}
    roles: ClassVar = {"question": "problem", "label": "labels"}
    label_field = "label"

    def read(self, row: Row) -> list[Trace]:
        process = get(row.fields, "process", str)
        tagged = _OPENR_TAG in process and not process.rstrip().endswith(MARKER)
        parts, labels = self.cut(row, "process", _OPENR_TAG if tagged else MARKER)
        return [self.trace(row, self.problem(row, "question"), [*map(unnumbered, parts)], labels)]


def _split_at_signs(text: str, labelled: str) -> tuple[list[str], list[Label]]:
    """Return the text cut at its markers, and their labels. Signs are found by position, as the text has its own."""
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


def unnumbered(step: str) -> str:
    """Return a step without its "Step 3:", since a template adds its own numbers."""
    return _NUMBERING.sub("", step).strip()


def separate_problem(
    parts: list[str], labels: list[Label], ledger: Ledger, *, guess: bool
) -> tuple[str, list[str], list[Label]]:
    """Return the problem, steps and labels, given texts that each end at a label and that start with the problem.

    The problem ends before "Step 1:" or else at a question mark. With `guess`, a blank line or a full stop will do.
    """
    stray, start = _first_heading(parts, guess) or (0, _end_of_problem(parts[0], ledger, guess))
    ledger.drop("stray_labels_in_question_dropped", stray)
    problem = "".join(parts[:stray]) + parts[stray][:start]
    return problem.strip(), [*map(unnumbered, (parts[stray][start:], *parts[stray + 1 :]))], labels[stray:]


def _first_heading(parts: list[str], guess: bool) -> tuple[int, int] | None:
    """Return the index of the part that has "Step 1:", and its offset there. Labels before it belong to no step.

    With `guess`, steps need no numbers and a later one may merely mention step 1. So a numbered step must follow it.
    """
    for index, part in enumerate(parts):
        heading = next((heading for heading in _HEADINGS if heading in part), None)
        if heading and (index == 0 or not guess or any(map(_NUMBERING.match, parts[index + 1 : index + 2]))):
            return index, part.rindex(heading)
        if index and _NUMBERING.match(part):
            break
    return None


def _end_of_problem(text: str, ledger: Ledger, guess: bool) -> int:
    """Return where the problem ends in a text without "Step 1:", and count the rule that decided."""
    searched = text.rstrip()[:-1] if guess else text  # something must be left for the step
    mark, blank = searched.rfind("?"), searched.rfind("\n\n") if guess else -1
    if mark > blank:
        ledger.count("questions_ended_at_question_mark")
        return mark + 1
    if blank > 0:
        ledger.count("questions_ended_at_blank_line")
        return blank
    if guess and (sentence := _SENTENCE_END.search(text)):
        ledger.count("questions_ended_after_first_sentence")
        return sentence.end()
    raise InputError("cannot tell where the question ends: it has neither 'Step 1:' nor a question mark")
