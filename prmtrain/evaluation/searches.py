"""Comparing search methods by accuracy and generated tokens, and voting among a problem's samples."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from prmtrain.evaluation.estimates import Bootstrap, Estimate
from prmtrain.evaluation.samples import Floats

Vote = Literal["best", "plain", "weighted"]
RECORD = "search"  # the field of a result that says how it was found
RESAMPLES = 2000
MAJORITY = "majority vote"
_CURVES = {"best": "best-of-n", "plain": MAJORITY, "weighted": "weighted vote"}
_EVERY_N_UP_TO = 32


def elect(ballots: Sequence[str | None], scores: Sequence[float | None], vote: Vote) -> int:
    """Return the index of the sample that a vote chooses. `ballots` are the samples' answers.

    A sample without an answer is chosen only if none has one, and a tie goes to the earliest. A plain vote ignores the
    scores. A weighted one returns the best sample with the winning answer.
    """
    voters = [at for at, ballot in enumerate(ballots) if ballot is not None] or [*range(len(ballots))]
    weights = [1.0 if vote == "plain" else score or 0.0 for score in scores]
    if vote != "best":
        totals: dict[str | None, float] = defaultdict(float)
        for at in voters:
            totals[ballots[at]] += weights[at]
        winner = max(totals, key=totals.__getitem__)
        voters = [at for at in voters if ballots[at] == winner]
    return max(voters, key=weights.__getitem__)


@dataclass(frozen=True)
class CurvePoint:
    """The accuracy and cost of one method at one size."""

    curve: str
    size: int  # the samples, or the bandwidth
    right: Floats  # [problems] the outcomes
    generated: float  # tokens, as a mean over the problems
    scored: float | None  # the same; None if this point was not run, but derived from a larger run's samples
    flagged: int | None  # how many results have a flag

    @property
    def accuracy(self) -> Estimate:
        return _mean(self.right)

    def over(self, other: "CurvePoint") -> Estimate:
        """Return the gain in accuracy over another point, paired by problem."""
        return _mean(self.right - other.right)


class Tally:
    """Accumulates the outcomes and costs of graded problems. It keeps no text."""

    def __init__(self) -> None:
        self._columns: dict[tuple[str, int], array[float]] = defaultdict(lambda: array("d"))

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add one problem's results: a row for each run, always in the same order."""
        records = [row[RECORD] for row in rows]
        # Runs of different sizes begin with the same samples, so the largest has them all.
        points = _votes(max(records, key=lambda record: len(record.get("samples", ()))))
        for row, record in zip(rows, records, strict=True):
            size = len(record["samples"]) if "samples" in record else record["settings"]["bandwidth"]
            curve = _CURVES[record["settings"]["vote"]] if "samples" in record else record["method"]
            flagged = record["flag"] is not None
            points[curve, size] = (row["correct"], record["tokens_generated"], record["tokens_scored"], flagged)
        for key, values in points.items():
            self._columns[key].extend(values)

    def points(self) -> list[CurvePoint]:
        """Return a point for each method and size, in that order."""
        points = []
        for (curve, size), values in self._columns.items():
            right, generated, scored, flagged = np.array(values).reshape(-1, 4).T
            was_run = not np.isnan(scored).any()
            costs = (scored.mean(), int(flagged.sum())) if was_run else (None, None)
            points.append(CurvePoint(curve, size, right, generated.mean(), *costs))
        return sorted(points, key=lambda point: (point.curve, point.size))


def baselines(point: CurvePoint, points: Sequence[CurvePoint]) -> tuple[CurvePoint | None, CurvePoint | None]:
    """Return two baselines: one sample, and the smallest majority vote that generates as many tokens as `point`."""
    votes = [other for other in points if other.curve == MAJORITY]
    matched = (other for other in votes if other.generated >= point.generated > 0)
    return next(iter(votes), None), next(matched, None)


def _votes(record: Mapping[str, Any]) -> dict[tuple[str, int], Sequence[float]]:
    """Return the outcome and cost of each vote over the first N samples, by curve and N, as `Tally` stores them."""
    samples = record.get("samples", ())
    ballots, scores = [sample["ballot"] for sample in samples], [sample["score"] for sample in samples]
    sizes = [n for n in range(1, len(samples) + 1) if n <= _EVERY_N_UP_TO or n.bit_count() == 1 or n == len(samples)]
    return {
        (_CURVES[vote], n): (
            samples[elect(ballots[:n], scores[:n], vote)]["correct"],
            sum(sample["tokens"] for sample in samples[:n]),
            np.nan,
            np.nan,
        )
        for vote in get_args(Vote)
        for n in sizes
        if vote == "plain" or record["model"] is not None
    }


def _mean(values: Floats) -> Estimate:
    return Bootstrap(len(values), RESAMPLES, 0).measure(lambda weights: weights @ values / len(values))[0]
