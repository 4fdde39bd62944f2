"""Building `report.html` from the template `page.html`: tables, charts, and solutions coloured by their scores."""

import math
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from prmtrain.evaluation import steps
from prmtrain.evaluation.estimates import Estimates
from prmtrain.evaluation.report import charts
from prmtrain.evaluation.report.formulas import rich_text
from prmtrain.evaluation.report.table import EstimateTable, TableRow, curves, headline_tables, notes
from prmtrain.evaluation.results import ModelResult
from prmtrain.evaluation.samples import Samples
from prmtrain.types import AGGREGATES, THRESHOLD

_SOLUTIONS = 200  # shown for each model and input


def render(template: str, **values: Any) -> str:
    """Fill in a template of this folder. Values are escaped, and the filter `rich` shows their formulas."""
    options: dict[str, Any] = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, **options)
    environment.filters["rich"] = rich_text
    return environment.get_template(template).render(values)


def as_html(results: Mapping[str, ModelResult]) -> str:
    """Return the report on these models, by name."""
    sections = [_section(model, name, result) for model, result in results.items() for name in result.inputs]
    tables, several = headline_tables(results), len(results) > 1
    return render("page.html", tables=tables, notes=notes(results), sections=sections, several=several)


def _section(model: str, name: str, result: ModelResult) -> dict[str, Any]:
    """Return what the template shows of one model on one input."""
    estimates, robustness, samples = result.performance[name], result.robustness[name], result.inputs[name].samples
    drawn = {}
    if by_method := curves(estimates):
        drawn["Best-of-N"] = charts.best_of_n_chart(by_method)
    if bins := steps.reliability(samples):
        drawn["Reliability"] = charts.reliability_chart(bins)
    lengths = {key[1:]: estimate for key, estimate in robustness.items() if key[0] == "length_bias"}
    moves = {key: each for key, each in robustness.items() if key[0] != "length_bias" and key[1] != "solutions"}
    classes: Estimates = {
        (key[1], "PRMScore"): each for key, each in estimates.items() if key[0] == "prmscore_by_class"
    }
    tables = [
        _pivot("By class", classes),
        _pivot("When a solution is changed: its score, in points, and the share of verdicts that flip", moves),
        _pivot("Rank correlation of the score with the number of steps, x 100, in right and wrong solutions", lengths),
    ]
    return {
        "model": model,
        "name": name,
        "counts": +result.inputs[name].counts,
        "charts": drawn,
        "tables": [table for table in tables if table.rows],
        "solutions": _solutions(samples, result) if samples.has_scores else [],
    }


def _pivot(title: str, estimates: Estimates) -> EstimateTable:
    """Return a table of estimates whose keys are (row, column)."""
    rows: dict[str, TableRow] = {}
    for (row, column), estimate in estimates.items():
        rows.setdefault(row, TableRow("", row.replace("_", " "), {})).cells[column.replace("_", " ")] = estimate
    return EstimateTable(title, list(rows.values()))


def _solutions(samples: Samples, result: ModelResult) -> list[dict[str, Any]]:
    """Return the solutions to show, in input order. If there are too many, those that the model missed get half.

    A step is missed if its score contradicts its label. A solution is missed if a step is or, without step labels, if
    its score contradicts its outcome.
    """
    threshold, aggregate = result.settings.threshold, AGGREGATES[result.settings.weighted_vote]
    solutions = []
    for trace, start, correct in zip(samples.traces, samples.starts.tolist(), samples.correct.tolist(), strict=False):
        own = slice(start, start + len(trace.steps))
        scores, labels = samples.scores[own].tolist(), samples.labels[own].tolist()
        if math.isnan(scores[0]):
            continue
        shown = [
            {"text": text, "score": score, "label": _word(label), "missed": _missed(score, label, threshold)}
            for text, score, label in zip(trace.steps, scores, labels, strict=True)
        ]
        missed = any(step["missed"] for step in shown)
        if all(map(math.isnan, labels)):
            missed = _missed(aggregate(scores), correct, threshold)
        solutions.append({"trace": trace, "steps": shown, "outcome": _word(correct), "missed": missed})
    misses, others = ([at for at, each in enumerate(solutions) if each["missed"] == kind] for kind in (True, False))
    misses = misses[: max(_SOLUTIONS // 2, _SOLUTIONS - len(others))]
    return [solutions[at] for at in sorted([*misses, *others[: _SOLUTIONS - len(misses)]])]


def _missed(score: float, label: float, threshold: float) -> bool:
    return not math.isnan(label) and (score > threshold) != (label >= THRESHOLD)


def _word(label: float) -> str:
    return "" if math.isnan(label) else {0: "wrong", 1: "correct"}.get(label) or f"{label:.2f}"  # type: ignore[call-overload]
