"""What a labeller is given and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from prmtrain.errors import InputError
from prmtrain.types import Trace

RECORD = "labelling"  # the field of a trace that says how its labels were made
RECORD_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Item:
    """One unit of work. `data` holds JSON values and dataclasses of them; `origin` is for messages."""

    id: str | int
    data: Any
    origin: str


@dataclass(frozen=True)
class Result:
    traces: Sequence[Trace] = ()
    counts: Mapping[str, int] = field(default_factory=dict)


class Labeller(ABC):
    """A frozen dataclass whose fields are its settings. Each worker process gets a copy.

    A field with `compare=False` must not change the labels: it is not recorded, and may differ when a run continues.
    """

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The `method`, the `meaning` of its labels, and the versions of what decides them."""

    def start(self) -> None:  # noqa: B027 - optional
        """Called once in each worker, outside the time limit."""

    @abstractmethod
    def label(self, item: Item, seed: int) -> Result | Iterator[Result]:
        """Each result of a generator replaces the one before, and the last stands after a time-out or a crash.

        `InputError` marks the item as invalid and `PolicyError` stops the run. Any other exception is a crash.
        """


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"this needs {' and '.join(missing)}, from the {extra!r} extra. "
            f"""In prmtrain's folder, run: pip install ".[{extra}]\""""
        )
