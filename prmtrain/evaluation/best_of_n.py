"""Best-of-N: the expected accuracy of choosing among N of a problem's M samples, for every N.

The N are drawn without replacement. Choosing the highest score has an exact formula. Majority and score-weighted votes
have no cheap one, so up to 16 samples every subset is counted, and beyond that seeded random orders estimate it.

As in PRM800K's script, a problem with fewer than M samples is padded with empty places. Those can be drawn but never
chosen, and a draw with nothing to choose is wrong. Ties are broken at random.

Shapes: P problems, M samples of a problem, V of them that vote, A different answers among those.
"""

import logging
from functools import cache

import numpy as np

from prmtrain.errors import InputError, counted
from prmtrain.evaluation.estimates import Bootstrap, Estimate, Estimates
from prmtrain.evaluation.samples import Bools, Floats, Ints, Samples
from prmtrain.types import AGGREGATES, Aggregate

logger = logging.getLogger(__name__)

EXACT_UP_TO = 16  # the largest M for which votes are computed exactly
_EVERY_N_UP_TO = 2048  # beyond this, only the N that have intervals are reported
_DRAWS = 2e7  # the samples drawn over all problems, when votes are estimated
_CELLS = 2**20  # the size of a working array; larger jobs are done in parts, so that memory does not grow with M
_TIE = 1e-12  # vote totals this close, relatively, are equal


def pool_size(samples: Samples, stated: int | None) -> int | None:
    """Return M, or None if best-of-N does not apply, as when most problems have one solution. `stated` is --samples."""
    counts = np.bincount(samples.problem[~np.isnan(samples.correct)])
    if not (counts := counts[counts > 0]).size:
        return None
    if stated is not None and stated < counts.max():
        raise InputError(f"--samples is {stated}, but one problem has {counts.max()}.")
    if stated is not None and stated > max(2 * counts.max(), _EVERY_N_UP_TO):
        raise InputError(f"--samples is {stated:,}, but no problem has more than {counts.max():,}.")
    size = stated or (int(counts.max()) if np.median(counts) > 1 or samples.solution_scores else None)
    if size and not stated and size >= 1.5 * np.median(counts):
        logger.warning(
            "One problem has %s and a usual one %d. Best-of-N counts the difference as missing samples, which lowers "
            "it. Is a problem given twice? If they really are missing, say --samples %d.",
            *(counted(size, "sample"), np.median(counts), size),
        )
    return size


def group_pool(samples: Samples, keep: Bools, size: int) -> int:
    """Return M for the traces in `keep`. It is below `size` if they are part of a problem's, as one generator's are."""
    if not np.isin(samples.problem[~keep], samples.problem[keep]).any():
        return 0 if np.isnan(samples.correct[keep]).all() else size
    return int(np.bincount(samples.problem[keep & ~np.isnan(samples.correct)]).max(initial=0))


def best_of_n_estimates(samples: Samples, size: int, aggregate: Aggregate, resamples: int, seed: int) -> Estimates:
    """Return the accuracy of each way of choosing, at each N up to `size`. `aggregate` weights the weighted vote."""
    samples = samples.select(~np.isnan(samples.correct))
    problems = int(samples.problem.max()) + 1
    with_interval = [*(2**power for power in range(size.bit_length())), size]
    sizes = np.array(sorted({*range(1, min(size, _EVERY_N_UP_TO) + 1), *with_interval}))
    scores: dict[str, Floats] = {how: samples.aggregated(how) for how in AGGREGATES} if samples.has_scores else {}  # type: ignore[arg-type]
    scores |= samples.solution_scores
    ranked = {
        name: _ranked(samples, own, problems, size) for name, own in (scores | {"oracle": samples.correct}).items()
    }
    curves = _best_ranked(ranked, size, sizes)
    oracle = curves.pop("oracle")  # it is listed last
    candidates = [scores.get(aggregate), *samples.solution_scores.values()]
    weights = next((own for own in candidates if own is not None and not (own < 0).any()), None)
    if (samples.answer >= 0).any():
        curves |= {name: own[:, sizes - 1] for name, own in _votes(samples, weights, problems, size, seed).items()}
    curves["oracle"] = oracle

    estimates: Estimates = {}
    marked = np.isin(sizes, with_interval)
    bootstrap = Bootstrap(problems, resamples, seed)
    for name, curve in curves.items():
        part = curve[:, marked]
        with_intervals = iter(bootstrap.measure(lambda w, part=part: np.clip(w @ part / w.sum(), 0, 1)))  # type: ignore[misc]
        for n, mean, mark in zip(sizes.tolist(), np.clip(curve.mean(0), 0, 1).tolist(), marked, strict=True):
            estimates["best_of_n", name, str(n)] = next(with_intervals) if mark else Estimate(mean)
    if "majority" not in curves:
        estimates |= {
            ("best_of_n", "majority", str(n)): Estimate(None, reason="no sample has an answer") for n in sizes
        }
    return estimates


def _best_ranked(ranked: dict[str, Floats], size: int, sizes: Ints) -> dict[str, Floats]:
    """Return the [P, sizes] accuracy of choosing the best of N, for each [P, M] table of outcomes by rank."""
    curves = {name: np.empty((len(table), len(sizes))) for name, table in ranked.items()}
    width = max(_CELLS // size, 1)
    for start in range(0, len(sizes), width):
        chances = _rank_chances(size, sizes[start : start + width])
        for name, table in ranked.items():
            curves[name][:, start : start + width] = table @ chances
    return curves


def _rank_chances(size: int, sizes: Ints) -> Floats:
    """Return [M, sizes] chances that the sample of rank r, from 1, is the best of N: C(M - r, N - 1) / C(M, N)."""
    rank = np.arange(1, size)[:, None]
    ratios = np.maximum(size - rank - sizes + 1, 0) / (size - rank)
    return np.cumprod(np.vstack([sizes / size, ratios]), axis=0, dtype=np.float64)


def _ranked(samples: Samples, scores: Floats, problems: int, size: int) -> Floats:
    """Return the [P, M] outcomes by falling score. Tied samples get their mean outcome, as a random choice would."""
    eligible = np.flatnonzero(~samples.answerless & ~np.isnan(scores))
    order = eligible[np.lexsort((-scores[eligible], samples.problem[eligible]))]
    problem, table = samples.problem[order], np.zeros((problems, size))
    if len(order):
        tie = np.cumsum(np.r_[False, (np.diff(problem) != 0) | (np.diff(scores[order]) != 0)])
        means = np.bincount(tie, samples.correct[order]) / np.bincount(tie)
        table[problem, np.arange(len(order)) - np.searchsorted(problem, problem)] = means[tie]
    return table


def orders_per_problem(problems: int, size: int) -> int:
    """Return how many random orders estimate each problem's votes."""
    return int(np.clip(_DRAWS // (problems * size), 20, 2000))


def _votes(samples: Samples, scores: Floats | None, problems: int, size: int, seed: int) -> dict[str, Floats]:
    """Return the [P, M] accuracies at each N of the majority vote and, with `scores`, of the weighted vote."""
    kinds = {"majority": np.ones(len(samples.answer))} | ({} if scores is None else {"weighted": np.nan_to_num(scores)})
    curves = {kind: np.zeros((problems, size)) for kind in kinds}
    voters = np.flatnonzero((samples.answer >= 0) & ~samples.answerless)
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
            most = max(_CELLS // size, 1)
            parts = [min(most, orders - done) for done in range(0, orders, most)]
            estimates = [_estimated(answer, right, weights, size, part, rng) for part in parts]
            results = list(np.average(estimates, axis=0, weights=parts))
        for curve, result in zip(curves.values(), results, strict=True):
            curve[samples.problem[own[0]]] = result
    return curves


@cache
def _subsets(size: int) -> tuple[Floats, Ints]:
    """Return the [subsets, M] membership of every non-empty subset of M places, and each subset's size less one."""
    members = (np.arange(1, 2**size)[:, None] >> np.arange(size)) & 1
    return members.astype(float), members.sum(axis=1) - 1


def _enumerated(answer: Ints, right: Floats, weights: Floats, size: int) -> Floats:
    """Return one problem's exact [M] accuracies, from its [V] answers and weights and each answer's [A] outcome."""
    subsets, sizes = _subsets(size)
    members, ballots = subsets[:, : len(answer)], np.eye(len(right))[answer].T
    votes = np.where(ballots @ members.T > 0, (ballots * weights) @ members.T, -np.inf)
    winners = votes >= np.maximum(votes.max(axis=0), 0) * (1 - _TIE)
    return np.bincount(sizes, right @ winners / np.maximum(winners.sum(axis=0), 1)) / np.bincount(sizes)


def _estimated(
    answer: Ints, right: Floats, weights: list[Floats], size: int, orders: int, rng: np.random.Generator
) -> list[Floats]:
    """Estimate what `_enumerated` returns, for each set of weights. `answer` must be sorted.

    The votes arrive in a random order. Totals only grow, so the leader after N places is the answer that last set a new
    highest total. One order thus gives a draw for every N.
    """
    count, rows = len(answer), np.arange(orders)[:, None]
    places = rng.permuted(np.tile(np.arange(size), (orders, 1)), axis=1)[:, :count]
    arrival = np.argsort(answer * size + places, axis=1)  # each answer's voters, in the order in which they come
    places, first = places[rows, arrival], np.searchsorted(answer, answer)
    tie_break = 1 + 1e-9 * rng.random((orders, len(right)))[:, answer]
    outcome = np.zeros((orders, size))
    outcome[rows, places] = right[answer]
    curves = []
    for each in weights:
        running = np.cumsum(drawn := each[arrival], axis=1)
        totals = np.full((orders, size), -1.0)
        totals[rows, places] = (np.maximum(running - running[:, first] + drawn[:, first], 0) + 1e-300) * tie_break
        leading = np.where(totals == np.maximum.accumulate(totals, axis=1), np.arange(size), 0)
        curve = outcome[rows, np.maximum.accumulate(leading, axis=1)].mean(axis=0)
        votes = np.bincount(answer, each)
        curve[0] = right[answer].sum() / size  # the two ends are known exactly
        curve[-1] = right[votes >= votes.max() * (1 - _TIE)].mean()
        curves.append(curve)
    return curves
