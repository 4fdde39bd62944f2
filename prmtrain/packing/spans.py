"""Cutting a pack into spans of queries, each with the keys that it can see.

In depth-first order, whatever a span sees before itself is an ancestor of its first token. So a span needs one
gathered path, however much else is in the pack.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from prmtrain.types import Pack

if TYPE_CHECKING:
    from numpy.typing import NDArray

PATH_PER_TILE = 4  # so the gathered keys are at most five times the pack


@dataclass(frozen=True)
class Spans:
    query_counts: list[int]
    key_counts: list[int]
    keys: NDArray[np.int64]  # for each span in turn, its ancestors and then its own tokens


def run_starts(pack: Pack) -> list[int]:
    """Where each chain begins. A chain's keys are one path, so its attention is plainly causal."""
    return [0, *(np.flatnonzero(np.diff(pack.position_ids) != 1) + 1).tolist()]


def tile_starts(pack: Pack, size: int) -> list[int]:
    """Tiles of `size` tokens whatever the branches, and larger ones deep in a long path."""
    starts = [0]
    while (end := starts[-1] + max(size, int(pack.position_ids[starts[-1]]) // PATH_PER_TILE)) < len(pack.input_ids):
        starts.append(end)
    return starts


def spans_of(pack: Pack, starts: list[int], window: int | None) -> Spans:
    keys, bounds = [], [*starts, len(pack.input_ids)]
    for start, end in pairwise(bounds):
        path = np.flatnonzero(pack.subtree_end[:start] > start)
        if window is not None:
            path = path[max(int(pack.position_ids[start:end].min()) - window + 1, 0) :]
        keys.append(np.concatenate([path, np.arange(start, end)]))
    return Spans(np.diff(bounds).tolist(), [len(part) for part in keys], np.concatenate(keys))
