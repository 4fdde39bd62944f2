"""`score` and `eval --model` in chunks: the time to finish after a kill, memory at ten times the rows, and sharing."""

import os
import random
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import print_table
from benchmarks.speed import untrained_prm
from benchmarks.workloads import PHASE_1, WORKLOADS, save_model, save_rows
from prmtrain import Trace, read_traces
from prmtrain.config.recipe import DEFAULT_MAX_TOKENS
from prmtrain.encoding.encoder import Encoder
from prmtrain.model.published import SavedPRM
from prmtrain.packing.plan import make_packs
from prmtrain.scoring.chunks import Backlog

SAMPLES = WORKLOADS["score"].file
LABELLED = "processbench/gsm8k.json"
KILLED_AT = 0.8  # of the unbroken run's CPU time, which a busy machine changes less than its wall time


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak: int  # bytes

    def times(self) -> str:
        return f"{self.seconds:.0f} ({self.cpu_seconds:.0f})"


def measured(words: Sequence[object], kill_after: float = float("inf")) -> Usage:
    """Run a command of prmtrain, and kill it once it has used `kill_after` seconds of CPU. This needs Linux."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "prmtrain", *map(str, words)], stdout=sys.stderr) as process:
        while True:
            status, times = (Path(f"/proc/{process.pid}/{name}").read_text() for name in ("status", "stat"))
            cpu = sum(map(int, times.rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")
            peak = int([*status.partition("VmHWM:")[2].split(), 0][0]) * 1024 or peak
            if cpu > kill_after:
                process.kill()
            if process.poll() is not None:
                break
            time.sleep(0.05)
    if process.returncode and cpu <= kill_after:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Usage(time.perf_counter() - start, cpu, peak)


def with_random_head(model: Path, copy: Path, seed: int) -> Path:
    """A new head is zero and gives every step one score, so that any two outputs would be the same."""
    file = Path(shutil.copytree(model, copy)) / "model.safetensors"
    tensors = load_file(model / file.name)
    tensors["score.weight"].normal_(0, 0.02, generator=torch.Generator().manual_seed(seed))
    save_file(tensors, file, {"format": "pt"})
    return copy


def commands(inputs: Sequence[Path], models: Sequence[Path]) -> dict[str, Callable[[Path], list[object]]]:
    """Each command, by the folder that it writes in. `score` takes the first input and model."""
    each = [word for model in models for word in ("--model", model)]
    return {
        "score": lambda folder: ["score", inputs[0], *each[:2], "--output", folder / "scored.jsonl"],
        "eval": lambda folder: ["eval", *inputs, *each, "--perturb", 5, "--output-dir", folder],
    }


def resume(inputs: Sequence[Path], models: Sequence[Path], folder: Path) -> Iterator[Sequence[object]]:
    for name, command in commands(inputs, models).items():
        outputs = folder / f"{name}-whole", folder / f"{name}-killed"
        whole = measured(command(outputs[0]))
        measured(command(outputs[1]), KILLED_AT * whole.cpu_seconds)
        if not any(outputs[1].glob("*.progress")):
            raise RuntimeError(f"{name} was not killed while it scored. Choose more --problems.")
        rest = measured(command(outputs[1]))
        one, other = ({p.relative_to(out): p.read_bytes() for p in out.rglob("*") if p.is_file()} for out in outputs)
        ratios = f"{rest.seconds / whole.seconds:.2f} ({rest.cpu_seconds / whole.cpu_seconds:.2f})"
        yield name, whole.times(), rest.times(), ratios, "yes" if one == other else "no"


def memory(traces: list[Trace], base: Path, folder: Path) -> Iterator[Sequence[object]]:
    """On a model so small that it hides nothing. Each copy of a problem gets a text of its own."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    config = AutoConfig.from_pretrained(base, hidden_size=16, intermediate_size=16, **heads)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder / "tiny")
    AutoTokenizer.from_pretrained(base).save_pretrained(folder / "tiny")
    model = untrained_prm(folder / "tiny", folder / "tiny-prm")
    copies = [replace(trace, problem=f"({copy}) {trace.problem}") for copy in range(10) for trace in traces]
    sizes = len(traces), len(copies)
    runs = [commands([save_rows(copies[:size], folder / f"{size}.jsonl")], [model]) for size in sizes]
    for name in runs[0]:
        small, large = (measured(each[name](folder / "memory")).peak for each in runs)
        yield name, f"{sizes[0]:,} and {sizes[1]:,}", f"{small / 1e9:.3f}", f"{large / 1e9:.3f}", f"{large / small:.2f}"


def computed(traces: Sequence[Trace], groups: Sequence[Sequence[int]], encoder: Encoder) -> tuple[int, int]:
    """The tokens and the packs that are computed if each group of traces is scored on its own."""
    sizes = []
    for own in ([traces[place] for place in group] for group in groups):
        rows, problems = [*encoder.encode(own)], [trace.problem for trace in own]
        packs = make_packs(rows, problems, layout="tree", max_tokens=DEFAULT_MAX_TOKENS)
        sizes += [len(pack.input_ids) for pack in packs]
    return sum(sizes), len(sizes)


def sharing(data: Path, model: Path) -> Iterator[Sequence[object]]:
    saved = SavedPRM(str(model))
    encoder = Encoder(saved.source.tokenizer, saved.spec)
    for name in (PHASE_1, SAMPLES):
        traces = read_traces(data / name)
        at_once = computed(traces, [range(len(traces))], encoder)
        for order, own in {"adjacent": traces, "shuffled": random.Random(0).sample(traces, len(traces))}.items():
            chunks = [chunk.places for chunk in Backlog(own).chunks(DEFAULT_MAX_TOKENS, 1)]
            chunked = computed(own, chunks, encoder)
            counts = (f"{tokens:,} ({packs})" for tokens, packs in (at_once, chunked))
            yield name, order, len(chunks), *counts, f"{chunked[0] / at_once[0]:.3f}"


def run(arguments: Namespace, folder: Path) -> None:
    parts = arguments.parts or ("resume", "memory", "sharing")
    model = untrained_prm(save_model(folder / "model", arguments.layers, arguments.shape), folder)
    if "resume" in parts:
        models = [with_random_head(model, folder / f"prm{seed}", seed) for seed in (0, 1)]
        samples = WORKLOADS["score"].sample(arguments.data, problems := arguments.problems or 100)
        chosen = {trace.problem for trace in samples}
        rows = [trace for trace in read_traces(arguments.data / SAMPLES) if trace.problem in chosen]
        labelled = read_traces(arguments.data / LABELLED)[:problems]
        inputs = [save_rows(rows, folder / "samples.jsonl"), save_rows(labelled, folder / "labelled.jsonl")]
        print(
            f"Killed at {KILLED_AT:.0%}: {len(rows)} samples; for eval also {problems} labelled rows and two models\n"
        )
        header = ("", "Unbroken, s (CPU)", "The rest, s (CPU)", "Ratio (CPU)", "Same files")
        print_table(header, [*resume(inputs, models, folder)])
    if "memory" in parts:
        header = ("", "Traces", "Peak GB", "Peak GB at ten times", "Ratio")
        print_table(header, [*memory(read_traces(arguments.data / PHASE_1), folder / "model", folder)])
    if "sharing" in parts:
        header = ("Data", "A problem's rows", "Chunks", "Tokens (packs) at once", "In chunks", "Ratio")
        print_table(header, sharing(arguments.data, model))
