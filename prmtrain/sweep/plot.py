"""One picture of a sweep: each trial's curve, and the result against each parameter."""

import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from prmtrain.runtime.files import write_bytes
from prmtrain.sweep.definition import Sweep
from prmtrain.sweep.study import Trial

_COLOURS = {"best": "#d55e00", "complete": "#0072b2", "pruned": "#999999", "failed": "#000000"}
_COLUMNS = 3


def plot_sweep(sweep: Sweep, trials: Sequence[Trial], best: Trial, path: Path) -> None:
    varied = [key for key in sweep.parameters if len({json.dumps(trial.parameters[key]) for trial in trials}) > 1]
    panels = len(varied) + 1
    rows, columns = math.ceil(panels / _COLUMNS), min(panels, _COLUMNS)
    figure = Figure(figsize=(4.5 * columns, 3.6 * rows + 0.4), layout="constrained")
    groups = {name: [t for t in trials if ("best" if t is best else t.state) == name] for name in _COLOURS}
    curves = figure.add_subplot(rows, columns, 1, xlabel="measurement during training", ylabel=sweep.metric.name)
    curves.xaxis.set_major_locator(MaxNLocator(integer=True))
    for name, group in reversed(groups.items()):
        for trial in group:
            curves.plot(range(1, len(trial.history) + 1), trial.history, ".-", color=_COLOURS[name])
        if group:
            curves.plot([], [], "x" if name == "failed" else "o", color=_COLOURS[name], label=name)
    for place, key in enumerate(varied, 2):
        _against(figure.add_subplot(rows, columns, place, xlabel=key, ylabel=sweep.metric.name), key, groups)
    figure.legend(loc="outside upper center", ncols=len(groups), frameon=False, reverse=True)
    picture = io.BytesIO()
    figure.savefig(picture, dpi=130)
    write_bytes(path, picture.getvalue())


def _against(axes: Axes, key: str, groups: dict[str, list[Trial]]) -> None:
    values = [trial.parameters[key] for group in groups.values() for trial in group]
    numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)

    def position(value: Any) -> Any:
        return value if numeric else json.dumps(value, ensure_ascii=False).strip('"').replace("$", r"\$")[:30]

    if numeric and min(values) > 0 and max(values) >= 10 * min(values):
        axes.set_xscale("log")
    for name, group in reversed(groups.items()):
        places = [position(trial.parameters[key]) for trial in group]
        if name == "failed":  # they have no value, so they lie on the axis
            axes.plot(
                places, [0] * len(group), "kx", transform=axes.get_xaxis_transform(), clip_on=False, in_layout=False
            )
        else:
            axes.plot(places, [trial.value or 0 for trial in group], "o", color=_COLOURS[name])
