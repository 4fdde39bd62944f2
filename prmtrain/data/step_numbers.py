"""Step numbers as people write them, and whether a source counts its steps from 0 or from 1.

The numbers alone seldom tell: some files write 0 for "no error", and others the number of steps. So only a source that
has a mark of its own for that, such as N/A or -1, can tell. A 0 then shows that it counts from 0, and an error at the
number of steps that it counts from 1. Otherwise the user is asked.
"""

import logging
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from prmtrain.data.labels import UnclearSourceError
from prmtrain.data.ledger import Ledger
from prmtrain.data.rows import Row

_NONE = re.compile(r"|n/?a|n\.a\.|#n/a|none|null|nan|no errors?|-|-1(\.0)?|\[\]")
_NUMBER = re.compile(r"(?:step\s*)?(-?\d{1,9})(?:\.0?|:)?")
_ASK = "Say which with --first-step or a source's `first_step`."


def step_numbers(given: Any) -> list[int] | None:
    """Return the numbers in a value such as 3, "Step 3", [2, 5] or "2, 5"; [] for "no error"; and otherwise None."""
    if type(given) is int:
        return [] if given == -1 else [given]
    if not isinstance(given, list) and _NONE.fullmatch(str(given).strip().lower()):
        return []
    items = given if isinstance(given, list) else re.split("[,;]", str(given))
    found = [_NUMBER.fullmatch(str(item).strip().lower()) for item in items]
    return [int(each[1]) for each in found if each and (each[1] != "-1" or len(found) > 1)] if all(found) else None


def _is_blank(given: Any) -> bool:
    return given is None or str(given).strip() in ("", "nan")


class Numbering:
    """Decides how one source numbers its steps. Where it must, it reads the source again with `survey`.

    That yields the value that names each solution's wrong steps, and the solution's length.
    """

    def __init__(self, path: str, ledger: Ledger, survey: Callable[[], Iterator[tuple[Any, int]]], asks: bool) -> None:
        self._path, self._ledger, self._survey, self.asks = path, ledger, survey, asks
        self._told = False

    def start(self, row: Row, stated: int | None, usual: int | None, *, is_odd: bool, is_needed: bool) -> int | None:
        """Return the first step's number, or None if it is unknown and the command can do without the labels.

        `usual` is the number in the row's format. That holds unless this row `is_odd` for the format, and the source
        as a whole looks as if it counted otherwise.
        """
        self._ledger.used.add("first_step")
        if stated is not None:
            return stated
        if usual is not None and not (is_odd and usual == 0 and "zero" not in self._seen):
            return usual
        seen = self._seen
        if "number" not in seen:
            return 0  # there is no number to read
        start = (
            None if seen.isdisjoint(("mark", "blank")) or ("zero" in seen) == ("last" in seen) else int("last" in seen)
        )
        if start is None or usual is not None:
            reason = f"{row.origin}: cannot tell whether the numbers of wrong steps count from 0 or from 1. {_ASK}"
            if is_needed or self.asks or usual is not None:
                raise UnclearSourceError(reason)
            if not self._told:
                self._ledger.warn(f"{reason} Until then, its steps are unlabelled.")
        elif not self._told:
            why = "one error is in a step with the solution's length as its number" if start else "one error is at 0"
            self._ledger.log(logging.INFO, f"{self._path}: steps are counted from {start}, since {why}.")
        self._told = True
        return start

    def is_unjudged(self, given: Any, correct: bool | None) -> bool:
        """Return whether an empty value means "not judged", and not "no error"."""
        return _is_blank(given) and (correct is False or "mark" in self._seen or "number" not in self._seen)

    def zero_is_none(self) -> bool:
        """Return whether 0 stands for "no error", in a source that counts from 1."""
        return self._seen.isdisjoint(("mark", "blank"))

    @cached_property
    def _seen(self) -> set[str]:
        seen = set()
        for given, length in self._survey():
            if (numbers := step_numbers(given)) is not None:
                kinds = {"number": bool(numbers), "zero": 0 in numbers, "last": length in numbers}
                kinds["blank" if _is_blank(given) else "mark"] = not numbers or isinstance(given, list)
                seen |= {kind for kind, is_so in kinds.items() if is_so}
        return seen
