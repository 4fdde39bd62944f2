"""The report of `prmtrain search`: a table that compares the methods, and a page with a chart and some trees."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from prmtrain.evaluation.estimates import Estimate
from prmtrain.evaluation.report.table import aligned
from prmtrain.evaluation.searches import MAJORITY, RECORD, CurvePoint, Tally, baselines

_TREES = 8  # shown for each method
_NODES = 500  # shown of a tree, besides its solution
_HEADER = (
    *("method", "accuracy", "tokens generated", "tokens scored", "flagged"),
    *("over one sample", "over majority, as many tokens"),
)


class SearchReport:
    """Collects a search's results, problem by problem. It keeps only what it will show."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._tally = Tally()
        self._shown: dict[str, list[Mapping[str, Any]]] = defaultdict(list)

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add one problem's results, a row for each run."""
        if "correct" in rows[0]:
            self._tally.add(rows)
        else:
            self.counts["problems_without_gold_answer"] += 1
        for row in rows:
            method, flag = row[RECORD]["method"], row[RECORD]["flag"]
            self._shown[method] = sorted([*self._shown[method], row], key=_interest, reverse=True)[:_TREES]
            self.counts[f"results_{flag}"] += flag is not None

    def as_text(self) -> str:
        """Return the table, or "" if no problem could be graded."""
        lines = _lines(self._tally.points())
        return aligned([_HEADER, *lines]) if lines else ""

    def as_html(self, counts: Mapping[str, int]) -> str:
        """Return the page. Its libraries are imported only now, since they are slow to load."""
        from prmtrain.evaluation.report import charts
        from prmtrain.evaluation.report.page import render

        points = self._tally.points()
        chart = charts.search_chart(points) if points and all(point.generated for point in points) else None
        trees = {method: [(row, _outline(row[RECORD]["tree"])) for row in rows] for method, rows in self._shown.items()}
        return render("searches.html", header=_HEADER, lines=_lines(points), chart=chart, trees=trees, counts=counts)


def _lines(points: list[CurvePoint]) -> list[tuple[str, ...]]:
    """Return the table's lines: first for one sample, and then for each method that was run."""
    lines = []
    for point in points:
        single, vote = baselines(point, points)
        if point.scored is None and point is not single:
            continue
        name = f"{point.curve}, {'B' if point.curve in ('greedy', 'beam') else 'N'} = {point.size}"
        costs = ["" if cost is None else f"{cost:,.0f}" for cost in (point.generated, point.scored, point.flagged)]
        over_one = "" if single is None or point is single else _percent(point.over(single), "+")
        over_vote = f"{_percent(point.over(vote), '+')}, N = {vote.size}" if vote and point.curve != MAJORITY else ""
        lines.append(("one sample" if point is single else name, _percent(point.accuracy), *costs, over_one, over_vote))
    return sorted(lines, key=lambda line: line[0] != "one sample")


def _percent(estimate: Estimate, sign: str = "") -> str:
    value, *ends = (f"{100 * each:{sign}.1f}" for each in (estimate.value or 0, *(estimate.interval or ())))
    return f"{value} ({' to '.join(ends)})" if ends else value


def _interest(row: Mapping[str, Any]) -> tuple[bool, ...]:
    """Return a key by which the trees most worth showing sort highest."""
    states = {node["state"] for node in row[RECORD]["tree"]}
    return "backtracked" in states, "rejected" in states, row[RECORD]["flag"] is None


def _outline(tree: Sequence[Mapping[str, Any]]) -> list[tuple[int, Mapping[str, Any]]]:
    """Return the nodes in depth-first order, with their depths. Among siblings, the solution's own step is last."""
    own = [node["state"] in ("accepted", "unguided") for node in tree]
    children: dict[int | None, list[int]] = defaultdict(list)
    for at in sorted((at for at in range(len(tree)) if at < _NODES or own[at]), key=own.__getitem__):
        children[tree[at]["parent"]].append(at)
    outline, stack = [], [(0, at) for at in reversed(children[None])]
    while stack:
        depth, at = stack.pop()
        outline.append((depth, tree[at]))
        stack += [(depth + 1, child) for child in reversed(children[at])]
    return outline
