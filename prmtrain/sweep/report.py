"""What a finished sweep writes: the ranked table, the plot and the best recipe."""

import csv
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from prmtrain.config.load import RECIPE_FILE, read_yaml, write_yaml
from prmtrain.errors import InputError
from prmtrain.runtime.files import open_output, write_bytes
from prmtrain.sweep.definition import Sweep
from prmtrain.sweep.study import Study, Trial

_STATES = ("complete", "pruned", "failed")
_COLOURS = {"best": "#d55e00", "complete": "#0072b2", "pruned": "#999999", "failed": "#000000"}
_COLUMNS = 3


def write_report(sweep: Sweep, study: Study) -> str:
    """Write `trials.csv`, `sweep.png` and `best.yaml`, and return the table as text."""
    folder, metric = study.folder, sweep.metric
    ranked = sorted(study.trials, key=lambda trial: (_STATES.index(trial.state), -metric.signed(trial.value or 0)))
    rows: list[list[Any]] = [["rank", "trial", "state", metric.name, *sweep.parameters, "error"]]
    for rank, trial in enumerate(ranked, 1):
        place = rank if trial.state == "complete" else None
        chosen = (trial.parameters[key] for key in sweep.parameters)
        values = [value if isinstance(value, str | float) else json.dumps(value) for value in chosen]
        rows.append([place, trial.number, trial.state, trial.value, *values, trial.error])
    with open_output(folder / "trials.csv") as stream:
        csv.writer(stream, lineterminator="\n").writerows(rows)
    if (best := ranked[0]).state != "complete":
        advice = "Correct the recipe, or mend the cause and add --retry-failed."
        raise InputError(f"no trial finished.\n{_table(rows)}\n{advice}")
    plot_sweep(sweep, study.trials, best, folder / "sweep.png")

    recipe = read_yaml(folder / best.name / RECIPE_FILE)
    recipe["train"] |= {"output_dir": str(folder / "best"), "resume": False}
    write_yaml(folder / "best.yaml", recipe, f"# The recipe of {best.name}, with {metric.name} {best.value}.\n")
    return (
        f"{_table(rows)}\n\nThe best model is in {folder / best.name}, and the plot in {folder / 'sweep.png'}.\n"
        f"To train it again: prmtrain train {folder / 'best.yaml'}"
    )


def describe_parameters(trial: Trial) -> str:
    return " ".join(f"{key}={_cell(value)}" for key, value in trial.parameters.items())


def _table(rows: list[list[Any]]) -> str:
    """Return the rows as aligned text, without the last column if no trial has an error."""
    cells = [["" if value is None else _cell(value) for value in row] for row in rows]
    if not any(row[-1] for row in cells[1:]):
        cells = [row[:-1] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def plot_sweep(sweep: Sweep, trials: Sequence[Trial], best: Trial, path: Path) -> None:
    """Write one picture, of each trial's curve and of the result against each parameter that varies."""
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
    """Plot each trial's result against its value of one parameter."""
    values = [trial.parameters[key] for group in groups.values() for trial in group]
    numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)

    def position(value: Any) -> Any:
        return value if numeric else json.dumps(value, ensure_ascii=False).strip('"').replace("$", r"\$")[:30]

    if numeric and min(values) > 0 and max(values) >= 10 * min(values):
        axes.set_xscale("log")
    for name, group in reversed(groups.items()):
        places = [position(trial.parameters[key]) for trial in group]
        if name == "failed":  # they have no value, so they lie on the axis
            on_axis = axes.get_xaxis_transform()
            axes.plot(places, [0] * len(group), "kx", transform=on_axis, clip_on=False, in_layout=False)
        else:
            axes.plot(places, [trial.value or 0 for trial in group], "o", color=_COLOURS[name])
