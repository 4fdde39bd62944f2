"""Labels as people write them: booleans, words, signs, and numbers on one scale for a whole source.

0 is wrong among 0 and 1, and neutral among -1, 0 and 1. Unless the user says which, a source's first number sets off
a pass over the labels of all its files. Sources without numbers never pay for that.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import dropwhile
from typing import Any, cast

from prmtrain.config.recipe import ZeroMeans
from prmtrain.data.ledger import Ledger
from prmtrain.data.rows import Row
from prmtrain.data.sources import Listing
from prmtrain.errors import InputError, brief
from prmtrain.types import PLAIN_LABELS, Label, Trace

logger = logging.getLogger(__name__)

# "yes", "no" and "none" are left out: they may as well answer "is there an error?".
_WORDS: dict[str, Label] = {
    **dict.fromkeys(("true", "+", "correct", "right", "good", "positive"), True),
    **dict.fromkeys(("false", "-", "\N{MINUS SIGN}", "incorrect", "wrong", "bad", "negative"), False),
    "neutral": "neutral",
}
_NUMBER = re.compile(r"[+-]?(?:[0-9]{1,9}|(?P<float>[0-9]{0,9}\.[0-9]+(?:e-?[0-9]{1,3})?|[0-9]e-[0-9]{1,3}))")
_IGNORED = -100  # as in torch's losses
_INTEGERS = frozenset({1, 0, -1, _IGNORED})
_EITHER_WAY: dict[tuple[type, float], Label] = {
    (int, 1): True,
    **{(kind, number): label for kind in (int, float) for number, label in ((-1, False), (_IGNORED, None))},
}
# By a number's type and value. Where there may be soft labels, 0.0 and 1.0 stay soft.
_MEANINGS: dict[ZeroMeans, dict[tuple[type, Any], Label]] = {
    "wrong": _EITHER_WAY | {(int, 0): False},
    "neutral": _EITHER_WAY | {(int, 0): "neutral", (float, 0): "neutral", (float, 1): True},
}
_STATE_IT = "Say what 0 means with --zero-means wrong or neutral, or a source's `zero_means`."
_NO_MASK = "If -1 stands for unlabelled, write null or -100; it is otherwise read as wrong, once the scale is stated."

# The key that a row's labels are under, and its value; None for a row with no labels on the source's scale.
_Finder = Callable[[Row], tuple[str, object] | None]


class _UnclearScaleError(Exception):
    """A fault of a whole source. It is no InputError yet, so that it cannot be skipped as one row's."""


def word_label(value: object) -> Label:
    """What a word or a sign says of a step; None for anything else."""
    return _WORDS.get(value.strip().lower()) if isinstance(value, str) else None


class Scale:
    """Reads the labels of one source. Its rows are parsed within `deciding`, and `report` comes after the last."""

    def __init__(self, listing: Listing, ledger: Ledger, find: _Finder) -> None:
        self._listing, self._source, self._ledger, self._find = listing, listing.source, ledger, find
        self._zero = self._source.zero_means
        self._zeros = self._minus_ones = self._ignored = 0

    @contextmanager
    def deciding(self) -> Iterator[None]:
        try:
            yield
        except _UnclearScaleError as error:
            raise InputError(str(error)) from None

    def read(self, given: list[Any]) -> list[Label]:
        types = {*map(type, given)}
        if types <= PLAIN_LABELS:
            return given
        if types == {int} and _INTEGERS.issuperset(given):
            values = numbers = given
        else:
            values = _values(given)
            if not (numbers := [value for value in values if type(value) in (int, float)]):
                return values
        if self._zero is None:
            self._zero = _decide(self._source.path, self._ledger, *_survey(_labelled_rows(self._listing, self._find)))
        self._zeros += numbers.count(0)
        self._minus_ones += numbers.count(-1)
        self._ignored += numbers.count(_IGNORED)
        meanings = _MEANINGS[self._zero]
        return [meanings.get((type(value), value), value) for value in values]

    def rated(self, traces: list[Trace]) -> list[Trace]:
        """PRM800K's traces, whose 0 is neutral unless the user says otherwise."""
        if self._source.zero_means is not None:
            self._zeros += sum(trace.labels.count("neutral") for trace in traces)
        if self._source.zero_means != "wrong":
            return traces
        return [replace(t, labels=[False if label == "neutral" else label for label in t.labels]) for t in traces]

    def report(self) -> None:
        stated, path = self._source.zero_means, self._source.path
        found = {
            f"zero_labels_{'stated' if stated else 'read'}_as_{self._zero}": self._zeros,
            "minus_one_labels_read_as_wrong": self._minus_ones,
            "minus_100_labels_read_as_unlabelled": self._ignored,
        }
        self._ledger.counts.update({name: count for name, count in found.items() if count})
        if stated == "wrong" and self._zeros and self._minus_ones:
            self._ledger.warn(f"{path}: both 0 and -1 are read as wrong. An unlabelled step is null or -100.")
        elif stated and not self._zeros:
            self._ledger.warn(f"{path}: what 0 means was stated, but no label there is a 0 that could mean either.")
        elif not stated and self._zeros and self._zero not in (earlier := self._ledger.zero_read_as):
            if earlier:  # a small test set may lack the -1 that its training set has
                self._ledger.warn(
                    f"0 was read as neutral in one source, which has -1, and as wrong in another. {_STATE_IT}"
                )
            earlier.add(cast(ZeroMeans, self._zero))


def _values(given: list[Any]) -> list[Any]:
    """Words as labels, and numbers, also from text, checked but not yet given a meaning."""
    values = [
        label if type(label) is float and 0 <= label <= 1 else _value(label, index) for index, label in enumerate(given)
    ]
    if -1 in values:
        for label, value in zip(given, values, strict=True):
            if type(value) is bool or (type(value) is float and 0 < value < 1):
                raise InputError(
                    f"the label of step {values.index(-1)} is -1, which beside {brief(label)} could mean wrong or "
                    "unlabelled; write false for the one, and null or -100 for the other"
                )
    return values


def _value(label: Any, index: int) -> Any:
    if (word := word_label(label)) is not None:
        return word
    value = _number(label)
    if value is None or (type(value) in (bool, int, float) and (0 <= value <= 1 or value in (-1, _IGNORED))):
        return value
    raise InputError(
        f'the label of step {index} is {brief(label)}; a label is true or false, "+" or "-", "correct", "incorrect" or '
        '"neutral", -1, a number from 0 to 1, or for an unlabelled step null or -100'
    )


def _number(label: Any) -> Any:
    """The number that a text spells, or else the label as it is."""
    if isinstance(label, str) and (number := _NUMBER.fullmatch(label.strip().lower())):
        return float(number[0]) if number["float"] else int(number[0])
    return label


def _labelled_rows(listing: Listing, find: _Finder) -> Iterator[tuple[Row, str, list[Any]]]:
    """A second reading of the source. Its faults are left for the first to report, in their order."""
    for table in listing.tables:
        with suppress(InputError):
            for row in table.rows():
                try:
                    found = find(row) if isinstance(row.fields, dict) else None
                except InputError:
                    continue
                if found is not None and isinstance(found[1], list):
                    yield row, found[0], found[1]


def _survey(rows: Iterable[tuple[Row, str, list[Any]]]) -> tuple[dict[str, str], list[str]]:
    """Where each kind of label first occurs, and the files that have 0 but no -1."""
    first: dict[str, str] = {}
    files: dict[str, set[str]] = {}
    for row, key, given in rows:
        try:
            kinds = _kinds(frozenset(zip(map(type, given), given, strict=True)))
        except TypeError:  # a list or an object, which the first reading refuses
            continue
        if "zero" in kinds and "rating" in key.lower():
            kinds |= {"rating of zero"}
        if "minus one" in kinds and "minus one as a rating" not in first:
            kinds |= _place_of_minus_one(given)
        if not kinds <= (known := files.setdefault(row.source, set())):
            known |= kinds
            first = dict.fromkeys(kinds, row.origin) | first
    return first, [name for name, kinds in files.items() if "zero" in kinds and "minus one" not in kinds]


def _place_of_minus_one(given: list[Any]) -> set[str]:
    """1, 0, -1, -1 is how many files on the scale of 0 and 1 mask the steps after the first error."""
    rest = [*dropwhile(lambda value: value == 1, (value for value in _values(given) if value not in (None, _IGNORED)))]
    if rest != [0, *[-1] * (len(rest) - 1)]:
        return {"minus one as a rating"}
    return {"minus one as a mask"} if len(rest) > 2 else set()


@lru_cache(maxsize=1024)
def _kinds(typed: frozenset[tuple[type, Any]]) -> frozenset[str]:
    """The labels come with their types, since false and 0 are equal."""
    given = [label for _, label in typed]
    try:
        values = _values(given)
    except InputError:
        found = [label for label in map(_number, given) if type(label) in (int, float) and label != _IGNORED]
        other_scale = any(label < 0 or label > 1 for label in found)  # NaN is neither
        return frozenset({"invalid"} if other_scale else ())
    numbers = {value for value in values if type(value) is not bool} - {None, "neutral", _IGNORED}
    kinds = {"zero" if number == 0 else "minus one" if number == -1 else "soft" for number in numbers - {1}}
    if 1 in values:
        kinds.add("right")
    if "zero" in kinds and ("+" in given or "-" in given):
        kinds.add("zero among signs")
    return frozenset(kinds)


def _decide(path: str, ledger: Ledger, first: Mapping[str, str], unsigned: Sequence[str]) -> ZeroMeans:
    if doubt := _doubt(first):
        raise _UnclearScaleError(f"{doubt} {_STATE_IT}")
    if "zero" not in first:
        return "neutral" if "minus one" in first else "wrong"  # which only makes 1.0 hard or soft
    if "minus one" not in first:
        logger.info("%s: the label 0 is read as wrong, since no label is -1.", path)
        if "invalid" in first:
            ledger.warn(f"0 is read as wrong, though {first['invalid']} suggests another scale. {_STATE_IT}")
        return "wrong"
    ledger.warn(f"{path}: the label 0 is read as neutral, since -1 occurs ({first['minus one']}). {_STATE_IT}")
    if unsigned:
        files = ", ".join([*unsigned[:3], *(["more files"] if unsigned[3:] else [])])
        ledger.warn(f"That holds for {files} too, with 0 but no -1. A file on another scale needs a source of its own.")
    return "neutral"


def _doubt(first: Mapping[str, str]) -> str | None:
    if "minus one" in first and "soft" in first:
        return (
            f"{first['minus one']} has the label -1, but {first['soft']} has a soft label, and those run from 0 to 1. "
            + _NO_MASK
        )
    if "minus one as a mask" in first and "minus one as a rating" not in first:
        return f"{first['minus one as a mask']}: -1 only ever fills the steps after a 0, as a mask would. {_NO_MASK}"
    if "zero" not in first or "soft" in first:
        return None
    if "minus one" in first:
        return None if "right" in first else f"{first['zero']}: with the labels 0 and -1 alone, the scale is unclear."
    if "zero among signs" in first:
        return f"{first['zero among signs']}: the label 0 among + and - could mean wrong or neutral."
    if "rating of zero" in first:
        return f"{first['rating of zero']}: a rating of 0 is neutral in PRM800K, but no rating here is -1."
    return None
