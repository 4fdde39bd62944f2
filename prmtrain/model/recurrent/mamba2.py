"""Mamba2, as in Nemotron-H and Granite 4: a short convolution, and then a selective scan.

The kernel is that of transformers, which on a GPU calls mamba-ssm if that is installed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prmtrain import compat
from prmtrain.model.recurrent.base import Recurrence
from prmtrain.model.recurrent.tree import CHUNK, PackRecurrence, Scan, fitted_chunk


class Mamba2(Recurrence):
    layers = compat.MAMBA2_LAYERS
    kind = "linear_attention"
    other_kinds = ("mlp", "moe")  # Nemotron-H lists its feed-forward layers too

    def forward(self, layer: Any, hidden: Tensor, tree: PackRecurrence) -> Tensor:
        widths = [layer.intermediate_size, layer.conv_dim, layer.num_heads]
        gate, mixed, step = layer.in_proj(hidden).squeeze(0).split(widths, dim=1)
        mixed = tree.convolve(layer.conv1d, mixed, layer.activation)
        value, key, query = mixed.split([layer.intermediate_size, *[layer.n_groups * layer.ssm_state_size] * 2], dim=1)
        value = value.unflatten(1, (layer.num_heads, -1))
        key, query = (each.unflatten(1, (layer.n_groups, -1)) for each in (key, query))
        # The kernel could do this itself, but it would then raise the padding's time step above zero.
        step = functional.softplus(step.float() + layer.dt_bias).clamp(*layer.time_step_limit)
        read = tree.scan(_kernel(-layer.A_log.float().exp(), layer.D), [value, key, query], [step])
        output: Tensor = layer.out_proj(layer.norm(read.flatten(1)[None], gate[None]).to(hidden.dtype))
        return output

    def sample(
        self, layer: Any, tokens: int, generator: torch.Generator, device: torch.device
    ) -> tuple[Scan, list[Tensor], list[Tensor]]:
        keys = (layer.n_groups, layer.ssm_state_size)
        values = [
            torch.randn(tokens, *shape, generator=generator)
            for shape in ((layer.num_heads, layer.head_dim), keys, keys)
        ]
        ones = torch.ones(layer.num_heads, device=device)
        return _kernel(-0.02 * ones, ones), values, [torch.rand(tokens, layer.num_heads, generator=generator)]

    def sizes(self, layer: Any) -> tuple[int, int]:
        heads, value, key = layer.num_heads, layer.head_dim, layer.ssm_state_size
        return heads * (12 * value + 6 * key + 3 * CHUNK), 4 * heads * value * key


def _kernel(rate: Tensor, skip: Tensor) -> Scan:
    """Return the scan for each head's [heads] rate of decay and weight of the skip connection."""

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        value, key, query, step = inputs
        chunk = fitted_chunk(value.shape[1]) if value.is_cpu else CHUNK
        return compat.selective_scan(value, step, rate, key, query, skip, state, chunk)

    return scan
