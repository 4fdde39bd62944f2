"""Scoring a search's candidates with the PRM's cache, against scoring each prefix afresh."""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measure import print_table, spread
from benchmarks.speed import untrained_prm
from benchmarks.workloads import PHASE_1, save_model
from prmtrain import Trace, read_traces
from prmtrain.cli.search import CACHE_TOKENS
from prmtrain.config.recipe import ModelSection, PackingSection
from prmtrain.model.published import SavedPRM
from prmtrain.scoring.cached import CachedScorer
from prmtrain.scoring.local import LocalScorer

STEPS, CANDIDATES = 10, 4
CONTENDERS = {
    "cached": (CACHE_TOKENS, "tree"),
    "afresh, siblings sharing their prefix": (0, "tree"),
    "each prefix afresh": (0, "rows"),
}


def searches(traces: list[Trace]) -> Iterator[list[list[Trace]]]:
    """The rounds of a search along each long solution. Where a step has too few alternatives, other steps fill in."""
    children: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for trace in traces:
        for at, step in enumerate(trace.steps[:STEPS]):
            children[trace.problem, *trace.steps[:at]].append(step)
    for trace in {trace.problem: trace for trace in traces if len(trace.steps) >= STEPS}.values():
        rounds = []
        for at in range(STEPS):
            path, others = trace.steps[:at], trace.steps[at:] + trace.steps[:at]
            steps = [*dict.fromkeys([trace.steps[at], *children[trace.problem, *path], *others])][:CANDIDATES]
            rounds.append([Trace(trace.problem, [*path, step], id="search") for step in steps])
        yield rounds


def run(arguments: Namespace, folder: Path) -> None:
    """One problem at a time, so that no contender gains by batching problems."""
    chosen = [*searches(read_traces(arguments.data / PHASE_1))][: arguments.problems or 20]
    source = SavedPRM(str(untrained_prm(save_model(folder / "model", arguments.layers, arguments.shape), folder)))
    prms = {
        name: CachedScorer(source, LocalScorer.load(source, ModelSection(), PackingSection(layout=layout)), tokens)
        for name, (tokens, layout) in CONTENDERS.items()
    }
    seconds: dict[str, list[float]] = defaultdict(list)
    tokens, scores = {}, {}
    for _ in range(arguments.repeats):
        for name, prm in prms.items():
            start, tokens[name], scores[name] = time.perf_counter(), 0, []
            for rounds in chosen:
                scores[name] += [each.step_scores[-1] for siblings in rounds for each in prm.score(siblings)]
                tokens[name] += prm.release("search")
            seconds[name].append(time.perf_counter() - start)
    print(f"Scoring {len(chosen)} searches of {STEPS} steps with {CANDIDATES} candidates a step\n")
    ours = median(seconds["cached"])
    gaps = {name: np.abs(np.subtract(own, scores["cached"])).max() for name, own in scores.items()}
    print_table(
        ("", "Tokens", "Seconds", "Time over the cached", "Largest difference in a score"),
        [
            (name, f"{tokens[name]:,}", spread(own), f"{median(own) / ours:.1f}", f"{gaps[name]:.0e}")
            for name, own in seconds.items()
        ],
    )
