"""A PRM that remembers: a trace that extends an earlier one with the same id costs only its new tokens."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from prmtrain.config.recipe import OnInvalid, Recipe
from prmtrain.model.cached import CachedForward
from prmtrain.model.heads import class_probabilities
from prmtrain.model.published import ScoringSource
from prmtrain.packing.forest import depth_first_key
from prmtrain.packing.plan import make_packs
from prmtrain.packing.slots import Path, Slots
from prmtrain.scoring import PRM
from prmtrain.types import EncodedTrace, Trace

logger = logging.getLogger(__name__)


class CachingPRM(PRM):
    """Traces that are too long are left out in silence, for the search to flag."""

    def __init__(self, source: ScoringSource, settings: Recipe, server: str | None, cache_tokens: int) -> None:
        super().__init__(source, settings, None, server)
        self._tokens: Counter[Hashable] = Counter()
        caches = server is None and self._forward.layout == "tree" and self._forward.kernel != "dense"
        if cache_tokens and not caches:
            logger.warning("The PRM keeps no cache on a server, or without the tree's kernel. Prefixes are read again.")
        self._slots = Slots(cache_tokens if caches else 0)
        self._table = np.full((self._slots.capacity, len(self._spec.classes)), np.nan)  # by slot
        if caches:
            self._cached = CachedForward(self._model, self._forward, cache_tokens)

    def release(self, owner: Hashable) -> int:
        """Forget the traces with this id, and return the number of tokens that were computed for them."""
        self._slots.forget(owner)
        return self._tokens.pop(owner, 0)

    def _fits(self, trace: Trace, row: EncodedTrace, on_invalid: OnInvalid) -> bool:
        return self._limit is None or len(row.input_ids) <= self._limit

    def _probabilities(
        self, traces: list[Trace], encoded: list[EncodedTrace], progress: bool
    ) -> dict[int, NDArray[np.float64]]:
        kept: dict[Hashable, list[EncodedTrace]] = defaultdict(list)
        afresh: dict[Hashable, list[EncodedTrace]] = defaultdict(list)
        for row in encoded:
            (kept if len(row.input_ids) <= self._slots.capacity else afresh)[traces[row.trace].id].append(row)
        found: dict[int, NDArray[np.float64]] = {}
        if afresh:
            self._tokens.update({owner: self._cost(rows) for owner, rows in afresh.items()})
            found = super()._probabilities(traces, [row for rows in afresh.values() for row in rows], progress)
        return found | self._through_cache(kept)

    def _through_cache(self, rows: dict[Hashable, list[EncodedTrace]]) -> dict[int, NDArray[np.float64]]:
        self._slots.round += 1
        found: dict[int, NDArray[np.float64]] = {}
        waiting: list[Path] = []
        size = 0
        for owner, own in rows.items():
            for row in sorted(own, key=lambda row: depth_first_key(row.input_ids)):
                path = self._slots.add(owner, row)
                if path is None or size + len(path.slots) - path.start > self._max_tokens:
                    found |= self._compute(waiting)
                    waiting, size = [], 0
                waiting.append(path := path or self._slots.make_room(owner, row))
                size += len(path.slots) - path.start
                self._tokens[owner] += len(path.slots) - path.start
        return found | self._compute(waiting)

    def _compute(self, paths: list[Path]) -> dict[int, NDArray[np.float64]]:
        if new := [path for path in paths if path.start < len(path.slots)]:
            read = np.concatenate([path.slots[path.row.markers[path.row.markers >= path.start]] for path in new])
            self._table[read] = class_probabilities(self._cached(new), self._spec)
        return {path.row.trace: self._table[path.slots[path.row.markers]] for path in paths}

    def _cost(self, rows: list[EncodedTrace]) -> int:
        layout = "rows" if self._server is not None else self._forward.layout
        packs = make_packs(rows, [0] * len(rows), layout=layout, max_tokens=self._max_tokens)
        return sum(len(pack.input_ids) for pack in packs)
