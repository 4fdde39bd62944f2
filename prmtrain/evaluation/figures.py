"""A measured figure, with its bootstrap replicates or the reason why it has no value."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from prmtrain.evaluation.samples import Floats

Path = tuple[str, ...]


@dataclass(frozen=True)
class Figure:
    value: float | None
    replicates: Floats | None = None  # NaN where a resample leaves it undefined
    reason: str | None = None

    @property
    def interval(self) -> list[float] | None:
        """The middle 95% of the replicates, unless more than half are undefined."""
        if self.replicates is None or np.isnan(self.replicates).mean() > 0.5:
            return None
        return [float(end) for end in np.nanpercentile(self.replicates, [2.5, 97.5])]


Figures = dict[Path, Figure]


class Bootstrap:
    """Resamples problems, since one problem's traces and steps are not independent.

    A metric is a function of how often each problem is counted, so one formula gives the figure and its replicates.
    """

    def __init__(self, problems: int, resamples: int, seed: int) -> None:
        self.problems = problems
        self._resamples, self._seed = resamples if problems > 1 else 0, seed

    def weights(self) -> Iterable[Floats]:
        rng = np.random.default_rng(self._seed)
        for _ in range(self._resamples):
            yield np.bincount(rng.integers(self.problems, size=self.problems), minlength=self.problems).astype(float)

    def measure(self, metric: Callable[[Floats], Any], reason: str = "") -> list[Figure]:
        """`metric` gives one number or several, each NaN when undefined."""
        with np.errstate(invalid="ignore", divide="ignore"):
            values = np.atleast_1d(metric(np.ones(self.problems)))
            replicates = np.array([np.atleast_1d(metric(weights)) for weights in self.weights()])
        return [
            Figure(None, reason=reason)
            if np.isnan(value)
            else Figure(float(value), replicates[:, at] if len(replicates) else None)
            for at, value in enumerate(values)
        ]


def mean_of(named: Mapping[str, Figures]) -> Figures:
    """The plain mean of each figure over the inputs that have it. A best-of-N curve must not change inputs midway."""
    means = {}
    sampled = sum(any(path[0] == "best_of_n" for path in figures) for figures in named.values())
    for path in dict.fromkeys(path for figures in named.values() for path in figures):
        parts = {name: figures[path] for name, figures in named.items() if path in figures}
        if path[0] == "best_of_n" and len(parts) < sampled:
            continue
        values = [part.value for part in parts.values() if part.value is not None]
        replicates = [part.replicates for part in parts.values() if part.replicates is not None]
        if len(values) < len(parts):
            name = next(name for name, part in parts.items() if part.value is None)
            means[path] = Figure(None, reason=f"in {name}, {parts[name].reason}")
        else:
            means[path] = Figure(
                float(np.mean(values)), np.mean(replicates, 0) if len(replicates) == len(parts) else None
            )
    return means


def nested(values: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*parents, name), value in values:
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree
