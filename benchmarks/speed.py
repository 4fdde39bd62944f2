"""prmtrain beside other trainers and scorers, on the same model, rows, precision, optimiser and threads."""

import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from statistics import median

from benchmarks.contenders import CONTENDERS, Epoch, Job, warmed
from benchmarks.measure import apart, print_table, spread
from benchmarks.workloads import WORKLOADS, Workload, save_model, save_rows
from prmtrain.training.train import train

_HEADER = ("", "Runs", "Tokens", "Seconds an epoch", "Labels a second", "Peak GB", "Time over prmtrain's")


def run(arguments: Namespace, folder: Path) -> None:
    model, chosen = save_model(folder / "model", arguments.layers, arguments.shape), arguments.work or WORKLOADS
    trl = install_trl(folder / "trl") if any("trl" in WORKLOADS[name].contenders for name in chosen) else None
    for workload in (WORKLOADS[name] for name in chosen):
        traces = workload.sample(arguments.data, arguments.problems or 20)
        rows, scores = save_rows(traces, folder / "rows.jsonl"), "score" in workload.contenders
        start = untrained_prm(model, folder) if scores else model
        job = Job(start, rows, folder / "run", workload.max_tokens, workload.overrides, trl)
        labels = sum(scores or label is not None for trace in traces for label in trace.labels)
        runs = _race(workload, job, arguments.repeats, arguments.patience)
        print(f"{workload.title}: {len(traces):,} rows, {labels:,} labels, packs of {workload.max_tokens:,}\n")
        ours = median(epoch.seconds for epoch, _ in runs[workload.contenders[0]])
        print_table(_HEADER, [_line(name, own, labels, ours) for name, own in runs.items()])


def _race(workload: Workload, job: Job, repeats: int, patience: float) -> dict[str, list[tuple[Epoch, int]]]:
    """The contenders take turns, so that a slow spell of the machine falls on all."""
    runs: dict[str, list[tuple[Epoch, int]]] = {name: [] for name in workload.contenders}
    for _ in range(repeats):
        for name, own in runs.items():
            if sum(epoch.seconds for epoch, _ in own) < patience:
                own.append(apart(warmed, name, job))
                print(f"{workload.title}, {name}: {own[-1]}", file=sys.stderr)
                shutil.rmtree(job.folder, ignore_errors=True)
    return runs


def _line(name: str, runs: list[tuple[Epoch, int]], labels: int, ours: float) -> list[object]:
    seconds = [epoch.seconds for epoch, _ in runs]
    figures = [spread(seconds), spread([labels / each for each in seconds]), spread([b / 1e9 for _, b in runs], 2)]
    return [CONTENDERS[name][0], len(runs), f"{runs[0][0].tokens:,}", *figures, f"{median(seconds) / ours:.2f}"]


def install_trl(folder: Path) -> Path:
    """The last release with a PRMTrainer. It shares our transformers and torch."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder), "trl==1.13.0"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return folder


def untrained_prm(model: Path, folder: Path) -> Path:
    job = Job(model, Path("demo:arithmetic"), folder / "prm", 2048, (), None)
    apart(train, job.recipe("train.max_steps=0"))
    return job.folder
