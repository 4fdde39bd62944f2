"""The expected accuracy of majority and score-weighted votes. A tie is broken at random, and no vote at all is wrong.

No formula is cheap here. Up to 16 samples every subset is counted; beyond, seeded random orders estimate it.
"""

from functools import cache

import numpy as np

from prmtrain.evaluation.samples import Floats, Ints, Samples

EXACT_UP_TO = 16
_DRAWS = 2e7  # samples drawn in all, for an estimate
_TIE = 1e-12


def orders_per_problem(problems: int, size: int) -> int:
    return int(np.clip(_DRAWS // (problems * size), 20, 2000))


def vote_curves(samples: Samples, scores: Floats | None, problems: int, size: int, seed: int) -> dict[str, Floats]:
    """For each kind of vote, [problems, M]."""
    kinds = {"majority": np.ones(len(samples.answer))} | ({} if scores is None else {"weighted": np.nan_to_num(scores)})
    curves = {kind: np.zeros((problems, size)) for kind in kinds}
    voters = np.flatnonzero((samples.answer >= 0) & ~samples.blank)
    voters = voters[np.argsort(samples.problem[voters], kind="stable")]
    rng, orders = np.random.default_rng(seed), orders_per_problem(problems, size)
    for own in np.split(voters, np.flatnonzero(np.diff(samples.problem[voters])) + 1):
        if not samples.correct[own].any():
            continue
        own = own[np.argsort(samples.answer[own], kind="stable")]
        answer = np.unique(samples.answer[own], return_inverse=True)[1]
        right = np.bincount(answer, samples.correct[own]) / np.bincount(answer)
        weights = [each[own] for each in kinds.values()]
        if size <= EXACT_UP_TO:
            results = [_enumerated(answer, right, each, size) for each in weights]
        else:
            results = _estimated(answer, right, weights, size, orders, rng)
        for curve, result in zip(curves.values(), results, strict=True):
            curve[samples.problem[own[0]]] = result
    return curves


@cache
def _subsets(size: int) -> tuple[Floats, Ints]:
    members = (np.arange(1, 2**size)[:, None] >> np.arange(size)) & 1
    return members.astype(float), members.sum(axis=1) - 1


def _enumerated(answer: Ints, right: Floats, weights: Floats, size: int) -> Floats:
    members, sizes = _subsets(size)
    return np.bincount(sizes, _outcomes(members[:, : len(answer)], answer, right, weights)) / np.bincount(sizes)


def _outcomes(members: Floats, answer: Ints, right: Floats, weights: Floats) -> Floats:
    ballots = np.eye(len(right))[answer].T
    votes = np.where(ballots @ members.T > 0, (ballots * weights) @ members.T, -np.inf)
    winners = votes >= np.maximum(votes.max(axis=0), 0) * (1 - _TIE)
    outcomes: Floats = right @ winners / np.maximum(winners.sum(axis=0), 1)
    return outcomes


def _estimated(
    answer: Ints, right: Floats, weights: list[Floats], size: int, orders: int, rng: np.random.Generator
) -> list[Floats]:
    """Votes arrive in a random order; the leader after N places is whoever last set a new highest total."""
    count, rows = len(answer), np.arange(orders)[:, None]
    places = rng.permuted(np.tile(np.arange(size), (orders, 1)), axis=1)[:, :count]
    arrival = np.argsort(answer * size + places, axis=1)  # each answer's voters, in the order in which they come
    places, first = places[rows, arrival], np.searchsorted(answer, answer)
    luck = 1 + 1e-9 * rng.random((orders, len(right)))[:, answer]
    outcome = np.zeros((orders, size))
    outcome[rows, places] = right[answer]
    curves = []
    for each in weights:
        running = np.cumsum(drawn := each[arrival], axis=1)
        totals = np.full((orders, size), -1.0)
        totals[rows, places] = (np.maximum(running - running[:, first] + drawn[:, first], 0) + 1e-300) * luck
        leading = np.where(totals == np.maximum.accumulate(totals, axis=1), np.arange(size), 0)
        curve = outcome[rows, np.maximum.accumulate(leading, axis=1)].mean(axis=0)
        curve[0], curve[-1] = right[answer].sum() / size, _whole_vote(answer, right, each)  # these two are exact
        curves.append(curve)
    return curves


def _whole_vote(answer: Ints, right: Floats, weights: Floats) -> float:
    votes = np.bincount(answer, weights)
    return float(right[votes >= votes.max() * (1 - _TIE)].mean())
