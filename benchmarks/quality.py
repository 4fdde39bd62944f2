"""Held-out AUROC against training time, for trees and for shuffled rows, each at its best learning rate.

The task is generated so that it cannot be saturated, and so that a problem's labels go together, which is what could
make a batch of few problems a poor one.
"""

import math
import random
import string
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from matplotlib.figure import Figure

from benchmarks.measure import print_table, spread
from benchmarks.workloads import save_rows
from prmtrain import Trace
from prmtrain.config.load import load_recipe
from prmtrain.training.run_trainer import RunTrainer
from prmtrain.training.train import train

Curve = list[tuple[float, float]]  # seconds and AUROC

RATES = (1.5e-4, 3e-4, 6e-4, 1.2e-3, 2.4e-3)
CONTENDERS = {
    "rows": ("packing.layout=rows",),
    "whole trees": (),
    # An epoch of trees has a tenth of the rows' steps. Smaller ones and two more epochs fit in a third of the time.
    "trees in smaller steps": ("packing.branch_tokens=128", "packing.max_tokens=512", "train.num_train_epochs=5"),
}
_WORDS = string.ascii_letters + string.digits  # each is one token of the demonstration model
_STEPS, _CANDIDATES = 12, 5


def trees(problems: int, seed: int) -> Iterator[Trace]:
    """A step's odds of being correct follow from its words, its problem's words, and whether it quotes the problem."""
    rng, fixed = random.Random(seed), random.Random(0)
    of_step, of_problem = ({word: fixed.gauss(0, size) for word in _WORDS} for size in (1.0, 0.3))
    usage = [1 / rank for rank in range(5, 5 + len(_WORDS))]
    for _ in range(problems):
        problem, path = "".join(rng.choices(_WORDS, k=24)), list[str]()
        ease, labels = sum(map(of_problem.__getitem__, problem)) + rng.gauss(0, 0.5), list[bool]()
        for _ in range(_STEPS):
            steps = ["".join(rng.choices(_WORDS, usage, k=3)) for _ in range(_CANDIDATES)]
            odds = [ease + sum(map(of_step.__getitem__, step)) + 2 * (step[0] in problem) for step in steps]
            first, *others = (rng.random() < 1 / (1 + math.exp(-each)) for each in odds)
            for step, label in zip(steps[1:], others, strict=True):
                yield Trace(problem, [*path, step], [*[None] * len(path), label])
            path, labels = [*path, steps[0]], [*labels, first]
        yield Trace(problem, path, labels)


def run(arguments: Namespace, folder: Path) -> None:
    """The learning rate is chosen on a seed and a held-out set of its own."""
    problems = arguments.problems or 200

    def data(seed: int) -> list[str]:
        sets = {"train": trees(problems, 2 * seed + 1), "eval": trees(min(problems, 60), 2 * seed + 2)}
        return [f"data.{key}={save_rows(rows, folder / f'{key}.jsonl')}" for key, rows in sets.items()]

    tuning, rates = data(0), {}
    for name, keys in CONTENDERS.items():
        finals = {rate: _curve([*tuning, *keys, "train.eval_steps=99999"], rate, 0)[-1][1] for rate in RATES}
        rates[name] = max(finals, key=finals.__getitem__)
        print(
            f"Quality, {name}, by learning rate:", ", ".join(f"{r:g}: {a:.3f}" for r, a in finals.items()), flush=True
        )
    curves: dict[str, list[Curve]] = {name: [] for name in CONTENDERS}
    for seed in range(1, arguments.repeats + 1):
        given = data(seed)
        for name, keys in CONTENDERS.items():
            curves[name].append(_curve([*given, *keys], rates[name], seed))
    header = ("", "Learning rate", "Seconds", "Final AUROC, by seed", "Mean", "Sooner at the rows' final AUROC")
    print_table(header, [_line(name, rates[name], own, curves["rows"]) for name, own in curves.items()])
    _plot(curves, arguments.plot)


def _curve(keys: list[str], rate: float, seed: int) -> Curve:
    common = ["model.name_or_path=demo:tiny", "packing.max_tokens=1024", "train.packs_per_step=1"]
    common += ["train.warmup_steps=0.05", "train.eval_steps=0.1", "train.num_train_epochs=3"]
    return timed_curve([*common, *keys, f"train.learning_rate={rate}"], seed)


def timed_curve(keys: list[str], seed: int) -> Curve:
    """The clock stands still during evaluation."""
    curve: Curve = []
    begin, evaluate, origin = RunTrainer.begin, RunTrainer.evaluation_loop, [0.0]

    def started(*given: Any) -> None:
        origin[0] = time.perf_counter()
        begin(*given)

    def evaluated(*given: Any, **named: Any) -> Any:
        seconds = time.perf_counter() - origin[0]
        output = evaluate(*given, **named)
        curve.append((seconds, (output.metrics or {})["eval_step_auroc"]))
        origin[0] = time.perf_counter() - seconds
        return output

    with tempfile.TemporaryDirectory() as folder, patch.multiple(RunTrainer, begin=started, evaluation_loop=evaluated):
        quiet = ["data.cache=false", "train.save_strategy=no", "train.use_cpu=true", "train.disable_tqdm=true"]
        train(
            load_recipe(None, [*quiet, *keys, f"train.seed={seed}", f"data.seed={seed}", f"train.output_dir={folder}"])
        )
    return curve


def reached(curve: Curve, goal: float) -> float:
    """The time of the first measurement at or above the goal."""
    return next((seconds for seconds, auroc in curve if auroc >= goal), math.inf)


def _line(name: str, rate: float, curves: list[Curve], rows: list[Curve]) -> list[str]:
    sooner = [
        reached(other, other[-1][1]) / reached(own, other[-1][1]) for own, other in zip(curves, rows, strict=True)
    ]
    finals = [curve[-1][1] for curve in curves]
    line = [name, f"{rate:g}", spread([curve[-1][0] for curve in curves]), ", ".join(f"{a:.3f}" for a in finals)]
    return [*line, f"{fmean(finals):.3f}", ", ".join(f"{each:.1f}x" if each else "never" for each in sooner)]


def _plot(curves: dict[str, list[Curve]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds of training", ylabel="held-out step AUROC")
    for (name, own), colour in zip(curves.items(), ("#d55e00", "#56b4e9", "#0072b2"), strict=True):
        for at, curve in enumerate(own):
            axes.plot(*zip(*curve, strict=True), ".-", color=colour, linewidth=1, label=None if at else name)
    axes.legend(frameon=False, title="a line for each seed")
    figure.savefig(path, dpi=120)
