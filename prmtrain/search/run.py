"""From problems to results, which are kept as they finish, so that a killed run continues."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError
from prmtrain.policy import PolicySettings
from prmtrain.runtime.digests import as_json, digest, item_seeds
from prmtrain.runtime.jobs import Outcome, Progress, progress_beside
from prmtrain.search.batch import Job, Scorer, advance
from prmtrain.search.methods import Method
from prmtrain.search.problems import Judge, Problem
from prmtrain.search.results import result_row
from prmtrain.types import Aggregate

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that decides the results. `model` tells the PRM from any other, and is None if there is none."""

    methods: Sequence[Method]
    policy: PolicySettings
    model: Mapping[str, Any] | None
    aggregate: Aggregate | None
    seed: int
    judge: Judge


@contextmanager
def searching(
    problems: Sequence[Problem],
    plan: Plan,
    load_scorer: Callable[[], Scorer | None],
    ledger: Ledger,
    *,
    output: str | None,
) -> Iterator[Iterator[list[dict[str, Any]]]]:
    """Gives each problem's results, one for each method, in input order. What is kept goes when the block succeeds."""
    settings = json.loads(as_json(plan))
    run = settings | {"method": ",".join(method.name for method in plan.methods), "input": digest(problems)}
    how = {name: settings[name] for name in ("policy", "model", "aggregate", "seed")}
    with (
        progress_beside(output, run, len(problems) * len(plan.methods)) as (progress, path),
        closing(plan.judge.grader),
    ):
        results = _in_order(
            problems, plan, _search(problems, plan, how, load_scorer, progress, ledger.on_invalid), progress
        )
        if path is not None:  # no draft of an output lies about while the work goes on
            for _ in results:
                pass
            results = _in_order(problems, plan, iter(()), progress)
        yield _accepted(results, ledger)


def _search(
    problems: Sequence[Problem],
    plan: Plan,
    how: Mapping[str, Any],
    load_scorer: Callable[[], Scorer | None],
    progress: Progress,
    on_invalid: str,
) -> Iterator[None]:
    """Do what `progress` lacks, and pause after each result. A problem's methods share its seed, and so its samples."""
    total = len(problems) * len(plan.methods)
    if progress:
        logger.info("Continuing: %d of %d searches are finished.", len(progress), total)
    seeds = item_seeds([digest(problem.question) for problem in problems], plan.seed)
    work = ((problem, method, seed) for problem, seed in zip(problems, seeds, strict=True) for method in plan.methods)
    jobs = (Job(index, *each) for index, each in enumerate(work) if index not in progress)
    scorer, policy, counts = load_scorer(), plan.policy.load(), plan.judge.grader.counts
    with tqdm(desc="Searching", total=total, initial=len(progress), unit="search", mininterval=1) as bar:
        for job in advance(jobs, policy, scorer, width=plan.policy.concurrency, aggregate=plan.aggregate):
            if job.refusal is None:
                counts.clear()
                rows = [result_row(job, plan.judge, how)]
                del counts["answers_graded"]
                progress.add(Outcome(job.index, rows=rows, counts=dict(counts)))
            elif on_invalid == "error":
                raise InputError(_refusal(job.problem, job.refusal))
            else:
                progress.add(Outcome(job.index, "invalid", job.refusal))
            bar.update()
            yield


def _in_order(
    problems: Sequence[Problem], plan: Plan, work: Iterator[None], progress: Progress
) -> Iterator[tuple[Problem, list[Outcome]]]:
    for at, problem in enumerate(problems):
        indices = range(at * len(plan.methods), (at + 1) * len(plan.methods))
        while not all(index in progress for index in indices):
            next(work)
        yield problem, [progress[index] for index in indices]
    next(work, None)


def _accepted(results: Iterator[tuple[Problem, list[Outcome]]], ledger: Ledger) -> Iterator[list[dict[str, Any]]]:
    for problem, outcomes in results:
        if refusal := next((outcome.reason for outcome in outcomes if outcome.status != "done"), None):
            row = {"id": problem.id, "problem": problem.text}
            ledger.reject("problems_too_long_skipped", _refusal(problem, refusal), row)
            continue
        for outcome in outcomes:
            ledger.counts.update(outcome.counts)
        ledger.count("problems")
        yield [outcome.rows[0] for outcome in outcomes]


def _refusal(problem: Problem, reason: str) -> str:
    return f"{problem.origin}: {reason.removesuffix('.')}."
