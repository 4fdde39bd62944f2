"""What a search command found: a table, and a page with a chart and some of the trees."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from prmtrain.evaluation.figures import Figure
from prmtrain.evaluation.searches import MAJORITY, RECORD, Point, Tally, baselines

_TREES = 8  # shown for each method
_NODES = 500  # shown of a tree, besides its solution
_HEADER = (
    *("method", "accuracy", "tokens generated", "tokens scored", "flagged"),
    *("over one sample", "over majority, as many tokens"),
)


class SearchReport:
    """Is given each problem's results in turn, and keeps only what it will show."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._tally = Tally()
        self._shown: dict[str, list[Mapping[str, Any]]] = defaultdict(list)

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if "correct" in rows[0]:
            self._tally.add(rows)
        else:
            self.counts["problems_without_gold_answer"] += 1
        for row in rows:
            method, flag = row[RECORD]["method"], row[RECORD]["flag"]
            self._shown[method] = sorted([*self._shown[method], row], key=_interest, reverse=True)[:_TREES]
            self.counts[f"results_{flag}"] += flag is not None

    def as_text(self) -> str:
        """Empty if no problem could be graded."""
        if not (lines := _lines(self._tally.points())):
            return ""
        widths = [max(map(len, column)) for column in zip(_HEADER, *lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in [_HEADER, *lines])

    def as_html(self, counts: Mapping[str, int]) -> str:
        from prmtrain.evaluation.report import charts
        from prmtrain.evaluation.report.page import render

        points = self._tally.points()
        chart = charts.search_chart(points) if points and all(point.generated for point in points) else None
        trees = {method: [(row, _outline(row[RECORD]["tree"])) for row in rows] for method, rows in self._shown.items()}
        return render("searches.html", header=_HEADER, lines=_lines(points), chart=chart, trees=trees, counts=counts)


def _lines(points: list[Point]) -> list[tuple[str, ...]]:
    """A line for each method that was run, and for one sample."""
    lines = []
    for point in points:
        single, vote = baselines(point, points)
        if point.scored is None and point is not single:
            continue
        name = f"{point.curve}, {'B' if point.curve in ('greedy', 'beam') else 'N'} = {point.size}"
        costs = ["" if cost is None else f"{cost:,.0f}" for cost in (point.generated, point.scored, point.flagged)]
        over_one = "" if single is None or point is single else _percent(point.over(single), "+")
        over_vote = (
            "" if vote is None or point.curve == MAJORITY else f"{_percent(point.over(vote), '+')}, N = {vote.size}"
        )
        lines.append(("one sample" if point is single else name, _percent(point.accuracy), *costs, over_one, over_vote))
    return sorted(lines, key=lambda line: line[0] != "one sample")


def _percent(figure: Figure, sign: str = "") -> str:
    value, *ends = (f"{100 * each:{sign}.1f}" for each in (figure.value or 0, *(figure.interval or ())))
    return f"{value} ({' to '.join(ends)})" if ends else value


def _interest(row: Mapping[str, Any]) -> tuple[bool, ...]:
    states = {node["state"] for node in row[RECORD]["tree"]}
    return "backtracked" in states, "rejected" in states, row[RECORD]["flag"] is None


def _outline(tree: Sequence[Mapping[str, Any]]) -> list[tuple[int, Mapping[str, Any]]]:
    """Depth first, each node with its depth. Among siblings, the solution's own step comes last."""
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
