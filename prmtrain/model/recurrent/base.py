"""`Family`: a kind of layer that mixes tokens by a convolution or a recurrence, and how it runs over a tree.

Shapes: T tokens in the pack, D the model's width.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from prmtrain.model.recurrent.tree import PackRecurrence, Scan


class Family(ABC):
    """`forward` must compute what the stock layer does, from the stock layer's own weights and submodules."""

    layers: Mapping[str, str]  # the name of the layer's class, by the type of the text model
    kind: str  # what their `layer_types` call this layer
    other_kinds: tuple[str, ...] = ()  # what they call any layers that mix no tokens

    @abstractmethod
    def forward(self, layer: Any, hidden: Tensor, tree: PackRecurrence) -> Tensor:
        """Return the layer's [1, T, D] output for a pack's [1, T, D] hidden states."""


class Recurrence(Family):
    """A family whose layers carry a state from token to token."""

    @abstractmethod
    def sample(
        self, layer: Any, tokens: int, generator: torch.Generator, device: torch.device
    ) -> tuple[Scan, list[Tensor], list[Tensor]]:
        """Return the layer's kernel for a device, with random values and gates on the CPU, for the start-up check.

        Under those gates a state must fade slowly, so that a wrong one shows. No weights are read: they may be sharded.
        """

    @abstractmethod
    def sizes(self, layer: Any) -> tuple[int, int]:
        """Return about how many fp32 numbers the layer saves for the backward pass, for a token and for a chunk."""
