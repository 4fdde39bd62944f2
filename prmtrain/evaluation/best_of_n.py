"""The expected accuracy of choosing among N of a problem's M samples, drawn without replacement, for every N.

A problem with fewer than M samples is filled up with blanks, as in PRM800K's script. A blank can be drawn but not
chosen, and a draw of blanks alone is wrong.
"""

import logging
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from prmtrain.errors import InputError
from prmtrain.evaluation.figures import Bootstrap, Figure, Figures
from prmtrain.evaluation.samples import Floats, Ints, Samples
from prmtrain.evaluation.votes import vote_curves
from prmtrain.types import AGGREGATES, Aggregate

logger = logging.getLogger(__name__)

_EVERY_N_UP_TO = 2048


def pool_size(samples: Samples, stated: int | None) -> int | None:
    """M; None where the data are not samples, as when most problems have one solution."""
    counts = np.bincount(samples.problem[~np.isnan(samples.correct)])
    if not (counts := counts[counts > 0]).size:
        return None
    if stated is not None and stated < counts.max():
        raise InputError(f"--samples is {stated}, but one problem has {counts.max()}.")
    if stated is not None and stated > max(2 * counts.max(), _EVERY_N_UP_TO):
        raise InputError(f"--samples is {stated:,}, but no problem has more than {counts.max():,}.")
    size = stated or (int(counts.max()) if np.median(counts) > 1 or samples.ready else None)
    if size and not stated and size >= 1.5 * np.median(counts):
        logger.warning(
            "One problem has %d samples and a usual one %d. Best-of-N counts the difference as blanks, which lowers "
            "it. Is a problem given twice? If the blanks are meant, say --samples %d.",
            *(size, np.median(counts), size),
        )
    return size


def group_pool(samples: Samples, keep: NDArray[np.bool_], size: int) -> int:
    """M for some of the traces. It is smaller if they are only some of a problem's, as one generator's are."""
    if not np.isin(samples.problem[~keep], samples.problem[keep]).any():
        return 0 if np.isnan(samples.correct[keep]).all() else size
    return int(np.bincount(samples.problem[keep & ~np.isnan(samples.correct)]).max(initial=0))


def best_of_n_figures(samples: Samples, size: int, aggregate: Aggregate, resamples: int, seed: int) -> Figures:
    samples = samples.select(~np.isnan(samples.correct))
    problems = int(samples.problem.max()) + 1
    sizes = np.array(sorted({*range(1, min(size, _EVERY_N_UP_TO) + 1), *_landmarks(size)}))
    chances = _rank_chances(size, sizes)
    scores: dict[str, Floats] = {how: samples.aggregated(how) for how in AGGREGATES} if samples.has_scores else {}  # type: ignore[arg-type]
    scores |= samples.ready
    curves = {name: _ranked(samples, own, problems, size) @ chances for name, own in scores.items()}
    weights = next((own for own in [scores.get(aggregate), *samples.ready.values()] if _are_weights(own)), None)
    if (samples.answer >= 0).any():
        curves |= {name: own[:, sizes - 1] for name, own in vote_curves(samples, weights, problems, size, seed).items()}
    curves["oracle"] = _ranked(samples, samples.correct, problems, size) @ chances

    figures: Figures = {}
    marked = np.isin(sizes, [*_landmarks(size)])
    bootstrap = Bootstrap(problems, resamples, seed)
    for name, curve in curves.items():
        part = curve[:, marked]
        with_intervals = iter(bootstrap.measure(lambda w, part=part: np.clip(w @ part / w.sum(), 0, 1)))  # type: ignore[misc]
        for n, mean, mark in zip(sizes.tolist(), np.clip(curve.mean(0), 0, 1).tolist(), marked, strict=True):
            figures["best_of_n", name, str(n)] = next(with_intervals) if mark else Figure(mean)
    if "majority" not in curves:
        figures |= {("best_of_n", "majority", str(n)): Figure(None, reason="no sample has an answer") for n in sizes}
    return figures


def _landmarks(size: int) -> Iterator[int]:
    yield from (2**power for power in range(size.bit_length()))
    yield size


def _are_weights(scores: Floats | None) -> bool:
    return scores is not None and not (scores < 0).any()


def _rank_chances(size: int, sizes: Ints) -> Floats:
    """[M, sizes] the chance that the sample of rank r, from 1, is the best of N: C(M - r, N - 1) / C(M, N)."""
    rank = np.arange(1, size)[:, None]
    ratios = np.maximum(size - rank - sizes + 1, 0) / (size - rank)
    return np.cumprod(np.vstack([sizes / size, ratios]), axis=0, dtype=np.float64)


def _ranked(samples: Samples, scores: Floats, problems: int, size: int) -> Floats:
    """[problems, M] the outcomes by falling score. Tied samples share their mean, as a random choice would."""
    eligible = np.flatnonzero(~samples.blank & ~np.isnan(scores))
    order = eligible[np.lexsort((-scores[eligible], samples.problem[eligible]))]
    problem, table = samples.problem[order], np.zeros((problems, size))
    if len(order):
        tie = np.cumsum(np.r_[False, (np.diff(problem) != 0) | (np.diff(scores[order]) != 0)])
        means = np.bincount(tie, samples.correct[order]) / np.bincount(tie)
        table[problem, np.arange(len(order)) - np.searchsorted(problem, problem)] = means[tie]
    return table
