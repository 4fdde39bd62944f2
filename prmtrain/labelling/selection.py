"""Active learning: which scored samples are most worth labelling (Lightman et al., arXiv 2305.20050).

Ties go to the earlier row, so one input always gives one selection. Rows wait on disk; memory holds a few numbers each.
"""

import hashlib
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from prmtrain.data.ledger import Ledger
from prmtrain.data.store import JSON, Store
from prmtrain.errors import InputError
from prmtrain.evaluation.outcomes import outcome_of
from prmtrain.evaluation.samples import READY_SCORES, finite_number, step_scores_of
from prmtrain.evaluation.searches import RECORD
from prmtrain.types import AGGREGATES, THRESHOLD, Aggregate, Trace
from prmtrain.verify.answers import Grader

logger = logging.getLogger(__name__)

Strategy = Literal["convincing", "uncertain"]
_UNRANKED = ("cut_off", "too_long_to_score")  # flags of `prmtrain search`


@dataclass(frozen=True)
class Rule:
    """What to pick: `picks` samples from each problem or in all, and how they are ranked."""

    picks: int
    per_problem: bool
    strategy: Strategy = "convincing"
    wrong_share: float = 0.8
    aggregate: Aggregate | None = None


class _Sample(NamedTuple):
    row: int
    problem: int
    value: float  # higher is picked first
    wrong: bool


def select(traces: Iterable[Trace], rule: Rule, grader: Grader, ledger: Ledger) -> Iterator[dict[str, Any]]:
    """Yield the picked rows, each with the reason for it.

    A problem's rows are neighbours, so that `label rollouts` shares the rollouts from their common steps.
    """
    rows = Store(JSON)
    pools: dict[int, list[_Sample]] = defaultdict(list)
    for sample in _candidates(traces, rule, rows, grader, ledger):
        pools[sample.problem if rule.per_problem else 0].append(sample)
    if not pools:
        raise InputError("no sample is left to select from.")
    picked: list[tuple[_Sample, str]] = []
    for pool in pools.values():
        picked += _pick(pool, rule, len(picked), ledger)
    for sample, reason in sorted(picked, key=lambda pick: (pick[0].problem, -pick[0].value, pick[0].row)):
        ledger.count(f"picked_as_{reason}")
        yield rows[sample.row] | {"selection": {"reason": reason, "value": sample.value}}


def _pick(pool: list[_Sample], rule: Rule, before: int, ledger: Ledger) -> list[tuple[_Sample, str]]:
    """Return one pool's picks with their reasons. `before` is the number picked from earlier pools."""
    ranked = sorted(pool, key=lambda sample: -sample.value)
    size = min(rule.picks, len(ranked))
    ledger.count("picks_short_for_lack_of_samples", rule.picks - size)
    if rule.strategy == "uncertain":
        return [(sample, "uncertain") for sample in ranked[:size]]
    # Rounding the running total keeps the share over all problems, even with one pick from each.
    quota = math.floor(rule.wrong_share * (before + size) + 0.5) - math.floor(rule.wrong_share * before + 0.5)
    wrong = dict.fromkeys([sample for sample in ranked if sample.wrong][:quota], "convincing_wrong")
    ledger.count("wrong_answers_short_of_their_share", quota - len(wrong))
    rest = [(sample, "best_of_rest") for sample in ranked if sample not in wrong]
    return [*wrong.items(), *rest[: size - len(wrong)]]


def _candidates(
    traces: Iterable[Trace],
    rule: Rule,
    rows: Store[dict[str, Any]],
    grader: Grader,
    ledger: Ledger,
) -> Iterator[_Sample]:
    """Yield each distinct sample that can be labelled, and append its row to `rows`."""
    problems: dict[bytes, int] = {}
    seen: set[bytes] = set()
    measure: str | None = None  # settled by the first good row, since two kinds of score cannot be ranked together
    for trace in traces:
        if not any(step.strip() for step in trace.steps):
            ledger.drop("samples_without_text_dropped")
            continue
        # One that was cut off counts as wrong though its steps may all be right, so it would top the list.
        if isinstance(record := trace.extra.get(RECORD), dict) and record.get("flag") in _UNRANKED:
            ledger.drop(f"samples_{record['flag']}_dropped")
            continue
        problem = _digest(trace.problem.split())
        if (key := problem + _digest(trace.steps)) in seen:
            ledger.drop("repeated_samples_dropped")
            continue
        try:
            name, value = _value(trace, rule, measure)
            _, outcome = outcome_of(trace, grader, ledger)
            if math.isnan(outcome) and rule.strategy == "convincing":
                raise InputError(
                    "the sample has no outcome. Give it 'correct', or 'answer' and 'gold_answer', "
                    "or use --strategy uncertain"
                )
        except InputError as error:
            ledger.reject("invalid_traces_skipped", f"{trace.origin}: {error}.", trace.to_dict())
            continue
        if measure is None:
            logger.info("Ranking by %s.", measure := name)
        seen.add(key)
        ledger.count("candidates")
        rows.append((trace if math.isnan(outcome) else replace(trace, correct=bool(outcome))).to_dict())
        yield _Sample(len(seen) - 1, problems.setdefault(problem, len(problems)), value, outcome == 0)


def _value(trace: Trace, rule: Rule, measure: str | None) -> tuple[str, float]:
    """Return the name and the value of the trace's `measure`; with none given, of the first that it has."""
    values: dict[str, float] = {}
    scores = step_scores_of(trace.extra, len(trace.steps), "positive")
    if rule.strategy == "convincing" and rule.aggregate is None:
        values = {
            f"the field {name!r}": finite_number(trace.extra[name], name)
            for name in ("score", *READY_SCORES)
            if trace.extra.get(name) is not None
        }
    elif scores is None:
        raise InputError("the sample has no step scores; `prmtrain score` adds them")
    if scores is not None and rule.strategy == "uncertain":
        values["the least certain step"] = _uncertainty(scores)
    elif scores is not None:
        how = rule.aggregate or "min"
        values[f"the {how} of the step scores"] = AGGREGATES[how](scores)
    if not values:
        raise InputError("the sample has no score; `prmtrain score` adds one")
    if (name := measure or next(iter(values))) not in values:
        raise InputError(f"the samples before this one are ranked by {name}, which it lacks")
    return name, values[name]


def _uncertainty(scores: Sequence[float]) -> float:
    """Return the uncertainty of the least certain step: 1 at a score of 0.5, and 0 at 0 or 1.

    Steps after the first error are left out, since few PRMs were trained on any.
    """
    end = next((step for step, score in enumerate(scores) if score < THRESHOLD), len(scores))
    return max(2 * min(score, 1 - score) for score in scores[: end + 1])


def _digest(texts: Sequence[str]) -> bytes:
    return hashlib.blake2b(json.dumps(texts).encode(), digest_size=12).digest()
