"""From the outcomes of rollouts to labels, and which step to roll out from next. No policy is needed here."""

from collections.abc import Sequence
from dataclasses import dataclass

from prmtrain.types import Label


@dataclass(frozen=True, slots=True)
class Estimate:
    """Of the rollouts from one step. One that is cut off, or cannot be graded, is neither right nor wrong."""

    right: int
    wrong: int
    undecided: int = 0

    @property
    def soft(self) -> float | None:
        decided = self.right + self.wrong
        return self.right / decided if decided and decided >= self.undecided else None

    @property
    def hard(self) -> bool | None:
        return True if self.right else None if self.soft is None else False


def window(estimates: Sequence[Estimate | None]) -> tuple[int, int]:
    """The first error lies at `low` or later, and at `high` or earlier. `len(estimates)` stands for no error."""
    verdicts = [estimate.hard if estimate else None for estimate in estimates]
    low = max((step + 1 for step, verdict in enumerate(verdicts) if verdict), default=0)
    return low, [*verdicts, False].index(False, low)


def next_step(estimates: Sequence[Estimate | None]) -> int | None:
    """The last step, since a solution that is right needs no search; then the untried one that halves the window."""
    if estimates[-1] is None:
        return len(estimates) - 1
    low, high = window(estimates)
    untried = [step for step in range(low, high) if estimates[step] is None]
    return min(untried, key=lambda step: abs(2 * step - (low + high - 1)), default=None)


def labels_of(estimates: Sequence[Estimate | None], *, soft: bool, binary: bool) -> list[Label]:
    labels: list[Label] = [(each.soft if soft else each.hard) if each else None for each in estimates]
    if not binary:
        return labels
    low, high = window(estimates)
    # A success from a later step is one from every step before it too, though it gives them no rate.
    known = (labels[:low] if soft else [True] * low) + (labels[high : high + 1] if low == high else [])
    return [*known, *[None] * (len(labels) - len(known))]
