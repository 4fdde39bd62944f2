"""The start-up check of a recurrence's kernel, which on a GPU may come from any version of another package.

Row-by-row training never passes that kernel a state, and never asks for a state's gradient, so a fault there could go
unnoticed by its other users. The check of the hidden states runs no backward pass, and in half precision rounding could
hide a wrong state from it. So the kernel is also run alone, on random inputs: over a tree, and on each path whole.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from prmtrain import compat
from prmtrain.errors import InputError, first_line
from prmtrain.model.recurrent import family_of, layers_of
from prmtrain.model.recurrent.base import Recurrence
from prmtrain.model.recurrent.tree import GPU_STRIDE, PackRecurrence, Scan
from prmtrain.packing.forest import build_pack
from prmtrain.types import EncodedTrace, Pack

_FULL_PRECISION, _HALF_PRECISION = 5e-3, 5e-2  # relative errors; Triton multiplies fp32 numbers as TF32
# Each path's tokens on the trunk, and its own. On any device a state is passed on twice, and a segment is padded.
_PATHS = ((2 * GPU_STRIDE + 9, 0), (2 * GPU_STRIDE, 7), (GPU_STRIDE + 3, 11))


def recurrence_fault(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the model's recurrent or convolutional layers cannot run a tree in this precision, or None."""
    family, layers = family_of(model.config), layers_of(model)
    if family is None:
        return None
    if len(layers) != model.config.get_text_config().layer_types.count(family.kind):
        return f"its {family.kind} layers are not of the class that prmtrain knows"
    try:
        compat.check(compat.FOR_RECURRENT_LAYERS)
    except InputError as error:
        return str(error).partition(",")[0]
    if not (layers and isinstance(family, Recurrence)):
        return None
    pack = _probe_pack()
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        try:
            kernel, values, gates = family.sample(
                layers[0], len(pack.input_ids), torch.Generator().manual_seed(0), device
            )
            gap = _gap(kernel, [each.to(device, dtype) for each in values], [each.to(device) for each in gates], pack)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton and the packages built on it raise classes of their own
            return f"the recurrence's kernel does not run here: {type(error).__name__}: {first_line(error)[:120]}"
    if not gap <= (_FULL_PRECISION if dtype == torch.float32 else _HALF_PRECISION):
        return f"the recurrence's outputs or gradients differ by {gap:.1e} between a tree and its rows"
    return None


def _gap(kernel: Scan, values: Sequence[Tensor], gates: Sequence[Tensor], pack: Pack) -> float:
    """Return the largest relative error, among the outputs and each input's gradient, of a tree against its rows."""
    inputs, device = [each.requires_grad_() for each in (*values, *gates)], values[0].device
    paths = [
        torch.from_numpy(np.flatnonzero(pack.subtree_end[: end + 1] > end)).to(device) for end in pack.marker_index
    ]
    packed = PackRecurrence(pack, device).scan(kernel, values, gates)[torch.cat(paths)].float()
    whole = torch.cat([kernel([each[path][None] for each in inputs], None)[0][0] for path in paths]).float()
    weights = torch.randn(whole.shape, generator=torch.Generator().manual_seed(0)).to(device)
    got, expected = ([output, *torch.autograd.grad(output, inputs, weights)] for output in (packed, whole))
    gaps = [(ours - exact).float().norm() / exact.float().norm() for ours, exact in zip(got, expected, strict=True)]
    return torch.stack(gaps).max().item()


def _probe_pack() -> Pack:
    """Return a tree with a marker at the end of each path."""
    traces = []
    for index, (shared, own) in enumerate(_PATHS):
        ids = np.array([0] * shared + [index] * own, dtype=np.int32)
        end = np.array([len(ids) - 1], dtype=np.int32)
        traces.append(EncodedTrace(index, ids, np.zeros_like(end), end, end + 1, np.zeros((1, 2), dtype=np.float32)))
    return build_pack(traces)
