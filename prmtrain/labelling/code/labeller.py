"""HGS-PRM's labels: a reference line is correct, a mutant that passes the tests is neutral, one that fails is wrong."""

import platform
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from prmtrain.data.programs import Problem, program_id, read_problem
from prmtrain.data.rows import Row
from prmtrain.labelling.code.mutations import Mutant, mutants
from prmtrain.labelling.runner import Item, Labeller, Result
from prmtrain.types import Label, Trace
from prmtrain.verify.execute import Outcome, run_tests

_MUTANT_LABELS: dict[str, Label] = {"passed": "neutral", "failed": False}
_CORRECT = {"passed": True, "failed": False}
_UNKNOWN = {
    "time-out": "out_of_time",
    "memory": "out_of_memory",
    "output": "over_output_limit",
    "import": "unable_to_import",
    "crash": "crashed",
}
# Endless loops are most of the cost, so a mutant gets this many times the original's time, and at least a second.
_PATIENCE = 10


def code_item(row: Row) -> Item:
    return Item(program_id(row), read_problem(row.fields), row.origin)


@dataclass(frozen=True)
class Code(Labeller):
    mutants: int = 20
    test_time_limit: float = 10.0
    memory_limit: int = 1024

    def describe(self) -> dict[str, Any]:
        meaning = (
            "true: a line of a solution that passes its tests; neutral: a mutated line with which it still passes; "
            "false: one with which it fails"
        )
        return {"method": "code", "meaning": meaning, "python": platform.python_version()}

    def label(self, item: Item, seed: int) -> Iterator[Result]:
        problem: Problem = item.data
        counts = Counter(blank_lines_left_out=problem.blank_lines)
        yield Result([Trace(problem.text, problem.steps)], dict(counts))
        original = self._run(problem, problem.steps, self.test_time_limit)
        traces = [_trace(problem, problem.steps, [original.status == "passed" or None] * len(problem.steps), original)]
        if original.status != "passed":
            counts[f"solutions_{_UNKNOWN.get(original.status, 'failing_their_tests')}"] += 1
            yield Result(traces, counts)
            return
        lines = [*problem.given, *problem.steps]
        drawn = list(islice(mutants(lines, len(problem.given), random.Random(seed)), self.mutants))
        counts["solutions_with_nothing_to_mutate"] += not drawn
        seconds = min(self.test_time_limit, max(1.0, _PATIENCE * original.seconds))
        for done, mutant in enumerate(sorted(drawn, key=lambda mutant: mutant.line)):
            yield Result(list(traces), {**counts, "mutants_not_run": len(drawn) - done})
            trace, status = self._try(problem, mutant, seconds)
            traces.append(trace)
            counts[f"mutants_{_UNKNOWN.get(status, status)}"] += 1
        yield Result(traces, counts)

    def _try(self, problem: Problem, mutant: Mutant, seconds: float) -> tuple[Trace, str]:
        """The earlier lines stay unlabelled: the original's trace has them, and each should count once."""
        at = mutant.line - len(problem.given)
        steps = [*problem.steps[:at], mutant.text]
        outcome = self._run(problem, [*steps, *problem.steps[at + 1 :]], seconds)
        labels = [*[None] * at, _MUTANT_LABELS.get(outcome.status)]
        mutation = {"kind": mutant.kind, "from": mutant.before, "to": mutant.after}
        return _trace(problem, steps, labels, outcome, mutation=mutation), outcome.status

    def _run(self, problem: Problem, steps: Sequence[str], seconds: float) -> Outcome:
        program = "\n".join([*problem.given, *steps])
        return run_tests(problem.imports, program, problem.tests, seconds=seconds, megabytes=self.memory_limit)


def _trace(problem: Problem, steps: Sequence[str], labels: Sequence[Label], outcome: Outcome, **record: Any) -> Trace:
    record |= {"tests": outcome.status} | ({"error": outcome.error} if outcome.error else {})
    return Trace(problem.text, steps, labels, correct=_CORRECT.get(outcome.status), extra={"labelling": record})
