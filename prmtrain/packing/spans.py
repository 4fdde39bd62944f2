"""Cutting a pack into spans of consecutive queries, each with the keys that it can see, for the attention kernels.

In depth-first order, every earlier token that a span can see is an ancestor of its first token. So a span's keys are
one path and its own tokens, however much else is in the pack.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from prmtrain.types import Pack

if TYPE_CHECKING:
    from numpy.typing import NDArray

PATH_PER_TILE = 4  # the most ancestors for each token of a tile, so the keys are at most five times the pack


@dataclass(frozen=True)
class Spans:
    """The number of queries and of keys in each span, and the keys' indices in the pack."""

    query_counts: list[int]
    key_counts: list[int]
    keys: NDArray[np.int64]  # for each span in turn, its ancestors and then its own tokens


def run_starts(pack: Pack) -> list[int]:
    """Return where each chain begins: a stretch of tokens in which each is the child of the one before.

    Its keys are one path, so its attention is ordinary causal attention.
    """
    return [0, *(np.flatnonzero(np.diff(pack.position_ids) != 1) + 1).tolist()]


def tile_starts(pack: Pack, size: int) -> list[int]:
    """Return where each tile begins. Tiles have `size` tokens, or more deep in a long path, and ignore branching."""
    starts = [0]
    while (end := starts[-1] + max(size, int(pack.position_ids[starts[-1]]) // PATH_PER_TILE)) < len(pack.input_ids):
        starts.append(end)
    return starts


def spans_of(pack: Pack, starts: list[int], window: int | None) -> Spans:
    """Return the spans that begin at `starts`. Ancestors outside the sliding `window` are left out."""
    keys, bounds = [], [*starts, len(pack.input_ids)]
    for start, end in pairwise(bounds):
        path = np.flatnonzero(pack.subtree_end[:start] > start)
        if window is not None:
            path = path[max(int(pack.position_ids[start:end].min()) - window + 1, 0) :]
        keys.append(np.concatenate([path, np.arange(start, end)]))
    return Spans(np.diff(bounds).tolist(), [len(part) for part in keys], np.concatenate(keys))
