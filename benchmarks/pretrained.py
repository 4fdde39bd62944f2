"""What the defaults learn on pretrained weights: `python -m benchmarks.pretrained PART --data FOLDER`.

numbers     a recipe of only model, data and folder, on wrong-number data
first-loss  the loss of a new head's first step
race        trees against shuffled rows and TRL's PRMTrainer, on the model's first layers
phase1      the PRM800K phase 1 recipe
probe       its baselines: a probe on the frozen model, and step length

The defaults were tuned on GSM8K's first 520 test problems. The last 200 serve as the test set alone.
"""

import os

os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), "1"))  # before torch

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForTokenClassification, AutoTokenizer

from benchmarks.contenders import import_trl, trl_rows
from benchmarks.measure import apart, print_table
from benchmarks.quality import Curve, reached, timed_curve
from benchmarks.speed import install_trl
from benchmarks.workloads import PHASE_1, SHAPE, prepared
from prmtrain import PRM, Trace, read_traces
from prmtrain.config.load import load_recipe
from prmtrain.model import cpu_linear
from prmtrain.model.batch import make_batch
from prmtrain.model.check import checked_forward
from prmtrain.training.defaults import model_source, resolve
from prmtrain.training.train import train

TESTED = 200  # problems
TRL_RATES = (3e-5, 1e-4, 3e-4)

_Step = tuple[Trace, int]


def numbers(arguments: argparse.Namespace, folder: Path) -> None:
    given, held_out = wrong_numbers(arguments, folder)
    start = time.perf_counter()
    _prmtrain("train", f"model.name_or_path={arguments.model}", f"data.train={given}", f"train.output_dir={folder}/run")
    minutes, metrics = (time.perf_counter() - start) / 60, json.loads((folder / "run/metrics.json").read_text())
    print(f"{metrics['labelled_steps']:,} labels, {metrics['steps']} steps, {minutes:.1f} minutes for the command\n")

    steps, seen = _labelled(read_traces(held_out)), Counter[tuple[str, bool]]()
    for trace in read_traces(given):
        if "kind" in (record := trace.extra["labelling"]):
            seen.update([(record["from"], True), (record["to"], False)])
    results = {(t.problem, len(t.steps) - 1): t.extra["labelling"]["from"] for t, at in steps if not t.labels[at]}
    shown = [trace.extra["labelling"].get("to") or results[trace.problem, at] for trace, at in steps]
    cues = {
        "the PRM": _scores(PRM.from_pretrained(folder / "run"), steps),
        "how often the number was right in training": [(seen[n, True] + 1) / (seen[n, False] + 1) for n in shown],
        "step length": [-len(trace.steps[at]) for trace, at in steps],
        "step position": [-at for _, at in steps],
    }
    kinds = [trace.extra["labelling"].get("kind") for trace, _ in steps]
    columns = [[at for at, kind in enumerate(kinds) if kind != left] for left in ("", "swap", "slip")]
    lines = [
        [name, *(f"{_auroc([steps[at] for at in kept], [cue[at] for at in kept]):.3f}" for kept in columns)]
        for name, cue in cues.items()
    ]
    print_table((f"Step AUROC on {len(steps):,} labels", "All", "Against slips", "Against swaps"), lines)


def first_loss(arguments: argparse.Namespace, folder: Path) -> None:
    given, lines = wrong_numbers(arguments, folder)[0], []
    for head in ("scalar", "classifier"):
        keys = [f"model.name_or_path={arguments.model}", f"data.train={given}", f"prm.head={head}", "train.max_steps=1"]
        keys += ["train.save_strategy=no", "train.disable_tqdm=true"]
        own = [[f"train.seed={seed}", f"train.output_dir={folder}/{head}{seed}"] for seed in range(arguments.seeds)]
        results = [train(load_recipe(None, [*keys, *each])) for each in own]
        lines.append([head, ", ".join(f"{result.metrics['train_loss']:.3f}" for result in results if result)])
    print_table(("Head", "First loss, by seed"), lines)
    recipe = load_recipe(None, keys)
    data = prepared(recipe, model_source(recipe.model)).train
    masses = np.array([pack.target_mass.sum(axis=0) for pack in data.packs])
    losses = masses @ -np.log(data.prior) / masses.sum(axis=1)
    print(
        f"Of all {len(losses)} packs, {sum(losses >= 0.7)} would start at 0.70 or more; the worst at {max(losses):.3f}."
    )


def race(arguments: argparse.Namespace, folder: Path) -> None:
    """TRL gets the best of its rates on the first seed, by the test set itself. The others keep their defaults."""
    given, held_out = wrong_numbers(arguments, folder, 150)
    cut = folder / "cut"
    model = AutoModelForTokenClassification.from_pretrained(arguments.model, num_hidden_layers=arguments.layers)
    model.base_model.save_pretrained(cut)
    AutoTokenizer.from_pretrained(arguments.model).save_pretrained(cut)
    library, seeds = install_trl(folder / "trl"), range(arguments.seeds)

    def ours(seed: int, *keys: str) -> Curve:
        data = [f"model.name_or_path={cut}", f"data.train={given}", f"data.eval={held_out}"]
        return _logged(f"{keys}, seed {seed}", apart(timed_curve, [*data, *keys], seed)[0])

    def theirs(seed: int, rate: float) -> Curve:
        return _logged(f"TRL at {rate:g}, seed {seed}", apart(_trl, library, cut, given, held_out, rate, seed)[0])

    first = {rate: theirs(0, rate) for rate in TRL_RATES}
    rate = max(first, key=lambda rate: first[rate][-1][1])
    trl = [first[rate], *(theirs(seed, rate) for seed in seeds[1:])]
    trees = [ours(seed, "train.eval_steps=0.2") for seed in seeds]
    rows = [ours(seed, "packing.layout=rows", "train.eval_steps=99999") for seed in seeds]
    print("TRL by learning rate:", ", ".join(f"{each:g}: {curve[-1][1]:.3f}" for each, curve in first.items()), "\n")
    lines = []
    for name, own in {"trees": trees, "shuffled rows": rows, f"TRL at {rate:g}": trl}.items():
        seconds, finals = zip(*(curve[-1] for curve in own), strict=True)
        by_seed = ", ".join(f"{each:.0f}" for each in seconds), ", ".join(f"{each:.3f}" for each in finals)
        lines.append([name, *by_seed, f"{fmean(finals):.3f}"])
    print_table(("", "Seconds, by seed", "Final AUROC, by seed", "Mean"), lines)
    sooner = [other[-1][0] / reached(own, other[-1][1]) for own, other in zip(trees, trl, strict=True)]
    print("Trees reach TRL's final AUROC sooner by:", ", ".join(f"{each:.1f}x" if each else "never" for each in sooner))


def _trl(library: Path, model: Path, given: Path, held_out: Path, rate: float, seed: int) -> Curve:
    """Its defaults, but for those that would slow it on a CPU: emulated bf16 and recomputed activations."""
    config, trainer = import_trl(library)
    torch.manual_seed(seed)
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    quick = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "activation_checkpointing": False}
    with tempfile.TemporaryDirectory() as folder:
        run = trainer(
            model=AutoModelForTokenClassification.from_pretrained(model, num_labels=2, dtype=torch.float32),
            args=config(output_dir=folder, learning_rate=rate, seed=seed, **quiet, **quick),
            train_dataset=trl_rows(given),
            processing_class=AutoTokenizer.from_pretrained(model),
        )
        cpu_linear.speed_up(run.model)  # it has nothing to do with trees
        seconds, steps = run.train().metrics["train_runtime"], _labelled(read_traces(held_out))
        run.save_model(folder)
        return [(seconds, _auroc(steps, _scores(PRM.from_pretrained(folder, format="trl"), steps)))]


def phase1(arguments: argparse.Namespace, folder: Path) -> None:
    keys = [f"model.name_or_path={arguments.model}", f"data.train={arguments.data / PHASE_1}"]
    _prmtrain("train", "smollm2-prm800k", *keys, f"train.output_dir={folder}/run")
    minutes, metrics = sum(os.times()[2:4]) / 60, json.loads((folder / "run/metrics.json").read_text())
    print(f"{metrics['steps']} steps, {minutes:.1f} minutes of CPU time; held-out loss {metrics['eval_loss']:.3f},")
    print(f"and the prior's {metrics['prior_loss']:.3f}; held-out AUROC {metrics['eval_step_auroc']:.3f}\n", flush=True)
    bench = _labelled(read_traces(arguments.data / "processbench/gsm8k.json"))
    ours = [metrics["eval_step_auroc"], _auroc(bench, _scores(PRM.from_pretrained(folder / "run"), bench))]
    print_table(("Step AUROC", "Held-out problems", "ProcessBench GSM8K"), [["the PRM", *(f"{a:.3f}" for a in ours)]])


def probe(arguments: argparse.Namespace, folder: Path) -> None:
    """Logistic regression on the frozen model's state at each marker, and step length."""
    keys = [f"model.name_or_path={arguments.model}", "packing.max_tokens=8192", "packing.branch_tokens=8192"]
    own = load_recipe("smollm2-prm800k", [*keys, f"data.train={arguments.data / PHASE_1}"])
    _, head = resolve(own, source := model_source(own.model))
    split = prepared(own, source)
    model, seen = source.model(head, dtype=torch.float32), list[torch.Tensor]()
    cpu_linear.speed_up(model)
    forward = checked_forward(model, "tree")
    model.score.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))

    @torch.inference_mode()
    def states(corpus: Any) -> tuple[list[_Step], Any]:
        steps, rows = [], []
        for pack in corpus.packs:
            forward(model, make_batch(pack, "tree"))
            rows.append(seen.pop()[pack.marker_index[pack.owners[:, 2]].tolist()].numpy())
            steps += [(corpus.traces[trace], step) for trace, step, _ in pack.owners.tolist()]
        return steps, np.concatenate(rows)

    (steps, features), (held_out, tested) = states(split.train), states(split.held_out)
    lines = []
    for strength in (1e-4, 1e-3, 1e-2):
        fitted = make_pipeline(StandardScaler(), LogisticRegression(C=strength, max_iter=1000))
        fitted.fit(features, [bool(trace.labels[at]) for trace, at in steps])
        lines.append([f"the probe, C={strength:g}", f"{_auroc(held_out, fitted.decision_function(tested)):.3f}", ""])
    tests = held_out, _labelled(read_traces(arguments.data / "processbench/gsm8k.json"))
    lines.append(["shorter is better", *(f"{_auroc(s, [-len(t.steps[at]) for t, at in s]):.3f}" for s in tests)])
    print_table(("Step AUROC", "Held-out problems", "ProcessBench GSM8K"), lines)


def wrong_numbers(arguments: argparse.Namespace, folder: Path, most: int = 1000) -> tuple[Path, Path]:
    """The training and the test file. Each draws its wrong numbers from its own problems."""
    problems = (arguments.data / "problems/gsm8k_test.jsonl").read_text().splitlines(keepends=True)
    for name, lines in {"train": problems[:-TESTED][: arguments.problems or most], "test": problems[-TESTED:]}.items():
        (folder / f"{name}-problems.jsonl").write_text("".join(lines))
        _prmtrain("label", "numbers", folder / f"{name}-problems.jsonl", "--output", folder / f"{name}.jsonl")
    return folder / "train.jsonl", folder / "test.jsonl"


def _prmtrain(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "prmtrain", *map(str, words)], check=True, stdout=sys.stderr)


def _labelled(traces: Iterable[Trace]) -> list[_Step]:
    return [(trace, at) for trace in traces for at, label in enumerate(trace.labels) if label is not None]


def _scores(prm: PRM, steps: Sequence[_Step]) -> list[float]:
    scored = prm.score_traces(Trace(trace.problem, trace.steps[: at + 1]) for trace, at in steps)
    return [each.step_scores[-1] for each in scored]


def _auroc(steps: Sequence[_Step], scores: Any) -> float:
    """A neutral step counts as correct, as in training."""
    return float(roc_auc_score([bool(trace.labels[at]) for trace, at in steps], scores))


def _logged(name: str, curve: Curve) -> Curve:
    print(name, [(math.ceil(seconds), round(auroc, 3)) for seconds, auroc in curve], file=sys.stderr, flush=True)
    return curve


def main(argv: list[str] | None = None) -> None:
    parts = {"numbers": numbers, "first-loss": first_loss, "race": race, "phase1": phase1, "probe": probe}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, required=True, help="the public files")
    parser.add_argument("--model", default=SHAPE)
    parser.add_argument("--problems", type=int, help="to train on (default: 1,000, or 150 in the race)")
    parser.add_argument("--layers", type=int, default=2, help="in the race")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments, Path(folder))


if __name__ == "__main__":
    main()
