"""Choosing among a problem's samples, and what each search method gains for the tokens that it generates."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from prmtrain.evaluation.figures import Bootstrap, Figure
from prmtrain.evaluation.samples import Floats

Vote = Literal["best", "plain", "weighted"]
RECORD = "search"  # the field of a result that says how it was found
RESAMPLES = 2000
MAJORITY = "majority vote"
_CURVES = {"best": "best-of-n", "plain": MAJORITY, "weighted": "weighted vote"}
_EVERY_N_UP_TO = 32


def elect(ballots: Sequence[str | None], scores: Sequence[float | None], vote: Vote) -> int:
    """The place of the chosen sample. One with no answer is the last resort, and a tie goes to the earliest.

    A plain vote does not look at the scores. A weighted one returns the best sample with the winning answer.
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
class Point:
    """A method at one size. The tokens are means over the problems, and `right` has each problem's outcome."""

    curve: str
    size: int  # the samples, or the bandwidth
    right: Floats
    generated: float
    scored: float | None
    flagged: int | None

    @property
    def accuracy(self) -> Figure:
        return _mean(self.right)

    def over(self, other: "Point") -> Figure:
        """The gain in accuracy, paired by problem."""
        return _mean(self.right - other.right)


@dataclass
class Tally:
    """Takes each graded problem's results, one for each run and always in the same order. It keeps no text."""

    _columns: dict[tuple[str, int], "array[float]"] = field(default_factory=lambda: defaultdict(lambda: array("d")))

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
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

    def points(self) -> list[Point]:
        points = []
        for (curve, size), values in self._columns.items():
            right, generated, scored, flagged = np.array(values).reshape(-1, 4).T
            was_run = not np.isnan(scored).any()  # the others are read off the first samples of a larger run
            costs = (scored.mean(), int(flagged.sum())) if was_run else (None, None)
            points.append(Point(curve, size, right, generated.mean(), *costs))
        return sorted(points, key=lambda point: (point.curve, point.size))


def baselines(point: Point, points: Sequence[Point]) -> tuple[Point | None, Point | None]:
    """One sample, and the smallest majority vote that generates at least as many tokens as `point`."""
    votes = [other for other in points if other.curve == MAJORITY]
    matched = (other for other in votes if other.generated >= point.generated > 0)
    return next(iter(votes), None), next(matched, None)


def _votes(record: Mapping[str, Any]) -> dict[tuple[str, int], Sequence[float]]:
    """What each vote makes of the first N samples."""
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


def _mean(values: Floats) -> Figure:
    return Bootstrap(len(values), RESAMPLES, 0).measure(lambda weights: weights @ values / len(values))[0]
