"""The end of a sweep: the ranked table, the plot and the best recipe."""

import csv
import json
from typing import Any

from prmtrain.config.load import RECIPE_FILE, read_yaml, write_yaml
from prmtrain.errors import InputError
from prmtrain.runtime.files import open_output
from prmtrain.sweep.definition import Sweep
from prmtrain.sweep.plot import plot_sweep
from prmtrain.sweep.study import Study, Trial

_STATES = ("complete", "pruned", "failed")


def write_report(sweep: Sweep, study: Study) -> str:
    folder, metric = study.folder, sweep.metric
    ranked = sorted(study.trials, key=lambda trial: (_STATES.index(trial.state), -metric.merit(trial.value or 0)))
    rows: list[list[Any]] = [["rank", "trial", "state", metric.name, *sweep.parameters, "error"]]
    for rank, trial in enumerate(ranked, 1):
        place = rank if trial.state == "complete" else None
        values = [
            value if isinstance(value, str | float) else json.dumps(value)
            for value in map(trial.parameters.__getitem__, sweep.parameters)
        ]
        rows.append([place, trial.number, trial.state, trial.value, *values, trial.error])
    with open_output(folder / "trials.csv") as stream:
        csv.writer(stream, lineterminator="\n").writerows(rows)
    if (best := ranked[0]).state != "complete":
        raise InputError(
            f"no trial finished.\n{_table(rows)}\nCorrect the recipe, or mend the cause and add --retry-failed."
        )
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
    cells = [["" if value is None else _cell(value) for value in row] for row in rows]
    if not any(row[-1] for row in cells[1:]):
        cells = [row[:-1] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)
