"""The start-up check: a wrong mask gives plausible numbers and no error, so we test the real model before use.

A small tree is run packed and row by row, about 150 tokens in all. It cannot reach a sliding window; the test
suite covers those.
"""

import logging
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from prmtrain.errors import InputError, first_line
from prmtrain.model.architecture import choose_layout, fall_back, head_shape
from prmtrain.model.batch import make_batch
from prmtrain.model.forward import MarkerForward
from prmtrain.model.kernels import Runs, Tiles
from prmtrain.packing.forest import build_pack
from prmtrain.types import EncodedTrace, Kernel, Layout, Pack

logger = logging.getLogger(__name__)

# As shares of the largest logit: packed against row by row, and a branch before and after its sibling changes.
_FULL_PRECISION = (2e-3, 1e-4)
_HALF_PRECISION = (1e-1, 3e-2)
_FLASH_AGREEMENT = 3e-2

_PASSED = "Start-up check passed: packed scores equal row-by-row scores."

_Rows = list[NDArray[np.int32]]


def checked_forward(
    model: PreTrainedModel, requested: str | None, layout: Layout = "tree", kernel: Kernel | Literal["auto"] = "auto"
) -> MarkerForward:
    """The fastest layout and kernel that the user allows and that pass the check, starting from `layout`."""
    if layout == "tree":
        layout = choose_layout(model.config, requested, model.config._attn_implementation)
    forward, fault = _fastest(model, layout, kernel, model, model.device)
    if fault is not None and layout == "tree":
        layout = fall_back(requested, f"it failed the start-up check ({fault})", "rows")
        forward, fault = _fastest(model, layout, "auto", model, model.device)
    if fault is not None and layout == "rows":
        layout = fall_back(requested, f"whole rows failed the start-up check ({fault})", "prefixes")
        forward, fault = _fastest(model, layout, "auto", model, model.device)
    if fault is not None:
        raise InputError(f"the model failed the start-up check in every layout: {fault}.")
    logger.info(_PASSED)
    return forward


def checked_sharded(
    model: PreTrainedModel,
    wrapped: nn.Module,
    layout: Layout,
    kernel: Kernel | Literal["auto"],
    device: torch.device,
    half: bool,
) -> MarkerForward:
    """A sharded model runs only once it is wrapped, when the packs are built and the layout cannot change."""
    wrapped.eval()
    forward, fault = _fastest(model, layout, kernel, wrapped, device, half=half)
    if fault is not None:
        advice = " Set packing.layout=rows." if layout == "tree" else ""
        raise InputError(f"the model failed the start-up check: {fault}.{advice}")
    logger.info(_PASSED)
    return forward


def _fastest(
    model: PreTrainedModel,
    layout: Layout,
    asked: Kernel | Literal["auto"],
    wrapped: nn.Module,
    device: torch.device,
    *,
    half: bool = False,
) -> tuple[MarkerForward, str | None]:
    """The first kernel that passes; or the last, with its fault."""
    obstacle = _kernel_obstacle(model, layout)
    for kernel in _kernels_before_dense(asked, obstacle, device):
        fault = obstacle or (flash_fault(model.config, device) if kernel == "flash" else None)
        if fault is None:
            forward = MarkerForward(model, layout, kernel)
            if (fault := layout_fault(model, forward, wrapped, device, half=half)) is None:
                return forward, None
        if asked != "auto":
            raise InputError(f"packing.kernel={kernel} cannot be used: {fault}. Leave it at auto.")
        logger.info("Not using the %s kernel: %s.", kernel, fault)
    forward = MarkerForward(model, layout)
    return forward, layout_fault(model, forward, wrapped, device, half=half)


def _kernels_before_dense(asked: Kernel | Literal["auto"], obstacle: str | None, device: torch.device) -> list[Kernel]:
    """Fastest first. One that the user named is tried in spite of an obstacle, which then becomes an error."""
    if asked == "dense":
        return []
    if asked != "auto":
        return [asked]
    if obstacle is not None:
        return []
    return ["flash", "tiles"] if device.type == "cuda" else ["tiles"]


def _kernel_obstacle(model: PreTrainedModel, layout: Layout) -> str | None:
    if layout != "tree":
        return "the layout is rows"
    if model.config._attn_implementation == "eager":  # which is how models get soft-capping and attention sinks
        return "the model uses eager attention"
    return None


def flash_fault(config: PreTrainedConfig, device: torch.device) -> str | None:
    """Half precision hides much in a model's logits, so FlashAttention also meets fp32 tiles on its own.

    The gradients and a sliding window are compared too.
    """
    pack, (heads, key_heads, size) = _probe_pack(_probe_rows(1000)[0], slice(None), merge=True), head_shape(config)
    generator = torch.Generator().manual_seed(0)

    def results(kernel: Runs | Tiles, inputs: list[Tensor]) -> list[Tensor]:
        query, key, value = (part.requires_grad_() for part in inputs[:3])
        output = kernel(query, key, value, None, 0.0)
        return [output, *torch.autograd.grad(output, (query, key, value), inputs[3].transpose(1, 2))]

    with torch.inference_mode(False), torch.enable_grad():
        shapes = [(1, count, len(pack.input_ids), size) for count in (heads, key_heads, key_heads, heads)]
        drawn = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
        for window in (None, 3):
            try:
                got = results(Runs(pack, window, device), [part.to(device, copy=True) for part in drawn])
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                return f"FlashAttention does not run here ({first_line(error)[:120]})"
            expected = results(Tiles(pack, window, drawn[0].device, torch.float32), [part.float() for part in drawn])
            for ours, exact in zip(got, expected, strict=True):
                if not (gap := ((ours.cpu() - exact).norm() / exact.norm()).item()) <= _FLASH_AGREEMENT:
                    return f"FlashAttention differs from SDPA by {gap:.1e}"
    return None


@torch.no_grad()
def layout_fault(
    model: PreTrainedModel, forward: MarkerForward, wrapped: nn.Module, device: torch.device, *, half: bool = False
) -> str | None:
    """What is wrong with the model's outputs in a layout, or None. The model must be in eval mode."""
    rows, changed = _probe_rows(model.config.get_text_config().vocab_size)
    # A model that reads ahead is read at the end of a row only.
    reads = slice(-1, None) if forward.layout == "prefixes" else slice(None)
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


def _probe_pack(rows: _Rows, reads: slice, *, merge: bool) -> Pack:
    traces = []
    for index, row in enumerate(rows):
        at = np.arange(len(row), dtype=np.int32)[reads]
        traces.append(EncodedTrace(index, row, at, at, at + 1, np.zeros((len(at), 2), dtype=np.float32)))
    return build_pack(traces, merge=merge)


def _packed(forward: MarkerForward, model: nn.Module, rows: _Rows, reads: slice, device: torch.device) -> Tensor:
    """The logits at the read tokens of every row, in the order of `rows`."""
    pack = _probe_pack(rows, reads, merge=forward.layout == "tree")
    logits = forward(model, make_batch(pack, forward.layout).to(device)).cpu()
    order = np.lexsort((pack.owners[:, 1], pack.owners[:, 0]))
    return logits[torch.from_numpy(pack.owners[order, 2]).long()]
