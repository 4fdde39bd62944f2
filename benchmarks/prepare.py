"""Preparing raw PRM800K-shaped rows, beside the least that any trainer must do: parse them and tokenise their text."""

import json
import os
import time
from argparse import Namespace
from pathlib import Path
from statistics import median
from typing import Any

from transformers import AutoTokenizer

from benchmarks import workloads
from benchmarks.measure import apart, print_table, spread
from benchmarks.raw_rows import write_raw_rows
from benchmarks.workloads import PHASE_1
from prmtrain import read_traces
from prmtrain.config.load import load_recipe
from prmtrain.config.recipe import DEFAULT_MAX_TOKENS
from prmtrain.training.defaults import model_source, resolve

_HEADER = (
    "Rows",
    "MB",
    "Floor, s",
    "prmtrain, s",
    "Over the floor",
    "Peak GB",
    "Cached, s",
    "Packs",
    "Full",
    "Sharing",
)


def run(arguments: Namespace, folder: Path) -> None:
    texts, lines = [trace.steps[-1] for trace in read_traces(arguments.data / PHASE_1)], []
    files = {
        rows: write_raw_rows(folder / f"{rows}.jsonl", rows, texts) for rows in (arguments.rows // 10, arguments.rows)
    }
    runs: dict[int, list[Any]] = {rows: [] for rows in files}
    for repeat in range(arguments.repeats):
        os.environ["PRMTRAIN_CACHE"] = str(folder / f"cache{repeat}")
        for rows, path in files.items():
            runs[rows].append([apart(work, path, arguments.shape) for work in (floor, prepared, prepared)])
    times = []
    for rows, own in runs.items():
        least, fresh, cached = ([seconds for (seconds, _), _ in column] for column in zip(*own, strict=True))
        summary, peaks = own[0][1][0][1], [each[1][1] / 1e9 for each in own]
        full = summary["packed_tokens"] / summary["packs"] / DEFAULT_MAX_TOKENS
        line = [f"{rows:,}", f"{files[rows].stat().st_size / 1e6:.0f}", spread(least), spread(fresh)]
        line += [f"{median(fresh) / median(least):.2f}", spread(peaks, 2), spread(cached), f"{summary['packs']:,}"]
        lines.append([*line, f"{full:.1%}", f"{summary['sharing_ratio']:.2f}"])
        times.append(median(fresh))
    print(f"Prepare: ten times the rows take {times[1] / times[0]:.1f}x the time\n")
    print_table(_HEADER, lines)


def floor(path: Path, shape: str) -> tuple[float, None]:
    """Each problem and each rated step once, through the tokenizer's fastest call."""
    tokenizer, start, texts = AutoTokenizer.from_pretrained(shape).backend_tokenizer, time.perf_counter(), {}
    with path.open("rb") as stream:
        for row in map(json.loads, stream):
            texts[row["question"]["problem"]] = None
            texts.update((each["text"], None) for step in row["label"]["steps"] for each in step["completions"])
    distinct = list(texts)
    for at in range(0, len(distinct), 4096):
        _ = [each.ids for each in tokenizer.encode_batch_fast(distinct[at : at + 4096], add_special_tokens=False)]
    return time.perf_counter() - start, None


def prepared(path: Path, shape: str) -> tuple[float, dict[str, Any]]:
    """All that `train` does with its data, up to the first pack in hand."""
    recipe = load_recipe(None, [f"model.name_or_path={shape}", f"data.train={path}"])
    resolve(recipe, source := model_source(recipe.model))  # which loads the tokenizer
    start = time.perf_counter()
    data = workloads.prepared(recipe, source).train
    assert len(data.packs[0].input_ids) == data.sizes[0]
    return time.perf_counter() - start, data.summary
