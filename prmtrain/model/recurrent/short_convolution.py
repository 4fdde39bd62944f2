"""LFM2's short convolution, between two gates. It has no state beyond its few taps."""

from typing import Any

from torch import Tensor

from prmtrain import compat
from prmtrain.model.recurrent.base import Family
from prmtrain.model.recurrent.tree import PackRecurrence


class ShortConvolution(Family):
    layers = compat.SHORT_CONVOLUTION_LAYERS
    kind = "conv"

    def forward(self, layer: Any, hidden: Tensor, tree: PackRecurrence) -> Tensor:
        input_gate, output_gate, value = layer.in_proj(hidden).squeeze(0).chunk(3, dim=1)
        mixed = output_gate * tree.convolve(layer.conv, input_gate * value, activation=None)
        output: Tensor = layer.out_proj(mixed[None])
        return output
