"""The headline table: a row for each model and input, and for each group of a breakdown."""

from collections.abc import Mapping
from dataclasses import dataclass

from prmtrain.evaluation.figures import Figure, Figures, Path, mean_of
from prmtrain.evaluation.results import Result

_HEADLINES: dict[str, Path] = {
    "step AUROC": ("step_level", "auroc"),
    "solution AUROC": ("instance_level", "auroc"),
    "first-error F1": ("first_error", "f1"),
    "PRMScore": ("prmscore",),
    "ECE": ("calibration", "ece"),
    "ECE, tempered": ("calibration", "ece_with_temperature"),
    "Brier": ("calibration", "brier"),
}
_ABSENT = "n/a"


@dataclass(frozen=True)
class Row:
    model: str
    data: str
    cells: dict[str, Figure]
    size: int | None = None  # the N of best-of-N


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row.cells))


def headline_tables(results: Mapping[str, Result]) -> list[Table]:
    labels, samples = Table("Against step labels", []), Table("Best of all N samples", [])
    for model, result in results.items():
        named = {}
        for name, figures in result.performance.items():
            named[name] = figures
            named |= {f"{name}, {field} = {value}": own for (field, value), own in result.by_field[name].items()}
        if sum(("prmscore",) in figures for figures in result.performance.values()) > 1:
            named["mean"] = {path: each for path, each in mean_of(result.performance).items() if path[0] != "best_of_n"}
        for data, figures in named.items():
            if cells := {column: figures[path] for column, path in _HEADLINES.items() if path in figures}:
                labels.rows.append(Row(model, data, cells))
            if by_method := curves(figures):
                size = max(by_method["oracle"])
                samples.rows.append(Row(model, data, {name: own[size] for name, own in by_method.items()}, size))
    return [table for table in (labels, samples) if table.rows]


def curves(figures: Figures) -> dict[str, dict[int, Figure]]:
    by_method: dict[str, dict[int, Figure]] = {}
    for path, figure in figures.items():
        if path[0] == "best_of_n":
            by_method.setdefault(path[1], {})[int(path[2])] = figure
    return by_method


def notes(results: Mapping[str, Result]) -> list[str]:
    """What a reader must know of the threshold, the temperature and the undefined figures."""
    lines = []
    for model, result in results.items():
        settings, who = result.settings, f"{model}: " if len(results) > 1 else ""
        if any(("first_error", "f1") in figures for figures in result.performance.values()):
            tuned = settings.threshold_tuned_on
            origin = "not tuned" if tuned is None else f"tuned on {tuned}, whose F1 is therefore optimistic"
            lines.append(f"{who}The first-error threshold is {settings.threshold:.4g}, {origin}.")
        if settings.temperature is not None:
            lines.append(f"{who}A temperature of {settings.temperature:.4g} fits {settings.temperature_fitted_on}.")
        for name, figures in result.performance.items():
            undefined = [(c, figures[p]) for c, p in _HEADLINES.items() if p in figures and figures[p].value is None]
            lines += [f"{who}{name} has no {column}: {figure.reason}." for column, figure in undefined]
    return lines


def as_text(results: Mapping[str, Result]) -> str:
    blocks = []
    for table in headline_tables(results):
        with_size = table.rows[0].size is not None
        lines = [["model", "input", *["N"] * with_size, *table.columns]]
        for row in table.rows:
            figures = [row.cells.get(column) for column in table.columns]
            lines.append([row.model, row.data, *[str(row.size)] * with_size, *map(_cell, figures)])
        lines = [["".join(filter(str.isprintable, cell)) for cell in line[len(results) == 1 :]] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        blocks.append("\n".join([table.title, *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)]))
    return "\n\n".join([*blocks, "\n".join(["In percent; ± is half of the 95% interval.", *notes(results)])])


def _cell(figure: Figure | None) -> str:
    if figure is None or figure.value is None:
        return "" if figure is None else _ABSENT
    ends = figure.interval
    return f"{100 * figure.value:.1f}" + ("" if ends is None else f" ±{50 * (ends[1] - ends[0]):.1f}")
