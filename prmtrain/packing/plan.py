"""Which traces share a pack.

Every trace goes whole into exactly one pack, so a tree that is split repeats tokens but never a label. A trace longer
than a pack gets a larger pack, which only its own prefixes share.
"""

import bisect
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from prmtrain.packing.forest import build_pack, depth_first, shared_length
from prmtrain.types import EncodedTrace, Layout, Pack

# Rows are sorted by length within a shuffled window: little padding, yet a mix of problems.
_ROWS_PER_WINDOW = 1024


@dataclass
class _Branch:
    traces: list[EncodedTrace]
    size: int


def make_packs(
    traces: Sequence[EncodedTrace], problems: Sequence[Hashable], *, layout: Layout, max_tokens: int, seed: int = 0
) -> list[Pack]:
    """`problems[trace.trace]` names a trace's problem; a problem's traces stay together as far as they fit."""
    if layout == "tree":
        return [build_pack(group) for group in _tree_groups(traces, problems, max_tokens)]
    if layout == "prefixes":
        traces = [trace.select(slice(step, step + 1)) for trace in traces for step in range(len(trace.steps))]
    return [build_pack(group, merge=False) for group in _row_groups(traces, max_tokens, seed)]


def _tree_groups(
    traces: Sequence[EncodedTrace], problems: Sequence[Hashable], max_tokens: int
) -> list[list[EncodedTrace]]:
    """Best-fit decreasing over the trees, or over the branches of those that do not fit a pack."""
    trees = defaultdict(list)
    for trace in traces:
        trees[problems[trace.trace]].append(trace)
    branches = [branch for tree in trees.values() for branch in _split(tree, max_tokens)]
    # The start that all traces share, such as a system prompt, is paid for once in a pack.
    common = min((shared_length(traces[0].input_ids, trace.input_ids) for trace in traces), default=0)

    groups: list[list[EncodedTrace]] = []
    rooms: list[tuple[int, int]] = []  # (tokens left, group), rising
    for branch in sorted(branches, key=lambda branch: -branch.size):
        place = bisect.bisect_left(rooms, (branch.size - common, 0))
        if place < len(rooms):
            room, group = rooms.pop(place)
        else:
            room, group = max_tokens - common, len(groups)
            groups.append([])
        groups[group] += branch.traces
        bisect.insort(rooms, (room - (branch.size - common), group))
    return groups


def _split(tree: list[EncodedTrace], max_tokens: int) -> list[_Branch]:
    branches: list[_Branch] = []
    for trace in depth_first(tree):
        length = len(trace.input_ids)
        if branches:
            branch = branches[-1]
            size = branch.size + length - shared_length(branch.traces[-1].input_ids, trace.input_ids)
            if size <= max(max_tokens, length):
                branch.traces.append(trace)
                branch.size = size
                continue
        branches.append(_Branch([trace], length))
    return branches


def _row_groups(traces: Sequence[EncodedTrace], max_tokens: int, seed: int) -> Iterator[list[EncodedTrace]]:
    """Batches whose padded size fits a pack."""
    shuffled = random.Random(seed).sample(traces, len(traces))
    for start in range(0, len(shuffled), _ROWS_PER_WINDOW):
        window = sorted(shuffled[start : start + _ROWS_PER_WINDOW], key=lambda trace: -len(trace.input_ids))
        while window:
            count = max(max_tokens // len(window[0].input_ids), 1)
            yield window[:count]
            window = window[count:]
