"""`prmtrain eval`: from inputs and models to the files of a report."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prmtrain.config.recipe import DataSection
from prmtrain.data import rejects
from prmtrain.data.formats.samples import require_steps
from prmtrain.data.labels import warn_of_mixed_zeros
from prmtrain.data.read import describe_counts, read_source
from prmtrain.data.sources import Listing
from prmtrain.errors import InputError
from prmtrain.evaluation.answers import Grader
from prmtrain.evaluation.results import Input, Options, Result, check_field, measure, performance_json
from prmtrain.evaluation.robustness import perturbation_figures
from prmtrain.evaluation.samples import Collector, collect
from prmtrain.files import open_output, write_json, write_row
from prmtrain.report.page import as_html
from prmtrain.types import Aggregate, Trace

if TYPE_CHECKING:
    from prmtrain.scoring import PRM

logger = logging.getLogger(__name__)

OWN_SCORES = "scores in the rows"


@dataclass(frozen=True)
class Job:
    inputs: Mapping[str, Listing]
    data: DataSection
    options: Options
    folder: Path
    aggregate: Aggregate | None
    perturbed: int  # solutions in each input


def evaluate(job: Job, models: Mapping[str, Callable[[], "PRM"]]) -> dict[str, Result] | None:
    """Every rank scores, one model at a time. The first alone measures, writes the files and gets the results."""
    main, results = os.environ.get("RANK", "0") == "0", {}
    with closing(Grader()) as grader:
        if not models and main:
            inputs = {name: _collect(job, *_read(job, name), grader) for name in job.inputs}
            results[OWN_SCORES] = measure(inputs, job.options, job.aggregate or "min")
        read = {name: _read_for_scoring(job, name) for name in job.inputs} if models else {}
        for field in job.options.by if models else ():
            check_field(field, [trace for traces, _ in read.values() for trace in traces])
        for model, load in models.items():
            prm, inputs = load(), {}
            for name, (traces, counts) in read.items():
                file = "scores.jsonl" if len(models) == len(read) == 1 else f"scores/{_safe(model)}/{_safe(name)}.jsonl"
                if scored := _score(job, prm, traces, counts.copy(), grader, job.folder / file if main else None):
                    inputs[name] = scored
            if main:
                results[model] = measure(inputs, job.options, job.aggregate or prm.aggregate)
            del prm
    if not main:
        return None
    for model, result in results.items():
        for name, each in result.inputs.items():
            logger.info("%s%s: %s.", name, f", by {model}" if models else "", describe_counts(each.counts))
    first = next(iter(results.values()))
    warn_of_mixed_zeros({name: 1 for each in first.inputs.values() for name, count in each.counts.items() if count})
    with open_output(job.folder / "report.html") as stream:
        stream.write(as_html(results))
    write_json(job.folder / "performance.json", performance_json(results, job.options))
    return results


def short_names(paths: Sequence[str], shorten: Callable[[str], str]) -> list[str]:
    """A short name for each, or all in full if two would be the same."""
    for names in ([*map(shorten, paths)], [*paths]):
        if len(set(map(_safe, names))) == len(names):
            return names
    raise InputError(f"{max(paths, key=paths.count)} is given twice.")


def _read(job: Job, name: str) -> tuple[Iterator[Trace], Counter[str]]:
    counts: Counter[str] = Counter()
    return read_source(job.inputs[name], counts, on_invalid=job.data.on_invalid, options=job.data.prm800k), counts


def _read_for_scoring(job: Job, name: str) -> tuple[list[Trace], Counter[str]]:
    stream, counts = _read(job, name)
    traces = list(stream)
    require_steps(traces, name)
    return traces, counts


def _score(
    job: Job, prm: "PRM", traces: list[Trace], counts: Counter[str], grader: Grader, file: Path | None
) -> Input | None:
    scored = prm.score_traces(traces, aggregate=job.aggregate, on_invalid=job.data.on_invalid, progress=True)
    counts["overlong_traces_skipped"] = len(traces) - len(scored)
    score, options = partial(prm.score_traces, on_invalid="skip"), job.options
    with rejects.unrecorded():
        kept = [each.trace for each in scored]
        moves = perturbation_figures(kept, score, job.perturbed, options.resamples, options.seed)
    if file is None:
        return None
    with open_output(file) as stream:
        for each in scored:
            write_row(stream, each.to_dict())
    rescored = (replace(each.trace, extra={**each.trace.extra, "step_scores": each.step_scores}) for each in scored)
    return replace(_collect(job, rescored, counts, grader), perturbations=moves)


def _collect(job: Job, traces: Iterable[Trace], counts: Counter[str], grader: Grader) -> Input:
    grader.counts = counts
    collector = Collector(grader, counts, fields=job.options.by, neutral=job.data.neutral or "positive")
    return Input(collect(traces, collector, counts, job.data.on_invalid), counts)


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("._") or "_"
