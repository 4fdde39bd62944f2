"""Holding data out by problem, so that no solution to a held-out problem is trained on."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from prmtrain.data.ledger import Ledger
from prmtrain.data.store import TRACES, Store
from prmtrain.errors import InputError, brief
from prmtrain.types import Trace


@lru_cache(maxsize=1)  # neighbours are mostly of one problem
def text_key(problem: str) -> str:
    """Return what identifies a problem. Problems that differ only in white space are the same."""
    return " ".join(problem.split())


def problems_of(traces: Iterable[Trace]) -> set[str]:
    return {text_key(trace.problem) for trace in traces}


def hold_out(problems: set[str], fraction: float, seed: int) -> set[str]:
    """Pick a share of the problems, at least one and never all. The choice does not depend on the order of rows."""
    if fraction == 0:
        return set()
    if len(problems) < 2:
        raise InputError("data.eval_fraction needs at least two problems: one to train on and one to hold out.")
    ranked = sorted(problems, key=lambda problem: hashlib.sha256(f"{seed}:{problem}".encode()).digest())
    return set(ranked[: min(max(round(fraction * len(ranked)), 1), len(ranked) - 1)])


def split(
    sources: Sequence[Iterable[Trace]], fraction: float, seed: int, ledger: Ledger
) -> list[tuple[Iterator[Trace], Iterator[Trace]]]:
    """Return, for each source, its traces to train on and its held-out traces. The sources share one choice."""
    known: dict[str, str] = {}  # so that each problem's text is in memory once
    stores, keys = [Store(TRACES) for _ in sources], [list[str]() for _ in sources]
    for traces, store, own in zip(sources, stores, keys, strict=True):
        for trace in traces:
            store.append(trace)
            own.append(known.setdefault(key := text_key(trace.problem), key))
    chosen = hold_out(set(known), fraction, seed)
    masks = [[key in chosen for key in own] for own in keys]
    ledger.count("traces_held_out", sum(map(sum, masks)))
    return [(s.where([not held for held in mask]), s.where(mask)) for s, mask in zip(stores, masks, strict=True)]


def overlap(training: set[str], held: set[str], ledger: Ledger) -> int:
    """Count, and warn of, the evaluation problems that are also trained on."""
    if shared := held & training:
        ledger.warn(
            f"Overlap: {len(shared)} of the {len(held)} evaluation problems are also in the training data, "
            f"such as {brief(min(shared))}."
        )
    return len(shared)
