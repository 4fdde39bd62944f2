"""`prmtrain label code`, as in HGS-PRM: a reference line is correct, and a mutant neutral or wrong by its tests."""

import platform
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from prmtrain.data.programs import FIELDS, Problem, program_id, read_problem
from prmtrain.data.rows import Row
from prmtrain.labelling.base import RECORD, Item, Labelled, Labeller, setting
from prmtrain.labelling.code.mutations import Mutant, mutants
from prmtrain.labelling.rows import Inputs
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


@dataclass(frozen=True)
class Code(Labeller):
    """Label lines of Python by mutating MBPP or HumanEval solutions and running their tests. This executes the rows.

    INPUT holds MBPP or HumanEval rows. A mutant gets ten times its original's CPU time, and at least a second.
    """

    name = "code"
    fields = FIELDS

    mutants: int = setting(20, "the most for one solution", least=0)
    test_time_limit: float = setting(10.0, "the most CPU time for one run of the tests", metavar="SECONDS")
    memory_limit: int = setting(1024, "for one run of the tests", least=64, metavar="MIB")

    def _items(self, inputs: Inputs) -> Iterator[Item]:
        for source in inputs.sources:
            yield from inputs.rows(source, _item, self.fields)

    def describe(self) -> dict[str, Any]:
        meaning = (
            "true: a line of a solution that passes its tests; neutral: a mutated line with which it still passes; "
            "false: one with which it fails"
        )
        return {"meaning": meaning, "python": platform.python_version()}

    def label(self, problem: Problem, seed: int) -> Iterator[Labelled]:
        counts = Counter(blank_lines_left_out=problem.blank_lines)
        yield Labelled([Trace(problem.text, problem.steps)], dict(counts))
        original = self._run(problem, problem.steps, self.test_time_limit)
        traces = [_trace(problem, problem.steps, [original.status == "passed" or None] * len(problem.steps), original)]
        if original.status != "passed":
            counts[f"solutions_{_UNKNOWN.get(original.status, 'failing_their_tests')}"] += 1
            yield Labelled(traces, counts)
            return
        lines = [*problem.given, *problem.steps]
        drawn = list(islice(mutants(lines, len(problem.given), random.Random(seed)), self.mutants))
        counts["solutions_with_nothing_to_mutate"] += not drawn
        seconds = min(self.test_time_limit, max(1.0, _PATIENCE * original.seconds))
        for done, mutant in enumerate(sorted(drawn, key=lambda mutant: mutant.line)):
            yield Labelled(list(traces), {**counts, "mutants_not_run": len(drawn) - done})
            trace, status = self._try(problem, mutant, seconds)
            traces.append(trace)
            counts[f"mutants_{_UNKNOWN.get(status, status)}"] += 1
        yield Labelled(traces, counts)

    def _try(self, problem: Problem, mutant: Mutant, seconds: float) -> tuple[Trace, str]:
        """Run a mutant, and return its trace, which ends at the changed line, and the status of its tests.

        The earlier lines stay unlabelled: the original's trace has them, and each should count once.
        """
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
    return Trace(problem.text, steps, labels, correct=_CORRECT.get(outcome.status), extra={RECORD: record})


def _item(row: Row) -> Item:
    return Item(program_id(row), read_problem(row.fields), row.origin)
