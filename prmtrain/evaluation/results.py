"""All the figures of one model on its inputs, and `performance.json` for one or several models."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from prmtrain.config.section import Section
from prmtrain.errors import InputError, suggest
from prmtrain.evaluation import labelled, votes
from prmtrain.evaluation.best_of_n import best_of_n_figures, group_pool, pool_size
from prmtrain.evaluation.figures import Bootstrap, Figure, Figures, Path, mean_of, nested
from prmtrain.evaluation.robustness import length_bias_figures
from prmtrain.evaluation.samples import MISSING, Samples, field_text
from prmtrain.types import THRESHOLD, Aggregate, Trace

PERFORMANCE_FORMAT_VERSION = 1
_MOST_GROUPS = 200


class Options(Section):
    """The arguments of `evaluate` that decide what is measured."""

    threshold: float = Field(default=THRESHOLD, ge=0, le=1)
    tune_on: str | None = None
    calibrate_on: str | None = None
    by: tuple[str, ...] = ()
    samples: PositiveInt | None = None
    aggregate: Aggregate | None = None
    perturb: NonNegativeInt = 50
    resamples: NonNegativeInt = 1000
    seed: NonNegativeInt = 0


@dataclass
class Input:
    samples: Samples
    counts: Counter[str]
    perturbations: Figures = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    """How one model's figures were made."""

    threshold: float
    threshold_tuned_on: str | None
    temperature: float | None
    temperature_fitted_on: str | None
    weighted_vote: Aggregate


@dataclass(frozen=True)
class Result:
    settings: Settings
    inputs: Mapping[str, Input]
    performance: dict[str, Figures]  # by input
    by_field: dict[str, dict[Path, Figures]]  # by input, then by field and value
    robustness: dict[str, Figures]


def measure(inputs: Mapping[str, Input], options: Options, aggregate: Aggregate) -> Result:
    tune, fit = options.tune_on, options.calibrate_on
    threshold = options.threshold if tune is None else labelled.tuned_threshold(inputs[tune].samples, tune)
    temperature = None if fit is None else labelled.fitted_temperature(inputs[fit].samples, fit)
    result = Result(Settings(threshold, tune, temperature, fit, aggregate), inputs, {}, {}, {})
    for name in options.by:
        if not any(name in each.samples.groups for each in inputs.values()):
            check_field(name, [trace for each in inputs.values() for trace in each.samples.traces])
    for place, (name, each) in enumerate(inputs.items()):
        samples, seed = each.samples, options.seed + place
        size = pool_size(samples, options.samples)
        result.performance[name] = _figures(samples, size, result.settings, options.resamples, seed)
        if not result.performance[name]:
            raise InputError(f"{name} allows no metric: {_lack(samples)}.")
        result.by_field[name] = {
            path: _figures(
                samples.select(keep), size and group_pool(samples, keep, size), result.settings, options.resamples, seed
            )
            for path, keep in _groups(samples, options.by)
        }
        result.robustness[name] = each.perturbations | (length_bias_figures(samples) if samples.has_scores else {})
        each.counts.update(_counts(samples, size))
    return result


def check_field(name: str, traces: Sequence[Trace]) -> None:
    if all(field_text(trace, name) == MISSING for trace in traces):
        advice = suggest(name, {key for trace in traces for key in trace.extra})
        raise InputError(
            f"--by {name}: no row has that field.{advice or ' In any format, the outcome is called `correct`.'}"
        )


def performance_json(results: Mapping[str, Result], options: Options) -> dict[str, Any]:
    """The first model's figures are at the top of each part; with several models, all are under `by_model`."""
    parts: dict[str, Figures] = {"performance": {}, "robustness": {}}
    first = next(iter(results.values()))
    placed = {(): first} | ({("by_model", name): each for name, each in results.items()} if len(results) > 1 else {})
    for prefix, result in placed.items():
        parts["performance"] |= _spread(prefix, result.performance, result.by_field)
        parts["robustness"] |= _spread(prefix, result.robustness, {})
    figures = {(part, *path): figure for part, own in parts.items() for path, figure in own.items()}
    return {
        "format_version": PERFORMANCE_FORMAT_VERSION,
        **nested((path, figure.value) for path, figure in figures.items()),
        "intervals": nested((path, ends) for path, figure in figures.items() if (ends := figure.interval)),
        "undefined": {".".join(path): figure.reason for path, figure in figures.items() if figure.value is None},
        "resamples": options.resamples,
        "seed": options.seed,
        "models": {name: _details(result) for name, result in results.items()},
        **_fover_lists([each.samples for each in first.inputs.values()]),
    }


def _figures(samples: Samples, size: int | None, settings: Settings, resamples: int, seed: int) -> Figures:
    bootstrap = Bootstrap(int(samples.problem.max()) + 1, resamples, seed)
    figures = labelled.label_figures(samples, bootstrap, threshold=settings.threshold, temperature=settings.temperature)
    if not size:
        return figures
    return figures | best_of_n_figures(samples, size, settings.weighted_vote, resamples, seed)


def _groups(samples: Samples, fields: Sequence[str]) -> Iterator[tuple[Path, NDArray[np.bool_]]]:
    for name in fields:
        values, ids = samples.groups.get(name, ([], samples.problem))
        if len(values) > _MOST_GROUPS:
            raise InputError(f"--by {name}: the field has {len(values):,} values; at most {_MOST_GROUPS} can be shown.")
        yield from (((name, value), ids == values.index(value)) for value in sorted(values))


def _lack(samples: Samples) -> str:
    if np.isnan(samples.labels).all():
        return "it has no step labels, and no problems with several samples that have `correct` or a `gold_answer`"
    return "its rows have labels but no `step_scores`. Give --model"


def _counts(samples: Samples, size: int | None) -> dict[str, int]:
    counts = {"problems": int(samples.problem.max()) + 1, "traces": len(samples.problem)}
    if steps := len(labelled.labelled_steps(samples)[0]):
        unsettled = counts["traces"] - len(labelled.first_error_ranges(samples)[2])
        counts |= {"labelled_steps": steps, "traces_with_no_known_first_error": unsettled}
        passed = np.logical_and.reduceat(samples.labels >= THRESHOLD, samples.starts)
        counts["wrong_solutions_with_no_wrong_step"] = int((passed & (samples.correct == 0)).sum())
    if size is not None:
        judged = ~np.isnan(samples.correct)
        problems = len(np.unique(samples.problem[judged]))
        counts |= {"samples_per_problem": size, "missing_samples": problems * size - int(judged.sum())}
        counts |= {"traces_without_outcome": int((~judged).sum())}
        counts |= {f"samples_without_{name}": int(np.isnan(own).sum()) for name, own in samples.ready.items()}
        if size > votes.EXACT_UP_TO:
            counts["random_orders_for_votes"] = votes.orders_per_problem(problems, size)
    return counts


def _spread(prefix: Path, by_input: Mapping[str, Figures], by_field: Mapping[str, Mapping[Path, Figures]]) -> Figures:
    several = len(by_input) > 1
    spread: dict[Path, Figure] = {(*prefix, *path): each for path, each in mean_of(by_input).items()}
    for name, figures in by_input.items():
        home = (*prefix, "by_input", name) if several else prefix
        spread |= {(*home, *path): figure for path, figure in figures.items()}
        for group, own in by_field.get(name, {}).items():
            spread |= {(*home, "by_field", *group, *path): figure for path, figure in own.items()}
    return spread


def _details(result: Result) -> dict[str, Any]:
    inputs = {
        name: {"counts": dict(+each.counts), "reliability": labelled.reliability(each.samples)}
        for name, each in result.inputs.items()
    }
    return {**asdict(result.settings), "inputs": inputs}


def _fover_lists(inputs: Sequence[Samples]) -> dict[str, Any]:
    """The values behind the two AUROCs, under FoVer's names."""
    steps, instances = (
        [np.concatenate([columns(samples)[at] for samples in inputs]) for at in (0, 1)]
        for columns in (labelled.labelled_steps, labelled.instances)
    )
    if not len(steps[0]):
        return {}
    return {
        "num_instances": len(instances[0]),
        "num_all_steps": len(steps[0]),
        "y_pred_step_level": steps[0].tolist(),
        "y_true_step_level": [label >= THRESHOLD for label in steps[1].tolist()],
        "y_pred_instance_level": instances[0].tolist(),
        "y_true_instance_level": instances[1].tolist(),
    }
