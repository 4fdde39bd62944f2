"""The reports' charts. Each is returned as an SVG image in a data URL, so that a page is one file."""

import base64
import io
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from prmtrain.evaluation.estimates import Estimate
from prmtrain.evaluation.searches import MAJORITY, CurvePoint

_BASELINES = {"oracle": ("#000000", ":"), "majority": ("#777777", "--"), "weighted": ("#777777", "-.")}


def best_of_n_chart(curves: Mapping[str, Mapping[int, Estimate]]) -> str:
    """Draw accuracy against N, for each way of choosing."""
    figure, axes = _axes("N, the samples to choose from", "accuracy")
    for name, curve in curves.items():
        if points := {n: estimate.value for n, estimate in curve.items() if estimate.value is not None}:
            colour, style = _BASELINES.get(name, (None, "-"))
            axes.plot([*points], [*points.values()], style, color=colour, marker="." * (len(points) <= 16), label=name)
    return _log_image(figure, axes, "{x:g}")


def reliability_chart(bins: Sequence[Mapping[str, float]]) -> str:
    """Draw the share of correct steps against their mean score, for each bin of scores."""
    figure, axes = _axes("mean score of the steps in a bin", "share of them that are correct")
    scores, correct, steps = ([each[key] for each in bins] for key in ("score", "correct", "steps"))
    axes.plot([0, 1], [0, 1], ":", color="#000000", label="calibrated")
    axes.plot(scores, correct, color="#0072b2")
    areas = [15 + 250 * n / max(steps) for n in steps]
    axes.scatter(scores, correct, areas, "#0072b2", label="a bin, sized by its steps")
    axes.legend(frameon=False, loc="upper left", markerscale=0.6)
    return _image(figure)


def search_chart(points: Sequence[CurvePoint]) -> str:
    """Draw accuracy against generated tokens, for each search method. A point that was run has an interval's bar."""
    figure, axes = _axes("tokens generated for a problem", "accuracy")
    for curve in dict.fromkeys(point.curve for point in points):
        own = [point for point in points if point.curve == curve]
        colour, style = _BASELINES["majority"] if curve == MAJORITY else (None, "-")
        tokens, right = [point.generated for point in own], [point.right.mean() for point in own]
        (line,) = axes.plot(tokens, right, style, color=colour, marker="." if len(own) > 8 else "o", label=curve)
        for point in own:
            if point.scored is not None and (interval := point.accuracy.interval):
                axes.plot([point.generated] * 2, interval, color=line.get_color(), linewidth=1)
        if curve == MAJORITY:
            axes.plot(tokens[0], right[0], "s", color="#000000", label="one sample", zorder=3)
    return _log_image(figure, axes, "{x:,.0f}")


def _axes(x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _log_image(figure: Figure, axes: Axes, tick_format: str) -> str:
    """Return the image with a logarithmic x axis, and with the legend beside the plot."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(tick_format)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return _image(figure)


def _image(figure: Figure) -> str:
    stream = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "prmtrain"}):  # the same numbers then give the same file
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue()).decode()}"
