"""A parameter of a W&B sweep, and its distribution.

Every distribution but a plain list is sampled through its quantile function. So the sampler only has to choose an
index, or a number from 0 to 1.
"""

import math
from bisect import bisect_right
from itertools import accumulate
from statistics import NormalDist
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from prmtrain.config.section import Section

Distribution = Literal[
    "constant",
    "categorical",
    "categorical_w_probabilities",
    "int_uniform",
    "uniform",
    "q_uniform",
    "log_uniform",
    "q_log_uniform",
    "inv_log_uniform",
    "log_uniform_values",
    "q_log_uniform_values",
    "inv_log_uniform_values",
    "normal",
    "q_normal",
    "log_normal",
    "q_log_normal",
]
MOST_GRID_VALUES = 100_000
_LARGEST_EXPONENT = 700
_LARGEST_BOUND = 1e300
_MOST_SIGMAS = 6  # `quantile` goes no further into a tail


class Parameter(Section):
    """One entry of a sweep file's `parameters`, with W&B's keys."""

    distribution: Distribution | None = None
    value: Any = None
    values: list[Any] | None = Field(default=None, min_length=1)
    probabilities: list[NonNegativeFloat] | None = None
    min: int | float | None = None
    max: int | float | None = None
    q: PositiveInt | PositiveFloat = 1
    mu: float = 0.0
    sigma: PositiveFloat = 1.0

    @property
    def kind(self) -> str:
        """The name of the distribution. If none is given, it is inferred from the other keys, as W&B does."""
        if self.distribution is not None:
            return self.distribution.removesuffix("_w_probabilities")
        if "value" in self.model_fields_set:
            return "constant"
        if self.values is not None:
            return "categorical"
        return "int_uniform" if isinstance(self.min, int) and isinstance(self.max, int) else "uniform"

    @model_validator(mode="after")
    def _check(self) -> Self:
        kind, given = self.kind, self.model_fields_set - {"distribution"}
        bounds = set() if "normal" in kind else {"min", "max"}
        needed = {"constant": {"value"}, "categorical": {"values"}}.get(kind, bounds)
        optional = {"probabilities"} if kind == "categorical" else {"mu", "sigma"} if "normal" in kind else set()
        if missing := {key for key in needed if key not in given or (key != "value" and getattr(self, key) is None)}:
            raise ValueError(f"a {kind} parameter needs {' and '.join(sorted(missing))}.")
        if unused := given - needed - optional - ({"q"} if kind.startswith("q_") else set()):
            raise ValueError(f"a {kind} parameter takes no {' or '.join(sorted(unused))}.")
        weights = self.probabilities
        if weights is not None and (len(weights) != len(self.values or ()) or not math.isclose(sum(weights), 1)):
            raise ValueError("probabilities needs one number for each value, adding up to 1.")
        if kind.endswith("log_normal") and self.mu + _MOST_SIGMAS * self.sigma > _LARGEST_EXPONENT:
            raise ValueError(f"{kind} reads mu and sigma as those of the natural logarithm; these are too large.")
        if self.min is not None and self.max is not None:
            size = max(-self.min, self.max)
            if max(size, self.q) > _LARGEST_BOUND:
                raise ValueError("min, max or q is too large.")
            if self.min > self.max:
                raise ValueError("min is above max.")
            if kind == "int_uniform" and (self.min % 1 or self.max % 1):
                raise ValueError("int_uniform needs whole numbers for min and max.")
            if kind.endswith("_values") and self.min <= 0:
                raise ValueError(f"{kind} needs a min above 0.")
            if kind.endswith("log_uniform") and (0 < self.min < self.max < 1 or size > _LARGEST_EXPONENT):
                raise ValueError(f"{kind} reads min and max as natural logarithms. For the values, use {kind}_values.")
        return self

    @property
    def choices(self) -> list[Any] | None:
        """The values, if they have no order and are equally likely; else None."""
        return [self.value] if self.kind == "constant" else None if self.probabilities else self.values

    @property
    def steps(self) -> float:
        """The number of steps from min to max, if the values are evenly spaced; else 0."""
        return ((self.max or 0) - (self.min or 0)) / self.q if self.kind in ("int_uniform", "q_uniform") else 0

    def grid(self) -> list[Any] | None:
        """Return every value, or None if the distribution is continuous."""
        if self.kind not in ("int_uniform", "q_uniform"):
            return self.choices or self.values
        assert self.min is not None
        steps = range(math.floor(self.steps + 1e-9) + 1)
        return [_rounded(self.min + step * self.q, integer=self.min % 1 == self.q % 1 == 0) for step in steps]

    def value_of(self, sampled: Any) -> Any:
        """Return the value for what the sampler chose: an index into `choices`, or else a number from 0 to 1."""
        return self.choices[sampled] if self.choices else self.quantile(sampled)

    def quantile(self, share: float) -> Any:
        """Return the value below which this share of the distribution lies."""
        share = min(max(share, 1e-9), 1 - 1e-9)
        if self.values is not None and self.probabilities is not None:
            return self.values[bisect_right([*accumulate(self.probabilities)][:-1], share)]
        kind, low, high = self.kind, self.min or 0, self.max or 0
        if kind == "int_uniform":
            return int(low) + math.floor(share * (high - low + 1))
        if kind.endswith("_values"):
            low, high = math.log(low), math.log(high)
        elif kind == "inv_log_uniform":
            low, high = -high, -low
        value = NormalDist(self.mu, self.sigma).inv_cdf(share) if "normal" in kind else low + share * (high - low)
        value = math.exp(value) if "log" in kind else value
        return _rounded(round(value / self.q) * self.q, integer=self.q % 1 == 0) if kind.startswith("q_") else value


def _rounded(value: float, *, integer: bool) -> float:
    """Remove the error of floating-point arithmetic, so that 3 steps of 0.1 are 0.3."""
    return round(value) if integer else float(f"{value:.12g}")
