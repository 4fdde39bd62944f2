"""Faster fp32 linear layers on AMD processors with AVX-512.

torch gives fp32 matrix products to MKL, which leaves AVX-512 unused on those processors. oneDNN, which torch also
ships, does the same arithmetic in less than half the time.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prmtrain import compat

_FEWEST_WEIGHTS, _FEWEST_TOKENS = 2**16, 16  # below these, preparing the call costs more than it saves


def is_faster() -> bool:
    """Return whether this is a processor on which oneDNN beats MKL."""
    processor = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in processor["cpu_name"] and bool(processor.get("avx512_f"))


def speed_up(model: nn.Module) -> None:
    """Send the model's large linear layers through oneDNN, if that is faster here.

    Only their `forward` is replaced, so the model is saved as before.
    """
    for layer in model.modules() if is_faster() else ():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.numel() >= _FEWEST_WEIGHTS:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    plain = input.is_cpu and input.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if torch.compiler.is_compiling() or not plain or input.numel() < _FEWEST_TOKENS * layer.in_features:
        return functional.linear(input, layer.weight, layer.bias)
    output: Tensor = _Product.apply(input, layer.weight)  # type: ignore[no-untyped-call]
    return output if layer.bias is None else output + layer.bias


class _Product(torch.autograd.Function):
    """A linear layer's product in oneDNN: [..., inputs] by [outputs, inputs] to [..., outputs]."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(input if context.needs_input_grad[1] else None, weight)
        return _times_transposed(input, weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (input, weight), (gradient,) = context.saved_tensors, gradients
        of_input = _times_transposed(gradient, weight.T) if context.needs_input_grad[0] else None
        if input is None:
            return of_input, None
        return of_input, _times_transposed(gradient.flatten(0, -2).T, input.flatten(0, -2).contiguous().T)


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = compat.onednn_linear(left, right)
    return product
