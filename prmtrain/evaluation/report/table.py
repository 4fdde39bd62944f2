"""The headline tables, which the terminal and the page share: a row for each model, input and `--by` group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from prmtrain.evaluation.estimates import Estimate, Estimates, Key, mean_of
from prmtrain.evaluation.results import ModelResult

_HEADLINES: dict[str, Key] = {
    "step AUROC": ("step_level", "auroc"),
    "solution AUROC": ("instance_level", "auroc"),
    "first-error F1": ("first_error", "f1"),
    "PRMScore": ("prmscore",),
    "ECE": ("calibration", "ece"),
    "ECE, tempered": ("calibration", "ece_with_temperature"),
    "Brier": ("calibration", "brier"),
}


@dataclass(frozen=True)
class TableRow:
    """One model on one input or group, with its estimates by column."""

    model: str
    data: str
    cells: dict[str, Estimate]
    size: int | None = None  # the N of best-of-N


@dataclass(frozen=True)
class EstimateTable:
    title: str
    rows: list[TableRow]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row.cells))


def headline_tables(results: Mapping[str, ModelResult]) -> list[EstimateTable]:
    """Return the table against step labels and that of best-of-N, each only if it has rows."""
    labels, samples = EstimateTable("Against step labels", []), EstimateTable("Best of all N samples", [])
    for model, result in results.items():
        named = {}
        for name, estimates in result.performance.items():
            named[name] = estimates
            named |= {f"{name}, {field} = {value}": own for (field, value), own in result.by_field[name].items()}
        if sum(("prmscore",) in estimates for estimates in result.performance.values()) > 1:
            named["mean"] = {key: each for key, each in mean_of(result.performance).items() if key[0] != "best_of_n"}
        for data, estimates in named.items():
            if cells := {column: estimates[key] for column, key in _HEADLINES.items() if key in estimates}:
                labels.rows.append(TableRow(model, data, cells))
            if by_method := curves(estimates):
                size = max(by_method["oracle"])
                samples.rows.append(TableRow(model, data, {name: own[size] for name, own in by_method.items()}, size))
    return [table for table in (labels, samples) if table.rows]


def curves(estimates: Estimates) -> dict[str, dict[int, Estimate]]:
    """Return the best-of-N estimates by the way of choosing, and then by N."""
    by_method: dict[str, dict[int, Estimate]] = {}
    for key, estimate in estimates.items():
        if key[0] == "best_of_n":
            by_method.setdefault(key[1], {})[int(key[2])] = estimate
    return by_method


def notes(results: Mapping[str, ModelResult]) -> list[str]:
    """Return the sentences under the tables, on the threshold, the temperature and any undefined estimate."""
    lines = []
    for model, result in results.items():
        settings, who = result.settings, f"{model}: " if len(results) > 1 else ""
        if any(("first_error", "f1") in estimates for estimates in result.performance.values()):
            tuned = settings.threshold_tuned_on
            origin = "not tuned" if tuned is None else f"tuned on {tuned}, whose F1 is therefore optimistic"
            lines.append(f"{who}The first-error threshold is {settings.threshold:.4g}, {origin}.")
        if settings.temperature is not None:
            lines.append(f"{who}A temperature of {settings.temperature:.4g} fits {settings.temperature_fitted_on}.")
        for name, estimates in result.performance.items():
            shown = {column: estimates[key] for column, key in _HEADLINES.items() if key in estimates}
            lines += [f"{who}{name} has no {column}: {e.reason}." for column, e in shown.items() if e.value is None]
    return lines


def as_text(results: Mapping[str, ModelResult]) -> str:
    """Return the headline tables and their notes, for the terminal."""
    blocks = []
    for table in headline_tables(results):
        with_size = table.rows[0].size is not None
        lines = [["model", "input", *["N"] * with_size, *table.columns]]
        for row in table.rows:
            estimates = [row.cells.get(column) for column in table.columns]
            lines.append([row.model, row.data, *[str(row.size)] * with_size, *map(_cell, estimates)])
        lines = [["".join(filter(str.isprintable, cell)) for cell in line[len(results) == 1 :]] for line in lines]
        blocks.append(f"{table.title}\n{aligned(lines)}")
    return "\n\n".join([*blocks, "\n".join(["In percent; ± is half of the 95% interval.", *notes(results)])])


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """Return lines of cells as text, with each column padded to one width."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(estimate: Estimate | None) -> str:
    if estimate is None or estimate.value is None:
        return "" if estimate is None else "n/a"
    ends = estimate.interval
    return f"{100 * estimate.value:.1f}" + ("" if ends is None else f" ±{50 * (ends[1] - ends[0]):.1f}")
