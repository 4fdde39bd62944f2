"""Recurrent and convolutional layers over a tree.

A convolution takes its taps from a token's ancestors, and a recurrence starts each branch from its parent's state.

Each family of layers has a file, and `tree.py` has what they share. transformers has no interface for these layers as
it has for attention, so `adapt` replaces the `forward` of one model's own layers. That model still works and is saved
as usual: a call that passes no `pack_recurrence` runs the stock code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from prmtrain.model.recurrent.base import Family, Recurrence
from prmtrain.model.recurrent.delta_net import DeltaNet
from prmtrain.model.recurrent.mamba2 import Mamba2
from prmtrain.model.recurrent.short_convolution import ShortConvolution
from prmtrain.model.recurrent.tree import CHUNK, PackRecurrence, batches_of
from prmtrain.types import Pack

_FAMILIES = (DeltaNet(), ShortConvolution(), Mamba2())


def family_of(config: PreTrainedConfig) -> Family | None:
    """Return the family of an architecture's recurrent or convolutional layers, or None if it has none that we know."""
    return next((family for family in _FAMILIES if config.get_text_config().model_type in family.layers), None)


def layers_of(model: PreTrainedModel) -> list[nn.Module]:
    """Return the model's layers that belong to its family."""
    family = family_of(model.config)
    name = family and family.layers[model.config.get_text_config().model_type]
    return [layer for layer in model.modules() if any(kind.__name__ == name for kind in type(layer).__mro__)]


def adapt(model: PreTrainedModel) -> bool:
    """Let the model's recurrent and convolutional layers take a `pack_recurrence`. Returns whether it has any."""
    family, layers = family_of(model.config), layers_of(model)
    for layer in layers:
        if family is not None and not isinstance(layer.forward, _Forward):
            layer.forward = _Forward(family, layer, vars(layer).get("forward"))
    return bool(layers)


def saved_bytes(model: PreTrainedModel, pack: Pack, device: torch.device) -> list[int]:
    """Return about how many bytes each recurrent layer saves for the backward pass over a tree, in plain PyTorch."""
    if not isinstance(family := family_of(model.config), Recurrence):
        return []
    shapes = [(len(batch), len(batch[0].tokens)) for batch in batches_of(pack, device)]
    chunks = sum(count * math.ceil(length / CHUNK) for count, length in shapes)
    tokens = sum(count * length for count, length in shapes) if device.type == "cpu" else chunks * CHUNK
    return [
        4 * (tokens * per_token + chunks * per_chunk) for per_token, per_chunk in map(family.sizes, layers_of(model))
    ]


@dataclass(frozen=True, eq=False, repr=False)
class _Forward:
    """A layer's `forward`. It is no closure, so that a copy of the model gets one that runs the copy's weights.

    The tree comes as an argument because activation checkpointing calls the layer again, after the pass has ended.
    """

    family: Family
    layer: nn.Module
    replaced: Callable[..., Tensor] | None  # what another library had already put in place of the class's method

    def __call__(
        self, hidden_states: Tensor, *given: Any, pack_recurrence: PackRecurrence | None = None, **named: Any
    ) -> Any:
        if pack_recurrence is not None:
            return _run_uncompiled(self.family, self.layer, hidden_states, pack_recurrence)
        if self.replaced is not None:
            return self.replaced(hidden_states, *given, **named)
        return type(self.layer).forward(self.layer, hidden_states, *given, **named)


def _run(family: Family, layer: nn.Module, hidden: Tensor, tree: PackRecurrence) -> Tensor:
    return family.forward(layer, hidden, tree)


_run_uncompiled = torch.compiler.disable(_run)  # its shapes change with every pack
