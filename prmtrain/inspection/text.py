"""The report of `inspect` as text for the terminal. Each section is a function that yields its lines."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from prmtrain.data.ledger import describe_counts
from prmtrain.errors import brief, counted
from prmtrain.training.advice import describe_chosen
from prmtrain.training.summaries import describe_data
from prmtrain.types import CLASSES

_BAR = 40  # the length of the histogram's longest bar
Report = Mapping[str, Any]


def describe_inspection(report: Report) -> str:
    """Return the report of `inspect_data` as text."""
    limits = f"packs of {counted(report['max_tokens'], 'token')}, paths of at most {report['max_length']:,}"
    sections = (_chosen, _balance, _lengths, _repeats, _overlap, _memory, _example)
    parts = [f"With {limits}:\n{describe_data(report)}", *("\n".join(section(report)) for section in sections)]
    return "\n\n".join(filter(None, parts))


def _chosen(report: Report) -> Iterator[str]:
    if report["chosen"]:
        yield "Training on all of this input, and nothing else, would choose:"
        yield "  " + describe_chosen(report["chosen"])


def _balance(report: Report) -> Iterator[str]:
    if not report["labelled_steps"]:
        return
    names = [name for name in CLASSES if name != "neutral" or report["labels"][name]]
    yield "Labels by step, counted from 0:"
    yield f"  {'step':>11}" + "".join(f"{name:>10}" for name in names) + "  share wrong"
    rows = [(_range(row), row) for row in report["labels_by_position"]]
    for title, row in [*rows, ("last steps", report["labels_on_last_steps"])]:
        if total := sum(row[name] for name in names):
            yield f"  {title:>11}" + "".join(f"{row[name]:>10,}" for name in names) + f"{row['wrong'] / total:>13.1%}"


def _lengths(report: Report) -> Iterator[str]:
    if (lengths := report["lengths"]) is None:
        return
    yield (
        f"Traces by their tokens up to the last label (median {lengths['median']:,}, "
        f"99% within {lengths['p99']:,}, longest {lengths['max']:,}):"
    )
    most = max(row["traces"] for row in lengths["histogram"])
    for row in lengths["histogram"]:
        yield f"  {_range(row):>11}{row['traces']:>10,}  {'#' * math.ceil(_BAR * row['traces'] / most)}".rstrip()
    lost = report["labels_lost_to_length"]
    detail = f" ({describe_counts(lost)}); data.max_length={lengths['max']} would keep all"
    yield f"Labels lost to the length limit: {sum(lost.values()):,}{detail if any(lost.values()) else ''}"


def _repeats(report: Report) -> Iterator[str]:
    yield f"Duplicate traces: {report['duplicates']['traces']:,}"
    for example in report["duplicates"]["examples"]:
        yield f"  {example['row']} repeats {example['first']}"
    yield f"Steps with conflicting labels: {report['conflicts']['steps']:,}"
    for example in report["conflicts"]["examples"]:
        rows = " and ".join(f"{name} in {row}" for name, row in example["rows"].items())
        yield f"  step {example['step']}, {brief(example['text'])}, is {rows}"


def _overlap(report: Report) -> Iterator[str]:
    for name, found in report["overlap"].items():
        yield f"Overlap with {name}: {found['shared']:,} of its {counted(found['problems'], 'problem')}"
        yield from (f"  {' '.join(problem.split())[:100]}" for problem in found["examples"])


def _memory(report: Report) -> Iterator[str]:
    if (memory := report["memory"]) is None:
        return
    yield f"Memory to train on one device, without the libraries' own: about {_size(memory['total_bytes'])}"
    yield "  " + ", ".join(f"{name.replace('_', ' ')} {_size(size)}" for name, size in memory["bytes"].items() if size)
    yield (
        f"  for {memory['trained_weights']:,} trained weights of {memory['weights']:,}, and a pack of "
        f"{counted(memory['pack_tokens'], 'token')} in {memory['bits']} bits, "
        f"{'with' if memory['activation_checkpointing'] else 'without'} activation checkpointing"
    )


def _example(report: Report) -> Iterator[str]:
    if (example := report["example"]) is None:
        yield "No step is supervised, so this data can be scored but not trained on."
    else:
        yield f"Trace {example['id']} as the model reads it; <<...>> follows each supervised token:\n"
        yield example["annotated"]


def _range(row: Report) -> str:
    return str(row["from"]) if row["from"] == row["to"] else f"{row['from']}-{row['to']}"


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
