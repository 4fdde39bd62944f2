"""Optimiser steps: which items make up each, which rank computes them, and a `Trainer` that follows that plan.

An item is a pack, or a row for `sft`. The items of a step depend on the seed and the epoch alone, never on the number
of ranks. A rank with no item left for a pass gets an empty one, so nothing is repeated or dropped.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from prmtrain import compat
from prmtrain.runtime import ranks


@dataclass(frozen=True)
class Pass:
    """One forward pass on one rank."""

    items: list[int]
    step: list[int]  # the items of the whole step, on all ranks


@dataclass
class StepLoader:
    """A data loader that yields this rank's passes, with `per_step` items in a step and `per_pass` in a pass."""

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
        """Divide a step's items into passes for each of `count` ranks.

        Passes of like size run at the same time, and the largest of them goes to the rank with the least work so far.
        """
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


class StepTrainer(Trainer):
    """A `Trainer` whose batches come from a `StepLoader`. `sizes` has the tokens of each item."""

    def __init__(self, *, sizes: Sequence[int], per_step: int, per_pass: int = 1, **given: Any) -> None:
        super().__init__(**given)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        self.loader = StepLoader(sizes, self.collate, per_step, per_pass, seed)
        self.current: Pass | None = None  # while a pass is being trained on

    def collate(self, items: list[int]) -> dict[str, Any]:
        """Return the inputs of one pass. With no items, inputs that reach every weight and add nothing to the loss."""
        raise NotImplementedError

    @property
    def planned_steps(self) -> int:
        args = self.args
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self.loader.steps)

    def get_train_dataloader(self) -> Any:
        return self.loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return replace(dataloader, skipped=num_batches)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *given: Any, **named: Any) -> Tensor:
        # Trainer's copy of a tensor to a GPU waits for the device. A `Batch` is no tensor, and copies itself later.
        own = {"batch": inputs["batch"]} if "batch" in inputs else {k: v for k, v in inputs.items() if k != "pass"}
        with compat.replaced(self, current=inputs["pass"]):
            loss: Tensor = super().training_step(model, own, *given, **named)
        return loss
