"""Evaluation splits by problem, so that no solution to a held-out problem is trained on."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache

from prmtrain.errors import InputError
from prmtrain.types import Trace


@lru_cache(maxsize=1)  # neighbours are mostly of one problem
def text_key(problem: str) -> str:
    """Problems that differ only in white space are the same problem."""
    return " ".join(problem.split())


def problem_key(trace: Trace) -> str:
    return text_key(trace.problem)


def problems_of(traces: Iterable[Trace]) -> set[str]:
    return set(map(problem_key, traces))


def hold_out(problems: set[str], fraction: float, seed: int) -> set[str]:
    """A share of the problems, at least one and never all. The choice does not depend on the order of the rows."""
    if fraction == 0:
        return set()
    if len(problems) < 2:
        raise InputError("data.eval_fraction needs at least two problems: one to train on and one to hold out.")
    ranked = sorted(problems, key=lambda problem: hashlib.sha256(f"{seed}:{problem}".encode()).digest())
    return set(ranked[: min(max(round(fraction * len(ranked)), 1), len(ranked) - 1)])
