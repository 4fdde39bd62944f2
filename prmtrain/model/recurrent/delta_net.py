"""Gated DeltaNet, as in Qwen3.5 and Qwen3-Next: a short convolution, and then the gated delta rule.

The kernel is that of transformers, which on a GPU calls flash-linear-attention if that is installed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prmtrain import compat
from prmtrain.model.recurrent.base import Recurrence
from prmtrain.model.recurrent.tree import CHUNK, PackRecurrence, Scan, fitted_chunk


class DeltaNet(Recurrence):
    layers = compat.DELTA_NET_LAYERS
    kind = "linear_attention"

    def forward(self, layer: Any, hidden: Tensor, tree: PackRecurrence) -> Tensor:
        mixed, output_gate, strength, step = (each.squeeze(0) for each in _projections(layer, hidden))
        mixed = tree.convolve(layer.conv1d, mixed, layer.activation)
        query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=1)
        query, key = (each.unflatten(1, (layer.num_k_heads, -1)) for each in (query, key))
        value = value.unflatten(1, (layer.num_v_heads, -1))
        log_decay = functional.softplus(step.float() + layer.dt_bias) * -layer.A_log.float().exp()
        read = tree.scan(_scan, [query, key, value], [log_decay, strength.sigmoid()]).flatten(0, 1)
        output: Tensor = layer.out_proj(layer.norm(read, output_gate.reshape(read.shape)).view(1, len(mixed), -1))
        return output

    def sample(
        self, layer: Any, tokens: int, generator: torch.Generator, device: torch.device
    ) -> tuple[Scan, list[Tensor], list[Tensor]]:
        keys, values = (layer.num_k_heads, layer.head_k_dim), (layer.num_v_heads, layer.head_v_dim)
        gates = [scale * torch.rand(tokens, layer.num_v_heads, generator=generator) for scale in (-0.02, 1)]
        return _scan, [torch.randn(tokens, *shape, generator=generator) for shape in (keys, keys, values)], gates

    def sizes(self, layer: Any) -> tuple[int, int]:
        heads, key, value = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
        return heads * (12 * key + 8 * value + 4 * CHUNK), heads * key * value


def _scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, strength = inputs
    chunk = fitted_chunk(query.shape[1]) if query.is_cpu else None
    return compat.gated_delta_rule(query, key, value, log_decay, strength, state, chunk)


def _projections(layer: Any, hidden: Tensor) -> list[Tensor]:
    """Return the queries, keys and values side by side, the output's gate, the update's strength, and the time step."""
    if not hasattr(layer, "in_proj_qkvz"):
        return [project(hidden) for project in (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)]
    # Qwen3-Next has two projections, whose outputs are interleaved by key head.
    *mixed, gate, strength, step = compat.untangle_qwen3_next(
        layer, layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
    )
    return [torch.cat([each.flatten(2) for each in mixed], dim=2), gate, strength, step]
