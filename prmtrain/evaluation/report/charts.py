"""The reports' charts, as SVG images."""

import base64
import io
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Picture
from matplotlib.ticker import FuncFormatter, PercentFormatter

from prmtrain.evaluation.figures import Figure
from prmtrain.evaluation.searches import MAJORITY, Point

_BASELINES = {"oracle": ("#000000", ":"), "majority": ("#777777", "--"), "weighted": ("#777777", "-.")}


def best_of_n_chart(curves: Mapping[str, Mapping[int, Figure]]) -> str:
    picture, axes = _axes("N, the samples to choose from", "accuracy")
    for name, curve in curves.items():
        if points := {n: figure.value for n, figure in curve.items() if figure.value is not None}:
            colour, style = _BASELINES.get(name, (None, "-"))
            axes.plot([*points], [*points.values()], style, color=colour, marker="." * (len(points) <= 16), label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda n, _: f"{n:g}"))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return _image(picture)


def reliability_chart(bins: Sequence[Mapping[str, float]]) -> str:
    picture, axes = _axes("mean score of the steps in a bin", "share of them that are correct")
    scores, correct, steps = ([each[key] for each in bins] for key in ("score", "correct", "steps"))
    axes.plot([0, 1], [0, 1], ":", color="#000000", label="calibrated")
    axes.plot(scores, correct, color="#0072b2")
    axes.scatter(
        scores, correct, [15 + 250 * n / max(steps) for n in steps], "#0072b2", label="a bin, sized by its steps"
    )
    axes.legend(frameon=False, loc="upper left", markerscale=0.6)
    return _image(picture)


def search_chart(points: Sequence[Point]) -> str:
    """A method that was run has a bar for its interval."""
    picture, axes = _axes("tokens generated for a problem", "accuracy")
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
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda n, _: f"{n:,.0f}"))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return _image(picture)


def _axes(x: str, y: str) -> tuple[Picture, Axes]:
    picture = Picture(figsize=(5.6, 3.6), layout="constrained")
    axes = picture.add_subplot(xlabel=x, ylabel=y)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return picture, axes


def _image(picture: Picture) -> str:
    stream = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "prmtrain"}):  # the same figures give the same file
        picture.savefig(stream, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue()).decode()}"
