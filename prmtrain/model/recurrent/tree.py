"""A convolution and a recurrence over a pack, computed by kernels that know only plain sequences.

Both gather the tokens into sequences, as `packing/segments.py` plans, and gather the outputs back. Autograd then sums
the gradients of a shared token or state. Neither waits for the device.

Shapes: T tokens in the pack, C channels, B segments in a batch, L tokens in the longest of them.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from prmtrain import compat
from prmtrain.model.batch import send, take_rows
from prmtrain.packing.segments import NO_TOKEN, Segment, in_batches, segments_of, with_context
from prmtrain.types import Pack

# The stride of the states, and a batch's most padding and most segments. A call costs a GPU more, and padding less.
CPU_STRIDE, GPU_STRIDE = 16, 64
_CPU_BATCH, _GPU_BATCH = (128, 32), (4096, 256)
CHUNK = 64

# From [B, L, ...] inputs and a [B, ...] initial state, or None for zeros, to [B, L, ...] outputs and the final state.
Scan = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]


class PackRecurrence:
    """The convolutions and recurrences of all layers in one forward pass over a pack. It plans each once."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._pack, self._device = pack, device
        self._contexts: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, layer: nn.Conv1d, states: Tensor, activation: str | None) -> Tensor:
        """Apply a causal depthwise convolution to [T, C] states, with each token's ancestors as its taps."""
        size = layer.kernel_size[0] - 1
        if size not in self._contexts:
            tokens, places = with_context(self._pack, size)
            self._contexts[size] = send(tokens - NO_TOKEN, self._device), send(places, self._device)
        rows, own = self._contexts[size]
        sequence = take_rows(functional.pad(states, (0, 0, 1, 0)), rows)  # row 0 stands for NO_TOKEN
        output = compat.causal_convolution(sequence[None].mT, layer.weight[:, 0], layer.bias)
        output = take_rows(output.squeeze(0).T, own)
        # The kernel could apply the activation, but a CPU is slow at its gradient in the kernel's transposed layout.
        return ACT2FN[activation](output) if activation else output

    def scan(self, kernel: Scan, values: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        """Run a recurrence along every path, and return its [T, ...] outputs.

        The kernel's inputs are the [T, ...] `values` and then the [T, heads] `gates`. A token whose gates are all zero
        must leave the state as it is, because that is how segments are padded.
        """
        batches, tokens, is_padding, places = self._plan
        inputs = [take_rows(each, tokens) for each in values]
        inputs += [take_rows(each, tokens).masked_fill(is_padding.to(each.device), 0) for each in gates]
        # `split` and `unbind`, not slices, each of which would get a gradient of the whole tensor's size.
        sizes = [len(batch) * len(batch[0].tokens) for batch in batches]
        states: dict[int, Tensor] = {}  # in fp32, by the token that leaves them
        outputs = []
        for batch, *parts in zip(batches, *(each.split(sizes) for each in inputs), strict=True):
            output, final = kernel([part.unflatten(0, (len(batch), -1)) for part in parts], _initial(batch, states))
            outputs.append(output.flatten(0, 1))
            ends = zip(batch, final.float().unbind(), strict=True)
            states |= {int(segment.tokens[-1]): state for segment, state in ends if not segment.is_leaf}
        return take_rows(torch.cat(outputs), places)

    @cached_property
    def _plan(self) -> tuple[list[list[Segment]], Tensor, Tensor, Tensor]:
        """The batches; their N tokens with padding, end to end; [N, 1] which are padding; [T] each token's place."""
        batches = batches_of(self._pack, self._device)
        tokens, is_padding, places, start = [], [], np.empty(len(self._pack.input_ids), dtype=np.int64), 0
        for batch in batches:
            columns = np.arange(len(batch[0].tokens))
            for segment in batch:
                own = slice(segment.replayed, len(segment.tokens))
                places[segment.tokens[own]] = start + columns[own]
                tokens.append(segment.tokens.take(columns, mode="clip"))
                is_padding.append(columns >= len(segment.tokens))
                start += len(columns)
        device = self._device
        padding = send(np.concatenate(is_padding)[:, None], device)
        return batches, send(np.concatenate(tokens), device), padding, send(places, device)


def batches_of(pack: Pack, device: torch.device) -> list[list[Segment]]:
    """Return the batches in which a device runs a recurrence over the pack."""
    if device.type == "cpu":
        return in_batches(segments_of(pack, CPU_STRIDE), *_CPU_BATCH)
    return in_batches(segments_of(pack, GPU_STRIDE), *_GPU_BATCH)


def fitted_chunk(length: int) -> int:
    """Return the size of chunk that leaves the least padding, for the kernels in plain PyTorch, which take any."""
    return math.ceil(length / math.ceil(length / CHUNK))


def _initial(batch: list[Segment], states: dict[int, Tensor]) -> Tensor | None:
    """Return the [B, ...] states that a batch starts from. Its segments are all roots, or none is."""
    return None if batch[0].parent == NO_TOKEN else torch.stack([states[segment.parent] for segment in batch])
