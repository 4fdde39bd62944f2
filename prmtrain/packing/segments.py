"""Cutting a pack into plain sequences, for the layers that take no mask: convolutions and recurrences.

A chain is a stretch of consecutive tokens on one path. A convolution needs the few ancestors before each chain. A
recurrence needs the state that those ancestors leave, so a chain is cut into segments where another branches off, and
each segment starts from its parent's final state.

Cutting at every fork would give many tiny segments, each with a large state and each waiting for the one before. So
states are kept only at depths that are multiples of a stride, and a chain first replays its ancestors since the last
such depth. That repeats less than a stride of tokens for each chain, and only inside the recurrence.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from prmtrain.packing.spans import run_starts
from prmtrain.types import Pack

if TYPE_CHECKING:
    from numpy.typing import NDArray

NO_TOKEN = -1  # before a root


@dataclass(frozen=True)
class Segment:
    """Tokens on one path that a recurrence reads in one go. All tokens are given by their indices in the pack."""

    tokens: NDArray[np.int64]
    replayed: int  # how many of the first tokens are ancestors, whose outputs come from another segment
    parent: int  # the token whose state it starts from, which ends another segment; or NO_TOKEN
    is_leaf: bool  # no segment starts from its final state


def with_context(pack: Pack, size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return a sequence in which each chain follows its `size` nearest ancestors, and [T] each token's place in it."""
    parts, places, length = [], [], 0
    for path, depth in _chains(pack):
        parts += [np.full(max(size - depth, 0), NO_TOKEN), path[max(depth - size, 0) :].copy()]
        places.append(length + size + np.arange(len(path) - depth))
        length += size + len(path) - depth
    return np.concatenate(parts), np.concatenate(places)


def segments_of(pack: Pack, stride: int) -> list[Segment]:
    """Return segments that together compute every token once, each after the segment that it starts from."""
    chains = []
    for path, depth in _chains(pack):
        first = depth - depth % stride
        chains.append((path[first:].copy(), depth - first, int(path[first - 1]) if first else NO_TOKEN))
    is_parent = np.zeros(len(pack.input_ids), dtype=np.bool_)
    is_parent[[parent for _, _, parent in chains if parent != NO_TOKEN]] = True
    segments = []
    for tokens, replayed, parent in chains:
        cuts = (np.flatnonzero(is_parent[tokens[replayed:]]) + replayed + 1).tolist()
        for start, end in pairwise([0, *cuts, len(tokens)]):
            before = int(tokens[start - 1]) if start else parent
            segments.append(Segment(tokens[start:end], 0 if start else replayed, before, is_leaf=end == len(tokens)))
    return segments


def in_batches(segments: list[Segment], most_padding: int, most_segments: int) -> list[list[Segment]]:
    """Group segments into batches, each of which needs the final states of earlier batches only.

    A batch holds segments of one depth. Nothing waits for a leaf, so the leaves of all depths come last, together.
    Segments are sorted by length, and a new batch begins where padding one would exceed `most_padding` tokens in all.
    """
    depth_after, by_depth = {NO_TOKEN: 0}, defaultdict(list)
    for segment in segments:
        depth = depth_after[segment.parent]
        depth_after[int(segment.tokens[-1])] = depth + 1
        by_depth[len(segments) if segment.is_leaf and depth else depth].append(segment)
    batches: list[list[Segment]] = []
    for depth in sorted(by_depth):
        longest, *others = sorted(by_depth[depth], key=lambda segment: -len(segment.tokens))
        batches.append([longest])
        padding = 0
        for segment in others:
            padding += len(batches[-1][0].tokens) - len(segment.tokens)
            if padding > most_padding or len(batches[-1]) == most_segments:
                batches.append([])
                padding = 0
            batches[-1].append(segment)
    return batches


def _chains(pack: Pack) -> Iterator[tuple[NDArray[np.int64], int]]:
    """Yield for each chain the path from its root to its last token, and the depth of its first token."""
    path = np.zeros(0, dtype=np.int64)
    for start, end in pairwise([*run_starts(pack), len(pack.input_ids)]):
        depth = int(pack.position_ids[start])
        path = np.concatenate([path[:depth], np.arange(start, end)])
        yield path, depth
