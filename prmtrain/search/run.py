"""Running a search over many problems. Results are kept as they finish, so that a killed run continues."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError
from prmtrain.policy import PolicySettings
from prmtrain.runtime.digests import as_json, digest, item_seeds
from prmtrain.runtime.jobs import Outcome, Progress, progress_beside
from prmtrain.search.batch import Search, advance
from prmtrain.search.methods import Method
from prmtrain.search.problems import AnswerChecker, SearchProblem
from prmtrain.search.results import result_row
from prmtrain.types import Aggregate

if TYPE_CHECKING:
    from prmtrain.scoring.cached import CachedScorer

logger = logging.getLogger(__name__)

LoadScorer = Callable[[], "CachedScorer | None"]


@dataclass(frozen=True)
class SearchSettings:
    """All that decides the results. It is stored in the progress file, and must not change when a run continues."""

    methods: Sequence[Method]
    policy: PolicySettings
    model: Mapping[str, Any] | None  # what identifies the PRM, if there is one
    aggregate: Aggregate | None
    seed: int
    checker: AnswerChecker


@contextmanager
def searching(
    problems: Sequence[SearchProblem],
    settings: SearchSettings,
    load_scorer: LoadScorer,
    ledger: Ledger,
    output: str | None,
) -> Iterator[Iterator[list[dict[str, Any]]]]:
    """Yield an iterator over each problem's result rows, one for each method, in input order.

    For a file as `output`, all the work is done first, so that no temporary output lies about meanwhile. For a stream,
    results come as they are ready. The progress file is deleted when the block succeeds.
    """
    header = json.loads(as_json(settings))
    header["judge"] = header.pop("checker")  # its name in progress files
    header |= {"method": ",".join(method.name for method in settings.methods), "input": digest(problems)}
    with (
        progress_beside(output, header, len(problems) * len(settings.methods)) as (progress, path),
        closing(settings.checker.grader),
    ):
        work = _search(problems, settings, load_scorer, progress, ledger.on_invalid)
        if path is not None:
            for _ in work:
                pass
        yield _in_order(problems, len(settings.methods), work, progress, ledger)


def _search(
    problems: Sequence[SearchProblem],
    settings: SearchSettings,
    load_scorer: LoadScorer,
    progress: Progress,
    on_invalid: str,
) -> Iterator[None]:
    """Run the searches that `progress` lacks, and pause after adding each to it.

    A problem's methods share its seed, and so their samples, which makes them comparable.
    """
    total = len(problems) * len(settings.methods)
    if progress:
        logger.info("Continuing: %d of %d searches are finished.", len(progress), total)
    shared = {name: json.loads(as_json(getattr(settings, name))) for name in ("policy", "model", "aggregate", "seed")}
    seeds = item_seeds([digest(problem.question) for problem in problems], settings.seed)
    pairs = enumerate(product(zip(problems, seeds, strict=True), settings.methods))
    searches = (
        Search(index, problem, method, seed) for index, ((problem, seed), method) in pairs if index not in progress
    )
    scorer, policy = load_scorer(), settings.policy.load()
    counts = settings.checker.grader.counts
    with tqdm(desc="Searching", total=total, initial=len(progress), unit="search", mininterval=1) as bar:
        for search in advance(searches, policy, scorer, settings.policy.concurrency, settings.aggregate):
            if search.refusal is None:
                counts.clear()
                rows = [result_row(search, settings.checker, shared)]
                del counts["answers_graded"]
                progress.add(Outcome(search.index, rows=rows, counts=dict(counts)))
            elif on_invalid == "error":
                raise InputError(_refusal(search.problem, search.refusal))
            else:
                progress.add(Outcome(search.index, "invalid", search.refusal))
            bar.update()
            yield


def _in_order(
    problems: Sequence[SearchProblem], methods: int, work: Iterator[None], progress: Progress, ledger: Ledger
) -> Iterator[list[dict[str, Any]]]:
    """Yield each problem's rows, advancing `work` until they are ready. Reject those that the policy cannot read."""
    for at, problem in enumerate(problems):
        indices = range(at * methods, (at + 1) * methods)
        while not all(index in progress for index in indices):
            next(work)
        outcomes = [progress[index] for index in indices]
        if refusal := next((outcome.reason for outcome in outcomes if outcome.status != "done"), None):
            row = {"id": problem.id, "problem": problem.text}
            ledger.reject("problems_too_long_skipped", _refusal(problem, refusal), row)
            continue
        for outcome in outcomes:
            ledger.counts.update(outcome.counts)
        ledger.count("problems")
        yield [outcome.rows[0] for outcome in outcomes]
    next(work, None)  # closes the progress bar


def _refusal(problem: SearchProblem, reason: str) -> str:
    return f"{problem.origin}: {reason.removesuffix('.')}."
