"""Describing a run, its data and its scores, for the terminal and for trackers."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from prmtrain.data.ledger import describe_counts
from prmtrain.errors import counted
from prmtrain.types import CLASSES, THRESHOLD, WRONG, Label, Trace, class_of

_MOST_NAMES = 10
_TABLE_TRACES = 50


def describe_data(summary: Mapping[str, Any]) -> str:
    labels = ", ".join(f"{count:,} {name}" for name, count in summary["labels"].items() if count)
    lines = [
        f"{counted(summary['problems'], 'problem')}, {counted(summary['traces'], 'trace')}, "
        f"{counted(summary['labelled_steps'], 'labelled step')}" + (f" ({labels})" if labels else "")
    ]
    if summary["packs"]:
        lines.append(
            f"{summary['row_tokens']:,} tokens as rows, {summary['packed_tokens']:,} in "
            f"{counted(summary['packs'], 'pack')} "
            f"({summary['layout']} layout): sharing {summary['sharing_ratio']:.2f}x"
        )
    if summary["counts"]:
        lines.append(describe_counts(summary["counts"]))
    return "\n".join(f"  {line}" for line in lines)


def describe_run(metrics: Mapping[str, Any], folder: str) -> str:
    text = f"Trained for {counted(metrics['steps'], 'step')} in {metrics['train_runtime']:,.0f} s.\nSaved to {folder}"
    return text + (f"\nHeld out: {describe_evaluation(metrics)}" if "eval_loss" in metrics else "")


def describe_evaluation(metrics: Mapping[str, Any]) -> str:
    if not any(name.startswith("eval_accuracy") for name in metrics):  # a language model's
        return f"loss {metrics['eval_loss']:.4f}"
    auroc = metrics.get("eval_step_auroc")
    ranking = "undefined (the labels are all on one side)" if auroc is None else f"{auroc:.3f}"
    accuracies = {name: metrics.get(f"eval_accuracy_{name}") for name in CLASSES}
    by_class = ", ".join(f"{value:.1%} on {name} steps" for name, value in accuracies.items() if value is not None)
    return f"loss {metrics['eval_loss']:.4f}, step AUROC {ranking}, accuracy {by_class}"


def list_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def example_table(traces: Sequence[Trace], scores: Mapping[tuple[int, int], float]) -> list[dict[str, Any]]:
    """Return a row for each labelled step of some traces. They are evenly spaced, so as not to flatter the model."""
    scored = sorted({index for index, _ in scores})
    shown = set(scored[:: -(-len(scored) // _TABLE_TRACES)])
    return [
        {
            "id": str(traces[index].id),
            "problem": traces[index].problem,
            "step": step,
            "text": traces[index].steps[step],
            "label": _label_name(traces[index].labels[step]),
            "score": score,
        }
        for (index, step), score in sorted(scores.items())
        if index in shown
    ]


def describe_example(traces: Sequence[Trace], scores: Mapping[tuple[int, int], float]) -> str:
    """Return one trace with its scores, as text. `scores` has those of the labelled steps, by trace and step."""
    # Chosen by its labels alone, so that the choice does not flatter the model.
    trace = traces[max(sorted({index for index, _ in scores}), key=lambda index: _interest(traces[index]))]
    # An unlabelled step may have been scored as part of another trace.
    by_path = {
        tuple(traces[index].steps[: step + 1]): score
        for (index, step), score in sorted(scores.items())
        if traces[index].problem == trace.problem
    }
    lines = [f"  {textwrap.shorten(trace.problem, 200)}", "", "  step  score  label    text"]
    for index, (step, label) in enumerate(zip(trace.steps, trace.labels, strict=True)):
        score = by_path.get(tuple(trace.steps[: index + 1]))
        name = _label_name(label)
        flag = "   <-- scored as wrong" if score is not None and score < THRESHOLD else ""
        shown = "" if score is None else f"{score:.3f}"
        lines.append(f"  {index:>4}  {shown:>5}  {name:<7}  {textwrap.shorten(step, 70)}{flag}")
    return "\n".join(lines)


def _label_name(label: Label) -> str:
    return "" if label is None else CLASSES[class_of(label)]


def _interest(trace: Trace) -> tuple[bool, ...]:
    wrong = [step for step, label in enumerate(trace.labels) if label is not None and class_of(label) == WRONG]
    in_the_middle = any(0 < step < len(trace.steps) - 1 for step in wrong)
    return bool(wrong), 3 <= len(trace.steps) <= 10, in_the_middle, trace.answer is not None
