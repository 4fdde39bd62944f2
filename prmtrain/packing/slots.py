"""Where each token's keys and values are kept while trees grow. Bookkeeping only; `model/cached.py` has the tensors.

A token has one slot, shared by all the paths through it in its owner's tree. When slots run out, side branches are
forgotten first and then whole trees. What is forgotten is computed again if it is asked for, so no score depends on
the number of slots.
"""

from __future__ import annotations

import bisect
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from prmtrain.packing.forest import depth_first_key, shared_length
from prmtrain.types import EncodedTrace

if TYPE_CHECKING:
    from prmtrain.types import Ints


@dataclass(frozen=True)
class Path:
    """A trace in slots. Its tokens from `start` on were new when it was added."""

    owner: Hashable
    row: EncodedTrace
    slots: Ints  # [L]
    start: int
    round: int


class Slots:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.round = 0  # the caller counts; the paths of an owner's latest round are its main branches
        self._trees: dict[Hashable, list[Path]] = {}  # each in depth-first order; the latest owner is last
        self._used = np.zeros(capacity, dtype=np.bool_)
        self._read = np.zeros(capacity, dtype=np.bool_)  # the head's output is kept here too

    def add(self, owner: Hashable, row: EncodedTrace) -> Path | None:
        """None if there is no room for the row's new tokens."""
        tree = self._trees[owner] = self._trees.pop(owner, [])
        at = bisect.bisect(tree, depth_first_key(row.input_ids), key=lambda path: depth_first_key(path.row.input_ids))
        known = max((self._known(path, row) for path in tree[max(at - 1, 0) : at + 1]), key=len, default=row.ends[:0])
        new = np.flatnonzero(~self._used)[: len(row.input_ids) - len(known)]
        if len(known) + len(new) < len(row.input_ids):
            return None
        path = Path(owner, row, np.concatenate([known, new], dtype=np.int32), len(known), self.round)
        self._used[new], self._read[new] = True, False
        self._read[path.slots[row.markers]] = True
        tree.insert(at, path)
        return path

    def make_room(self, owner: Hashable, row: EncodedTrace) -> Path:
        """Add a row at the cost of others, whose outputs must have been fetched."""
        for tree in self._trees.values():
            latest = max((path.round for path in tree), default=0)
            tree[:] = [path for path in tree if path.round == latest]
        self._used[:] = False
        for tree in self._trees.values():
            for path in tree:
                self._used[path.slots] = True
        # Owners take turns, so the one that was served last will be needed last.
        victims = [owner, *(other for other in self._trees if other != owner)]
        while (added := self.add(owner, row)) is None:
            self.forget(victims.pop())
        return added

    def forget(self, owner: Hashable) -> None:
        for path in self._trees.pop(owner, ()):
            self._used[path.slots] = False

    def _known(self, path: Path, row: EncodedTrace) -> Ints:
        """The slots that a row can take over. They end before a marker of the row's that was plain text to others."""
        shared = shared_length(path.row.input_ids, row.input_ids)
        markers = row.markers[row.markers < shared]
        return path.slots[: markers[~self._read[path.slots[markers]]].min(initial=shared)]
