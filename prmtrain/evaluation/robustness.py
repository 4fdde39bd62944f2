"""How scores move when a solution is changed, and how each aggregation leans with a solution's length."""

import random
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prmtrain.evaluation.figures import Bootstrap, Figure, Figures
from prmtrain.evaluation.samples import Floats, Samples
from prmtrain.types import AGGREGATES, THRESHOLD, ScoredTrace, Trace

_FILLERS = ("Let me think about this carefully.", "I will go on from here.", "Let me keep the goal in mind.")
_NUMBER = re.compile(r"(?<![\w.])\d{1,18}(?!\d)")

_Score = Callable[[list[Trace]], list[ScoredTrace | None]]  # None for a trace that has become too long


def variants(trace: Trace, problems: Sequence[str], rng: random.Random) -> dict[str, Trace]:
    problem, steps = trace.problem, list(trace.steps)
    at = rng.randrange(len(steps))
    changed = {
        "filler_steps": Trace(problem, [*steps[:at], *rng.sample(_FILLERS, 2), *steps[at:]]),
        "repeated_step": Trace(problem, [*steps[: at + 1], *steps[at:]]),
        "reformatted": Trace(problem, [f"- {' '.join(step.split())}" for step in steps]),
    }
    if others := [other for other in problems if other != problem]:
        changed["other_problem"] = Trace(rng.choice(others), steps)
    # A step's last number is most often its result. Spoiling a wrong step might mend it.
    if places := [at for at, step in enumerate(steps) if _NUMBER.search(step) and trace.labels[at] is not False]:
        step = steps[at := rng.choice(places)]
        *_, number = _NUMBER.finditer(step)
        spoilt = f"{step[: number.start()]}{int(number[0]) + rng.randint(1, 3)}{step[number.end() :]}"
        changed["corrupted_number"] = Trace(problem, [*steps[:at], spoilt, *steps[at + 1 :]])
    return changed


def perturbation_figures(traces: Sequence[Trace], score: _Score, count: int, resamples: int, seed: int) -> Figures:
    rng = random.Random(seed)
    chosen = rng.sample(traces, min(count, len(traces)))
    problems = list(dict.fromkeys(trace.problem for trace in traces))
    families = [{"": trace, **variants(trace, problems, rng)} for trace in chosen]
    results = score([each for family in families for each in family.values()])
    scored = {id(each.trace): each.step_scores for each in results if each is not None}
    figures: Figures = {}
    for kind in dict.fromkeys(kind for family in families for kind in family if kind):
        pairs = [(f[""], f[kind]) for f in families if id(f[""]) in scored and id(f.get(kind)) in scored]
        if not pairs:
            continue
        table = np.array([_moves(scored[id(before)], scored[id(after)]) for before, after in pairs])
        problem = np.unique([problems.index(before.problem) for before, _ in pairs], return_inverse=True)[1]

        def means(weights: Floats, table: Floats = table, problem: Any = problem) -> Any:
            return np.average(table, axis=0, weights=weights[problem])

        names = [*(f"{how}_change" for how in AGGREGATES), "verdict_flipped"]
        estimates = Bootstrap(int(problem.max()) + 1, resamples, seed).measure(means)
        figures |= {(kind, name): figure for name, figure in zip(names, estimates, strict=True)}
        figures[kind, "solutions"] = Figure(len(pairs))
    return figures


def _moves(before: list[float], after: list[float]) -> list[float]:
    flipped = (min(before) > THRESHOLD) != (min(after) > THRESHOLD)
    return [*(aggregate(after) - aggregate(before) for aggregate in AGGREGATES.values()), flipped]


def length_bias_figures(samples: Samples) -> Figures:
    """Spearman's correlation with the step count, among right and wrong solutions apart, as they differ in length."""
    erred = np.logical_or.reduceat(samples.labels < THRESHOLD, samples.starts)
    clean = np.logical_and.reduceat(samples.labels >= THRESHOLD, samples.starts)
    outcome = np.where(erred, 0, np.where(clean, 1, samples.correct))
    scored = ~np.isnan(samples.scores[samples.starts])
    figures: Figures = {}
    for name, own in {"right": scored & (outcome == 1), "wrong": scored & (outcome == 0)}.items():
        lengths = _ranks(samples.length[own])
        for how in AGGREGATES if own.any() else ():
            scores = _ranks(samples.aggregated(how)[own])  # type: ignore[arg-type]
            figure = Figure(None, reason=f"the {name} solutions all have one length or one score")
            if np.ptp(lengths) and np.ptp(scores):
                figure = Figure(float(np.corrcoef(lengths, scores)[0, 1]))
            figures["length_bias", how, name] = figure
    return figures


def _ranks(values: Any) -> Floats:
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = (np.cumsum(counts) - counts / 2)[level]
    return ranks
