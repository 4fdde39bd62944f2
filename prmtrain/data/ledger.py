"""The ledger: what happened to the data on its way in. No row, step or label is left out without an entry here."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from pathlib import Path

from prmtrain.config.recipe import OnInvalid, ZeroMeans
from prmtrain.data.rejects import Rejects
from prmtrain.errors import InputError

logger = logging.getLogger(__name__)


class Ledger:
    """Counts, warnings and rejected rows, collected while data is read and prepared.

    The names of counts are stored in `metrics.json` and `performance.json`, so they must not change. No code reads
    them. `on_invalid` says whether a bad row stops the job or is set aside.
    """

    def __init__(self, on_invalid: OnInvalid = "error") -> None:
        self.on_invalid = on_invalid
        self.counts: Counter[str] = Counter()
        self.has_dropped = False
        self.warnings: list[str] = []
        self.rejects = Rejects()
        self.zero_read_as: set[ZeroMeans] = set()  # in the sources that did not say what their label 0 means

    def part(self) -> "Ledger":
        """Return a ledger for one input of this job. It counts from zero, and shares the warnings and rejects."""
        part = copy(self)
        part.counts, part.has_dropped = Counter(), False
        return part

    def count(self, name: str, number: int = 1) -> None:
        """Record something that was read, kept or changed."""
        self.counts[name] += number

    def drop(self, name: str, number: int = 1) -> None:
        """Record something that was left out."""
        self.counts[name] += number
        self.has_dropped |= number > 0

    def reject(self, name: str, reason: str, row: object = None) -> None:
        """Raise `InputError` for a bad row or, with `on_invalid="skip"`, count it under `name` and keep a copy."""
        if self.on_invalid == "error":
            raise InputError(reason) from None
        self.drop(name)
        self.rejects.add(reason, row)
        logger.warning("Skipped: %s", reason)

    def warn(self, message: str) -> None:
        """Log a warning about the data, and keep it so that a run which uses the cache can repeat it."""
        self.warnings.append(message)
        logger.warning("%s", message)

    def describe(self) -> str:
        return describe_counts(self.counts)


@contextmanager
def keeping_rejects(on_invalid: OnInvalid, path: Path | None, *, clears: bool = True) -> Iterator[Ledger]:
    """Yield a new ledger and, if the block succeeds, save its rejects as `Rejects.save` does."""
    ledger = Ledger(on_invalid)
    yield ledger
    ledger.rejects.save(path, clears=clears)


def describe_counts(counts: Mapping[str, int]) -> str:
    """Return the counts above zero as text, such as "rows read: 12, invalid rows skipped: 1"."""
    return ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items() if count)
