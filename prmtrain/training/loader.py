"""Which items make up each optimiser step, and which rank computes them.

The items of a step depend on the seed and the epoch alone, never on the number of ranks. A rank with no item left for
a pass gets an empty one, so nothing is repeated or dropped to keep the ranks in step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from prmtrain import ranks


@dataclass(frozen=True)
class Pass:
    """One forward pass on one rank."""

    items: list[int]
    step: list[int]  # the items of the whole step, on all ranks


@dataclass
class StepLoader:
    sizes: Sequence[int]  # of each item, in tokens
    collate: Callable[[list[int]], dict[str, Any]]
    per_step: int
    per_pass: int = 1
    seed: int = 0
    epoch: int = 0
    skipped: int = 0  # passes, on resuming

    @property
    def steps(self) -> int:
        return math.ceil(len(self.sizes) / self.per_step)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps * passes_per_step(self.per_step, self.per_pass, ranks.count()) - self.skipped

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for own in islice(self.passes(ranks.index(), ranks.count()), self.skipped, None):
            yield {**self.collate(own.items), "pass": own}

    def passes(self, rank: int, count: int) -> Iterator[Pass]:
        # Stored checkpoints rely on this order. The places past the last item stay empty.
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        for places in torch.randperm(self.steps * self.per_step, generator=generator).view(self.steps, -1).tolist():
            step = [item for item in places if item < len(self.sizes)]
            yield from (Pass(items, step) for items in self._deal(step, count)[rank])

    def _deal(self, step: list[int], count: int) -> list[list[list[int]]]:
        """Passes of like size run at the same time, and the largest of them goes to the rank with the least so far."""
        largest_first = iter(sorted(step, key=lambda item: -self.sizes[item]))
        shares: list[list[list[int]]] = [[] for _ in range(count)]
        loads = [0] * count
        for _ in range(passes_per_step(self.per_step, self.per_pass, count)):
            for rank in sorted(range(count), key=loads.__getitem__):
                shares[rank].append(items := list(islice(largest_first, self.per_pass)))
                loads[rank] += sum(self.sizes[item] for item in items)
        return shares


def passes_per_step(per_step: int, per_pass: int, count: int) -> int:
    return math.ceil(per_step / (per_pass * count))
