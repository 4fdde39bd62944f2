"""Labels as people write them: booleans, words, signs, and numbers on one scale for a whole source.

The label 0 means wrong among 0 and 1, but neutral among -1, 0 and 1. Unless the user says which, a source's first
number starts an extra pass over the labels of all its files. A source without numbers is read only once.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from itertools import dropwhile
from typing import Any

from prmtrain.config.recipe import Source, ZeroMeans
from prmtrain.data.containers.cells import items_in
from prmtrain.data.ledger import Ledger
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.types import PLAIN_LABELS, Label, Trace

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
# For each meaning of 0, the label of a number by its type and value. Where labels may be soft, 0.0 and 1.0 stay so.
_MEANINGS: dict[ZeroMeans, dict[tuple[type, Any], Label]] = {
    "wrong": _EITHER_WAY | {(int, 0): False},
    "neutral": _EITHER_WAY | {(int, 0): "neutral", (float, 0): "neutral", (float, 1): True},
}
_STATE_IT = "Say what 0 means with --zero-means wrong or neutral, or a source's `zero_means`."
_NO_MASK = "If -1 stands for unlabelled, write null or -100; it is otherwise read as wrong, once the scale is stated."

# Reads a source again, and yields each row that has labels on its scale, with their key and their value.
_Survey = Callable[[], Iterator[tuple[Row, str, object]]]


class _Clue(Enum):
    """What a row's labels show about the scale that they are on."""

    RIGHT = auto()  # 1, or true
    ZERO = auto()
    MINUS_ONE = auto()
    SOFT = auto()  # a number between 0 and 1
    OTHER_SCALE = auto()  # a number such as 2, in a row that is refused
    ZERO_AMONG_SIGNS = auto()
    RATING_OF_ZERO = auto()  # 0 in a field with a name like PRM800K's
    MASK = auto()  # -1 fills the steps after the first 0
    MINUS_ONE_AS_RATING = auto()  # -1 stands where no mask would


class UnclearSourceError(Exception):
    """It is unclear what a source's numbers mean. This is no `InputError`, so that no one skips it as a bad row."""


def word_label(value: object) -> Label:
    """Return the label that a word or a sign stands for, or None for any other value."""
    return _WORDS.get(value.strip().lower()) if isinstance(value, str) else None


def is_label(value: object) -> bool:
    """Return whether a value can be one step's label."""
    try:
        _value(value, 0)
    except InputError:
        return False
    return True


def label_list(given: Any, steps: int | None = None) -> Any:
    """Return labels as a list, though they were typed as text, such as "1, 0". `steps` tells "0,9" from two labels."""
    if isinstance(given, str):
        items = items_in(given)
        return [item or None for item in (items[0].split(",") if len(items) == 1 and steps != 1 else items)]
    return [given] if steps == 1 and isinstance(given, int | float) else given


class LabelScale:
    """Reads the labels of one source, and decides once what 0 means in it.

    Parse the source's rows inside `deciding()`, and call `report()` after the last.
    """

    def __init__(self, source: Source, ledger: Ledger, survey: _Survey) -> None:
        self._source, self._ledger, self._labelled_rows = source, ledger, survey
        self._zero = self._source.zero_means
        self._zeros = self._minus_ones = self._ignored = 0

    @contextmanager
    def deciding(self) -> Iterator[None]:
        """Raise `InputError` for an unclear scale here, outside the code that skips bad rows."""
        try:
            yield
        except UnclearSourceError as error:
            raise InputError(str(error)) from None

    def read(self, given: list[Any], usual: ZeroMeans | None = None) -> list[Label]:
        """Return one row's labels in the form that a `Trace` takes. `usual` is what 0 means in a published data set."""
        types = {*map(type, given)}
        if types <= PLAIN_LABELS:
            return given
        if types == {int} and _INTEGERS.issuperset(given):
            values = numbers = given
        else:
            values = _values(given)
            if not (numbers := [value for value in values if type(value) in (int, float)]):
                return values
        self._ledger.used.add("zero_means")
        if self._zero is None and usual is not None:
            self._ledger.count(f"zero_labels_read_as_{usual}", numbers.count(0))
            return [_MEANINGS[usual].get((type(value), value), value) for value in values]
        if self._zero is None:
            self._zero = self._decide()
        self._zeros += numbers.count(0)
        self._minus_ones += numbers.count(-1)
        self._ignored += numbers.count(_IGNORED)
        meanings = _MEANINGS[self._zero]
        return [meanings.get((type(value), value), value) for value in values]

    def rated(self, traces: list[Trace]) -> list[Trace]:
        """Return PRM800K's traces, with the rating 0 made wrong if the user asks. Otherwise it stays neutral."""
        self._ledger.used.add("zero_means")
        if self._source.zero_means is not None:
            self._zeros += sum(trace.labels.count("neutral") for trace in traces)
        if self._source.zero_means != "wrong":
            return traces
        return [replace(t, labels=[False if label == "neutral" else label for label in t.labels]) for t in traces]

    def report(self) -> None:
        """Count how the numbers were read, and warn of a meaning of 0 that looks mistaken."""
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
        elif not stated and self._zeros and self._zero and self._zero not in (earlier := self._ledger.zero_read_as):
            if earlier:  # a small test set may lack the -1 that its training set has
                self._ledger.warn(f"0 was read as neutral in one source, and as wrong in one without -1. {_STATE_IT}")
            earlier.add(self._zero)

    def _decide(self) -> ZeroMeans:
        """Return what 0 means, from the labels of the whole source, and tell the user."""
        first, files = self._survey()
        path, warn = self._source.path, self._ledger.warn
        if reason := _why_unclear(first):
            raise UnclearSourceError(f"{reason} {_STATE_IT}")
        if _Clue.ZERO not in first:
            return "neutral" if _Clue.MINUS_ONE in first else "wrong"  # which only makes 1.0 hard or soft
        if _Clue.MINUS_ONE not in first:
            self._ledger.log(logging.INFO, f"{path}: the label 0 is read as wrong, since no label is -1.")
            if _Clue.OTHER_SCALE in first:
                warn(f"0 is read as wrong, though {first[_Clue.OTHER_SCALE]} suggests another scale. {_STATE_IT}")
            return "wrong"
        warn(f"{path}: the label 0 is read as neutral, since -1 occurs ({first[_Clue.MINUS_ONE]}). {_STATE_IT}")
        if unsigned := [name for name, clues in files.items() if _Clue.ZERO in clues and _Clue.MINUS_ONE not in clues]:
            names = ", ".join([*unsigned[:3], *(["more files"] if unsigned[3:] else [])])
            warn(f"That holds for {names} too, with 0 but no -1. A file on another scale needs a source of its own.")
        return "neutral"

    def _survey(self) -> tuple[dict[_Clue, str], dict[str, set[_Clue]]]:
        """Read the source again, and return where each clue first occurs and the clues of each file."""
        first: dict[_Clue, str] = {}
        files: dict[str, set[_Clue]] = {}
        for row, key, given in self._labelled_rows():
            clues = _clues_in(key, label_list(given), _Clue.MINUS_ONE_AS_RATING not in first)
            if not clues <= files.setdefault(row.source, set()):
                files[row.source] |= clues
                first = dict.fromkeys(clues, row.origin) | first
        return first, files


def _clues_in(key: str, given: Any, may_be_mask: bool) -> frozenset[_Clue]:
    given = given if isinstance(given, list) else [given]
    try:
        clues = _clues_of(frozenset(zip(map(type, given), given, strict=True)))
        if _Clue.ZERO in clues and "rating" in key.lower():
            clues |= {_Clue.RATING_OF_ZERO}
        return clues | _place_of_minus_one(given) if may_be_mask and _Clue.MINUS_ONE in clues else clues
    except (InputError, TypeError):  # the second is for a label that is a list or an object
        return frozenset()


def _values(given: list[Any]) -> list[Any]:
    """Return a row's labels with words as labels, and numbers checked but not yet given a meaning."""
    values = [each if type(each) is float and 0 <= each <= 1 else _value(each, at) for at, each in enumerate(given)]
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
    value = None if isinstance(label, str) and label.strip().lower() == "n/a" else _number(label)
    if value is None or (type(value) in (bool, int, float) and (0 <= value <= 1 or value in (-1, _IGNORED))):
        return value
    raise InputError(
        f'the label of step {index} is {brief(label)}; a label is true or false, "+" or "-", "correct", "incorrect" or '
        '"neutral", -1, a number from 0 to 1, or for an unlabelled step null or -100'
        + (
            ". In a list that has decimal commas, part the labels with semicolons"
            if type(value) is int and index
            else ""
        )
    )


def _number(label: Any) -> Any:
    """Return the number that a text spells, or else the label as it is."""
    if isinstance(label, str) and (number := _NUMBER.fullmatch(label.strip().lower().replace(",", "."))):
        return float(number[0]) if number["float"] else int(number[0])
    return label


def _place_of_minus_one(given: list[Any]) -> set[_Clue]:
    """Tell a rating of -1 from a mask. On the scale of 0 and 1, many files fill up after an error: 1, 0, -1, -1."""
    rest = [*dropwhile(lambda value: value == 1, (value for value in _values(given) if value not in (None, _IGNORED)))]
    if rest != [0, *[-1] * (len(rest) - 1)]:
        return {_Clue.MINUS_ONE_AS_RATING}
    return {_Clue.MASK} if len(rest) > 2 else set()


@lru_cache(maxsize=1024)
def _clues_of(typed: frozenset[tuple[type, Any]]) -> frozenset[_Clue]:
    """Return the clues in a row's distinct labels. Each comes with its type, since a set holds false and 0 as one."""
    given = [label for _, label in typed]
    try:
        values = _values(given)
    except InputError:
        found = [label for label in map(_number, given) if type(label) in (int, float) and label != _IGNORED]
        return frozenset(_Clue.OTHER_SCALE for label in found if label < 0 or label > 1)  # NaN is neither
    numbers = {value for value in values if type(value) is not bool} - {None, "neutral", _IGNORED, 1}
    clues = {{0: _Clue.ZERO, -1: _Clue.MINUS_ONE}.get(number, _Clue.SOFT) for number in numbers}
    if 1 in values:
        clues.add(_Clue.RIGHT)
    if _Clue.ZERO in clues and ("+" in given or "-" in given):
        clues.add(_Clue.ZERO_AMONG_SIGNS)
    return frozenset(clues)


def _why_unclear(first: Mapping[_Clue, str]) -> str | None:
    """Return why the scale cannot be decided, or None if it can. `first` says where each clue first occurs."""
    zero, minus_one, soft = first.get(_Clue.ZERO), first.get(_Clue.MINUS_ONE), first.get(_Clue.SOFT)
    if minus_one and soft:
        return f"{minus_one} has the label -1, but {soft} has a soft label, and those run from 0 to 1. {_NO_MASK}"
    if _Clue.MASK in first and _Clue.MINUS_ONE_AS_RATING not in first:
        return f"{first[_Clue.MASK]}: -1 only ever fills the steps after a 0, as a mask would. {_NO_MASK}"
    if soft or not zero:
        return None
    if minus_one:
        return None if _Clue.RIGHT in first else f"{zero}: with the labels 0 and -1 alone, the scale is unclear."
    if _Clue.ZERO_AMONG_SIGNS in first:
        return f"{first[_Clue.ZERO_AMONG_SIGNS]}: the label 0 among + and - could mean wrong or neutral."
    if _Clue.RATING_OF_ZERO in first:
        return f"{first[_Clue.RATING_OF_ZERO]}: a rating of 0 is neutral in PRM800K, but no rating here is -1."
    return None
