"""The tree mask, under which each token sees only itself and its ancestors.

transformers uses a 4D mask as given, so causality and sliding windows must both be in it. The mask is additive, because
eager attention silently misreads a boolean one, and SDPA would convert it again in every layer. Over a whole pack its
cost grows with the square of the pack, so that form is used only where no kernel can be.
"""

from collections.abc import Mapping

import torch
from torch import Tensor


def span_mask(
    queries: Tensor, keys: Tensor, subtree_end: Tensor, position_ids: Tensor, window: int | None, dtype: torch.dtype
) -> Tensor:
    """Return the [1, 1, Q, K] mask between [Q] query tokens and [K] key tokens, given by their indices in the pack.

    The sliding window is measured along a token's path, not by distance within the pack.
    """
    visible = (keys <= queries[:, None]) & (queries[:, None] < subtree_end[keys])
    if window is not None:
        visible &= position_ids[keys] > position_ids[queries, None] - window
    return additive(visible, dtype)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn [Q, K] booleans into a [1, 1, Q, K] mask: 0 where a key is visible, and the lowest number elsewhere."""
    mask = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=visible.device)
    return mask.masked_fill_(visible, 0.0)[None, None]


def tree_masks(
    subtree_end: Tensor, position_ids: Tensor, windows: Mapping[str, int | None], dtype: torch.dtype
) -> Tensor | dict[str, Tensor]:
    """Return a whole pack's [1, 1, T, T] mask, as the model's `attention_mask`.

    A model with several kinds of layer gets a dict with a mask for each kind. Other models refuse a dict.
    """
    index = torch.arange(len(subtree_end), device=subtree_end.device)
    masks = {kind: span_mask(index, index, subtree_end, position_ids, size, dtype) for kind, size in windows.items()}
    return masks if len(masks) > 1 else next(iter(masks.values()))
