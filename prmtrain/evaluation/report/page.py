"""`report.html`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from prmtrain.evaluation import labelled
from prmtrain.evaluation.figures import Figures
from prmtrain.evaluation.report import charts
from prmtrain.evaluation.report.formulas import rich_text
from prmtrain.evaluation.report.table import Row, Table, curves, headline_tables, notes
from prmtrain.evaluation.results import Result
from prmtrain.evaluation.samples import Samples
from prmtrain.types import AGGREGATES, THRESHOLD, Trace

_SOLUTIONS = 200  # shown for each model and input


@dataclass(frozen=True)
class _Step:
    text: str
    score: float
    label: str
    missed: bool


@dataclass(frozen=True)
class _Solution:
    trace: Trace
    steps: list[_Step]
    outcome: str
    missed: bool


def render(template: str, **values: Any) -> str:
    options: dict[str, Any] = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, **options)
    environment.filters["rich"] = rich_text
    return environment.get_template(template).render(values)


def as_html(results: Mapping[str, Result]) -> str:
    sections = [_section(model, name, result) for model, result in results.items() for name in result.inputs]
    tables, several = headline_tables(results), len(results) > 1
    return render("page.html", tables=tables, notes=notes(results), sections=sections, several=several)


def _section(model: str, name: str, result: Result) -> dict[str, Any]:
    figures, robustness, samples = result.performance[name], result.robustness[name], result.inputs[name].samples
    drawn = {}
    if by_method := curves(figures):
        drawn["Best-of-N"] = charts.best_of_n_chart(by_method)
    if bins := labelled.reliability(samples):
        drawn["Reliability"] = charts.reliability_chart(bins)
    lengths = {path[1:]: figure for path, figure in robustness.items() if path[0] == "length_bias"}
    moves = {path: figure for path, figure in robustness.items() if path[0] != "length_bias" and path[1] != "solutions"}
    classes: Figures = {
        (path[1], "PRMScore"): figure for path, figure in figures.items() if path[0] == "prmscore_by_class"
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


def _pivot(title: str, figures: Figures) -> Table:
    rows: dict[str, Row] = {}
    for (row, column), figure in figures.items():
        rows.setdefault(row, Row("", row.replace("_", " "), {})).cells[column.replace("_", " ")] = figure
    return Table(title, list(rows.values()))


def _solutions(samples: Samples, result: Result) -> list[_Solution]:
    """In their order; where there are too many, half of the places go to misses."""
    threshold, aggregate, solutions = result.settings.threshold, AGGREGATES[result.settings.weighted_vote], []
    for trace, start, correct in zip(samples.traces, samples.starts.tolist(), samples.correct.tolist(), strict=False):
        scores, labels = (
            column[start : start + len(trace.steps)].tolist() for column in (samples.scores, samples.labels)
        )
        if math.isnan(scores[0]):
            continue
        steps = [
            _Step(text, score, _word(label), not math.isnan(label) and (score > threshold) != (label >= THRESHOLD))
            for text, score, label in zip(trace.steps, scores, labels, strict=True)
        ]
        missed = any(step.missed for step in steps)
        if not any(step.label for step in steps) and not math.isnan(correct):
            missed = (aggregate(scores) > threshold) != bool(correct)
        solutions.append(_Solution(trace, steps, _word(correct), missed))
    misses, others = ([at for at, each in enumerate(solutions) if each.missed == kind] for kind in (True, False))
    misses = misses[: max(_SOLUTIONS // 2, _SOLUTIONS - len(others))]
    return [solutions[at] for at in sorted([*misses, *others[: _SOLUTIONS - len(misses)]])]


def _word(label: float) -> str:
    return "" if math.isnan(label) else {0: "wrong", 1: "correct"}.get(label) or f"{label:.2f}"  # type: ignore[call-overload]
