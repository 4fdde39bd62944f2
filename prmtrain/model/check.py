"""The start-up check: a wrong mask gives plausible numbers and no error, so we test the real model before use.

A small tree is run packed and row by row, about 150 tokens in all. It cannot reach a sliding window; the test
suite covers those.
"""

import logging

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from prmtrain.errors import InputError, first_line
from prmtrain.model.architecture import choose_layout, fall_back
from prmtrain.model.batch import make_batch
from prmtrain.model.forward import MarkerForward
from prmtrain.packing.forest import build_pack
from prmtrain.types import EncodedTrace, Layout

logger = logging.getLogger(__name__)

# As shares of the largest logit: packed against row by row, and a branch before and after its sibling changes.
_FULL_PRECISION = (2e-3, 1e-4)
_HALF_PRECISION = (1e-1, 3e-2)

_PASSED = "Start-up check passed: packed scores equal row-by-row scores."

_Rows = list[NDArray[np.int32]]


def checked_forward(model: PreTrainedModel, requested: str | None, layout: Layout = "tree") -> MarkerForward:
    """The fastest layout that the user allows and in which the model passes the check, starting from `layout`."""
    if layout == "tree":
        layout = choose_layout(model.config, requested, model.config._attn_implementation)
    fault = layout_fault(model, layout)
    if fault is not None and layout == "tree":
        layout = fall_back(requested, f"it failed the start-up check ({fault})", "rows")
        fault = layout_fault(model, layout)
    if fault is not None and layout == "rows":
        layout = fall_back(requested, f"whole rows failed the start-up check ({fault})", "prefixes")
        fault = layout_fault(model, layout)
    if fault is not None:
        raise InputError(f"the model failed the start-up check in every layout: {fault}.")
    logger.info(_PASSED)
    return MarkerForward(model, layout)


def check_sharded(model: PreTrainedModel, wrapped: nn.Module, layout: Layout, device: torch.device, half: bool) -> None:
    """A sharded model runs only once it is wrapped, when the packs are built and it is too late to fall back."""
    if (fault := layout_fault(model, layout, wrapped.eval(), device, half=half)) is not None:
        advice = " Set packing.layout=rows." if layout == "tree" else ""
        raise InputError(f"the model failed the start-up check: {fault}.{advice}")
    logger.info(_PASSED)


@torch.no_grad()
def layout_fault(
    model: PreTrainedModel,
    layout: Layout,
    wrapped: nn.Module | None = None,
    device: torch.device | None = None,
    *,
    half: bool = False,
) -> str | None:
    """What is wrong with the model's outputs in a layout, or None. The model must be in eval mode."""
    wrapped, device = model if wrapped is None else wrapped, device or model.device
    forward = MarkerForward(model, layout)
    rows, changed = _probe_rows(model.config.get_text_config().vocab_size)
    # A model that reads ahead is read at the end of a row only.
    reads = slice(-1, None) if layout == "prefixes" else slice(None)
    expected = torch.cat([_alone(wrapped, row, device)[reads] for row in rows])
    if not expected.isfinite().all():
        raise InputError("the model's outputs are not finite; its weights are damaged.")
    try:
        packed, moved = (_packed(forward, wrapped, probe, reads, device) for probe in (rows, changed))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        return f"{type(error).__name__}: {first_line(error)}"

    tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    rounded = half or tf32 or model.dtype != torch.float32 or getattr(model, "is_quantized", False)
    agreement, isolation = _HALF_PRECISION if rounded else _FULL_PRECISION
    scale = max(expected.abs().max().item(), 1e-12)
    if not (gap := (packed - expected).abs().max().item() / scale) <= agreement:
        return f"packed and row-by-row logits differ by {gap:.1e} of their size"
    same = np.concatenate([(old == new)[reads] for old, new in zip(rows, changed, strict=True)])
    if not (gap := (packed - moved)[torch.from_numpy(same)].abs().max().item() / scale) <= isolation:
        return f"changing one branch moved other tokens' logits by {gap:.1e} of their size"
    return None


def _probe_rows(vocab_size: int) -> tuple[_Rows, _Rows]:
    """Three branches of one trunk and a second tree; then the same with the first branch's tokens replaced."""
    ids = np.random.default_rng(0).integers(2, vocab_size - 1, size=26, dtype=np.int32)
    trunk, first, second, third, other = np.split(ids, [4, 10, 15, 18])
    fork = np.ones(1, dtype=np.int32)  # the lowest id puts the changed branch first, where the others could see it
    rest = [np.concatenate([trunk, second]), np.concatenate([trunk, second[:2], third]), other]
    return [np.concatenate([trunk, fork, first]), *rest], [np.concatenate([trunk, fork, first + 1]), *rest]


def _alone(model: nn.Module, row: NDArray[np.int32], device: torch.device) -> Tensor:
    logits: Tensor = model(input_ids=torch.from_numpy(row).long()[None].to(device)).logits
    return logits[0].float().cpu()


def _packed(forward: MarkerForward, model: nn.Module, rows: _Rows, reads: slice, device: torch.device) -> Tensor:
    """The logits at the read tokens of every row, in the order of `rows`."""
    traces = []
    for index, row in enumerate(rows):
        at = np.arange(len(row), dtype=np.int32)[reads]
        traces.append(EncodedTrace(index, row, at, at, at + 1, np.zeros((len(at), 2), dtype=np.float32)))
    pack = build_pack(traces, merge=forward.layout == "tree")
    logits = forward(model, make_batch(pack, forward.layout).to(device)).cpu()
    order = np.lexsort((pack.owners[:, 1], pack.owners[:, 0]))
    return logits[torch.from_numpy(pack.owners[order, 2]).long()]
