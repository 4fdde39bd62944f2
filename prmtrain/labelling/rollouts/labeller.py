"""Rollouts from every step (Math-Shepherd), or from those that a binary search for the first error visits (OmegaPRM).

The rollouts from a step depend on the seed, the problem and the steps so far. So solutions have the same rollouts from
the steps that they share, and so have both searches.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from prmtrain.data.problems import Problem
from prmtrain.errors import InputError, brief
from prmtrain.labelling.rollouts.estimates import Estimate, labels_of, next_step
from prmtrain.labelling.runner import Item, Labeller, Result
from prmtrain.labelling.runner.contract import RECORD
from prmtrain.policy import Completion, Policy, PolicySettings, Prompt
from prmtrain.runtime.digests import digest
from prmtrain.types import Trace
from prmtrain.verify.answers import Grader
from prmtrain.verify.outcomes import final_answer, is_right, stated_answer

logger = logging.getLogger(__name__)

_MEANINGS = {
    "hard": "true: the policy reached the gold answer from this step; false: no rollout from it did",
    "binary": "true: the policy reached the gold answer from this step or a later one; false: no rollout from it did",
    "soft": "the share of the policy's rollouts from this step that reached the gold answer",
}


@dataclass(frozen=True)
class Rollouts(Labeller):
    policy: PolicySettings
    rollouts: int = 8
    labels: Literal["hard", "soft"] = "hard"
    search: Literal["all", "binary"] = "all"
    samples: int = 4
    separator: str = "\n\n"
    seed: int = field(default=0, compare=False)  # the run's, which the runner records

    def describe(self) -> dict[str, Any]:
        kind = "binary" if (self.labels, self.search) == ("hard", "binary") else self.labels
        return {"method": "rollouts", "meaning": _MEANINGS[kind]}

    def start(self) -> None:
        _ = self._policy

    @cached_property
    def _policy(self) -> Policy:
        return self.policy.load()

    @cached_property
    def _grader(self) -> Grader:
        return Grader()

    def label(self, item: Item, seed: int) -> Iterator[Result]:
        counts: Counter[str] = Counter()
        traces: list[Trace] = self._solve(item, seed, counts) if isinstance(item.data, Problem) else item.data
        counts["traces_with_labels_replaced"] = sum(map(_is_labelled, traces))
        known: dict[str, Estimate] = {}  # by prefix
        yield self._result(traces, known, counts)
        traces = [self._graded(trace, counts) for trace in traces]
        while prefixes := self._wanted(traces, known):
            problem, gold = traces[0].problem, str(traces[0].gold_answer)
            seeds = (int(digest([self.seed, problem, prefix]), 16) for prefix in prefixes)
            prompts = [Prompt(problem, prefix, self.rollouts, own) for prefix, own in zip(prefixes, seeds, strict=True)]
            for prefix, completions in zip(prefixes, self._sample(prompts, counts), strict=True):
                known[prefix] = self._estimate(prefix, completions, gold, counts)
            yield self._result(traces, known, counts)
        counts["traces_with_no_right_rollout"] = sum(
            not any(estimate and estimate.right for estimate in self._estimates(trace, known)) for trace in traces
        )
        yield self._result(traces, known, counts)

    def _solve(self, item: Item, seed: int, counts: Counter[str]) -> list[Trace]:
        problem: Problem = item.data
        traces = []
        for place, completion in enumerate(self._policy.sample([Prompt(problem.text, "", self.samples, seed)])[0]):
            counts["tokens_generated"] += completion.tokens
            steps = [step for step in completion.text.split(self.separator) if step.strip()]
            if completion.finish == "length" or not steps:
                counts["solutions_dropped_as_cut_off" if steps else "solutions_dropped_as_empty"] += 1
                continue
            gold, answer = problem.gold_answer, final_answer(completion.text, problem.gold_answer)
            known: dict[str, Any] = {"answer": answer, "gold_answer": gold, "correct": None if answer else False}
            traces.append(Trace(problem.text, steps, id=f"{item.id}/{place}", extra=problem.extra, **known))
        return traces

    def _graded(self, trace: Trace, counts: Counter[str]) -> Trace:
        """With its outcome, if it is finished."""
        gold = str(trace.gold_answer)
        if trace.correct is not None or (answer := trace.answer or stated_answer(trace.steps[-1], gold)) is None:
            return trace
        correct = is_right(answer, gold, self._grader)
        counts["solutions_not_graded_in_time"] += correct is None
        return replace(trace, answer=answer, correct=correct)

    def _prefix(self, trace: Trace, step: int) -> str:
        """After the last step the separator is left out, so that the policy may also end there."""
        text = self.separator.join(each.removesuffix(self.separator) for each in trace.steps[: step + 1])
        return text if step == len(trace.steps) - 1 else text + self.separator

    def _estimates(self, trace: Trace, known: dict[str, Estimate]) -> list[Estimate | None]:
        estimates = [known.get(self._prefix(trace, step)) for step in range(len(trace.steps))]
        if trace.correct is not None:  # a finished solution is its own last rollout
            estimates[-1] = Estimate(int(trace.correct), int(not trace.correct))
        return estimates

    def _wanted(self, traces: Sequence[Trace], known: dict[str, Estimate]) -> list[str]:
        """The prefixes of the next round: one for each search, or those of enough solutions to keep the policy busy."""
        wanted: dict[str, None] = {}
        for trace in traces:
            estimates = self._estimates(trace, known)
            untried = [step for step, estimate in enumerate(estimates) if estimate is None]
            steps = [next_step(estimates)] if self.search == "binary" else untried
            wanted |= dict.fromkeys(self._prefix(trace, step) for step in steps if step is not None)
            # Searches learn from each other, so their rounds must not depend on the concurrency.
            if self.search == "all" and len(wanted) * self.rollouts >= 4 * self.policy.concurrency:
                break
        return list(wanted)

    def _sample(self, prompts: list[Prompt], counts: Counter[str]) -> list[list[Completion]]:
        try:
            return self._policy.sample(prompts)
        except InputError as error:  # one prefix is too long, and the others may not be
            if len(prompts) > 1:
                return [self._sample([prompt], counts)[0] for prompt in prompts]
            if not counts["prefixes_too_long_for_the_policy"]:
                logger.warning("No rollouts from a step of %s: %s", brief(prompts[0].problem), error)
            counts["prefixes_too_long_for_the_policy"] += 1
            return [[]]

    def _estimate(self, prefix: str, completions: Sequence[Completion], gold: str, counts: Counter[str]) -> Estimate:
        verdicts: list[bool | None] = []
        for completion in completions:
            counts.update(rollouts=1, tokens_generated=completion.tokens)
            if completion.finish == "length":
                counts["rollouts_cut_off"] += 1
                verdicts.append(None)
                continue
            answer = final_answer(prefix + completion.text, gold)
            verdicts.append(is_right(answer, gold, self._grader))
            counts.update(rollouts_without_answer=answer is None, rollouts_not_graded_in_time=verdicts[-1] is None)
        return Estimate(verdicts.count(True), verdicts.count(False), verdicts.count(None))

    def _result(self, traces: Sequence[Trace], known: dict[str, Estimate], counts: Counter[str]) -> Result:
        labelled = []
        for trace in traces:
            estimates = self._estimates(trace, known)
            record: dict[str, Any] = {
                name: [estimate and getattr(estimate, name) for estimate in estimates]
                for name in ("right", "wrong", "undecided")
            }
            if _is_labelled(trace):
                record["input_labels"] = list(trace.labels)
            labels = labels_of(estimates, soft=self.labels == "soft", binary=self.search == "binary")
            labelled.append(replace(trace, labels=labels, extra={**trace.extra, RECORD: record}))
        return Result(labelled, +counts)


def _is_labelled(trace: Trace) -> bool:
    return any(label is not None for label in trace.labels)
