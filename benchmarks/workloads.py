"""The rows and the model that every contender gets."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from prmtrain import Trace, read_traces
from prmtrain.config.recipe import DEFAULT_MAX_TOKENS, Recipe
from prmtrain.data.pipeline import Prepared
from prmtrain.encoding.encoder import Encoder
from prmtrain.model.source import ModelSource
from prmtrain.packing.sizes import PackSettings
from prmtrain.training import cache
from prmtrain.training.defaults import resolve, with_length_limit
from prmtrain.training.memory import room_in_tokens

SHAPE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHASE_1 = "prm800k/phase1_test.stepwise-critic.parquet"
MAX_LENGTH = 4096  # cuts no row


def as_trained(traces: Iterable[Trace]) -> list[Trace]:
    """Two classes, nothing after the last label, and no row twice: a repeat would be free for the tree alone."""
    rows = {}
    for trace in traces:
        if end := max((at for at, label in enumerate(trace.labels, 1) if label is not None), default=0):
            labels = [True if label == "neutral" else label for label in trace.labels[:end]]
            rows[Trace(trace.problem, trace.steps[:end], labels)] = None
    return list(rows)


def whole_solutions(traces: Iterable[Trace]) -> list[Trace]:
    """ProcessBench labels nothing after the first error. Here those steps count as wrong, so that all are trained."""
    first = {trace.problem: trace for trace in reversed(list(traces))}
    return [replace(trace, labels=[label is True for label in trace.labels]) for trace in first.values()]


def every_prefix(traces: Iterable[Trace]) -> list[Trace]:
    return [
        Trace(trace.problem, trace.steps[: at + 1], [*[None] * at, label])
        for trace in whole_solutions(traces)
        for at, label in enumerate(trace.labels)
    ]


def unlabelled(traces: Iterable[Trace]) -> list[Trace]:
    return [Trace(trace.problem, trace.steps) for trace in traces]


@dataclass(frozen=True)
class Workload:
    title: str
    file: str
    rows: Callable[[list[Trace]], list[Trace]]
    contenders: tuple[str, ...]  # ours first
    max_tokens: int = DEFAULT_MAX_TOKENS
    overrides: tuple[str, ...] = ()

    def sample(self, data: Path, problems: int) -> list[Trace]:
        """Problems at even ranks by the text in their rows. Sizes are so skewed that a random few stand for none."""
        traces, sizes = self.rows(read_traces(data / self.file)), Counter[str]()
        for trace in traces:
            sizes[trace.problem] += len(trace.problem) + sum(map(len, trace.steps))
        ranked = sorted(sizes, key=sizes.__getitem__)
        chosen = {ranked[int((at + 0.5) * len(ranked) / problems)] for at in range(problems)}
        return [trace for trace in traces if trace.problem in chosen]


WORKLOADS = {
    "phase1": Workload("Train, PRM800K phase 1", PHASE_1, as_trained, ("tree", "limit", "rows", "trl"), 8192),
    "phase2": Workload(
        "Train, PRM800K phase 2", "prm800k/phase2_test_raw_head.jsonl", as_trained, ("tree", "limit", "rows", "trl")
    ),
    "prefixes": Workload(
        "Train, every prefix, label tokens",
        "processbench/gsm8k.json",
        every_prefix,
        ("tree", "sft"),
        overrides=("prm.head=label_token", "prm.template=fover", "prm.loss=full_vocabulary"),
    ),
    "unbranched": Workload(
        "Train, unbranched rows", "processbench/gsm8k.json", whole_solutions, ("tree", "rows", "trl")
    ),
    "trl_script": Workload("A script for TRL, PRM800K phase 1", PHASE_1, as_trained, ("import_changed", "trl")),
    "score": Workload(
        "Score, 8 samples a problem",
        "best_of_n/qwen_math_cot_100_n8.jsonl",
        unlabelled,
        ("score", "score_sorted", "score_in_order"),
    ),
}


def save_rows(traces: Iterable[Trace], path: Path) -> Path:
    path.write_text("".join(json.dumps(trace.to_dict()) + "\n" for trace in traces))
    return path


def save_model(folder: Path, layers: int, shape: str = SHAPE) -> Path:
    """Random weights, since their values do not change the time."""
    config = AutoConfig.from_pretrained(shape, num_hidden_layers=layers)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(shape).save_pretrained(folder)
    return folder


def prepared(recipe: Recipe, source: ModelSource) -> Prepared:
    """The packs that `train` would make of a recipe."""
    recipe, head = resolve(recipe, source)
    room = room_in_tokens(recipe, source, head, "tree", None)
    recipe = with_length_limit(recipe, source, room)
    settings = PackSettings.of(recipe.packing, recipe.train, "tree", room=room)
    return cache.prepared(recipe.data, Encoder(source.tokenizer, head.spec), recipe.prm.class_weights, settings)[0]
