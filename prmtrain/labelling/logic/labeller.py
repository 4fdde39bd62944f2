"""`prmtrain label logic`: proofs that are given, generated, or sampled from a policy."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

from prmtrain.data.formats.base import answer_text, get
from prmtrain.data.problems import row_id
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.labelling.logic import sampling
from prmtrain.labelling.logic.formulas import read_formula
from prmtrain.labelling.logic.generate import generate
from prmtrain.labelling.logic.problems import ANSWERS, Problem, read_problem, write_problem
from prmtrain.labelling.logic.proofs import Proof, parts_of, stated_answer
from prmtrain.labelling.runner import Item, Labeller, Result
from prmtrain.labelling.smt import Prover
from prmtrain.labelling.stepwise import other_fields, row_trace
from prmtrain.labelling.verdicts import joined, labelled
from prmtrain.policy import Policy, PolicySettings, Prompt
from prmtrain.types import Trace

_GOLD_FIELDS = ("gold_answer", "proof_label", "world_assump_label")
_NO_PROOF = "(to be sampled)"


def read_item(row: Row, *, sampled: bool) -> Item:
    """The item's data is the row as a trace. A row whose proof will be `sampled` needs no steps."""
    fields = row.fields
    if fields.get("problem") is None and "hypothesis_formula" in fields:
        text = write_problem(get(fields, "hypothesis_formula", str), get(fields, "facts_formula", str))
    else:
        text = get(fields, "problem", str)
    read_problem(text)
    trace = Trace(text, [_NO_PROOF], extra=other_fields(row)) if sampled else row_trace(row, text)
    if trace is None:
        raise InputError("the row has neither 'solution_steps' nor 'steps'. To sample proofs, give --policy")
    return Item(row_id(row), replace(trace, gold_answer=_gold_answer(fields)), row.origin)


def _gold_answer(fields: dict[str, Any]) -> str | None:
    for key in _GOLD_FIELDS:
        if (given := answer_text(fields, key)) is not None:
            if (answer := given.strip().strip("_").upper()) not in ANSWERS:
                raise InputError(f"{key!r} is {brief(given)}; it must be PROVED, DISPROVED or UNKNOWN")
            return answer
    return None


@dataclass(frozen=True)
class Generation:
    depth: tuple[int, int]
    error_rate: float
    distractors: int


@dataclass(frozen=True)
class Logic(Labeller):
    verdict: str = "steps"
    generation: Generation | None = None
    policy: PolicySettings | None = None
    samples: int | None = None
    seconds: float = field(default=60, compare=False)

    def describe(self) -> dict[str, Any]:
        last = "follows from the steps before it" if self.verdict == "steps" else "is the gold answer"
        meaning = f"true: the step follows from the premises that it cites, or the final answer {last}"
        return {"method": "logic", "meaning": meaning, "z3": version("z3-solver")}

    @cached_property
    def _policy(self) -> Policy | None:
        return None if self.policy is None else self.policy.load()

    def start(self) -> None:
        read_formula("#F#")  # builds the parser
        _ = self._policy

    def label(self, item: Item, seed: int) -> Iterator[Result]:
        deadline, record = time.monotonic() + self.seconds, dict[str, Any]()
        if self.generation is None:
            given: Trace = item.data
        else:
            rng, plan = random.Random(seed), self.generation
            given, errors = generate(rng, rng.randint(*plan.depth), plan.error_rate, plan.distractors)
            record["injected_errors"] = [{"step": step, "kind": kind} for step, kind in errors.items()]
        traces, done = [given], []
        if self._policy is not None:
            traces, done, record = *self._sample(self._policy, given, seed), {}
        waiting = [labelled(trace, [], **record) for trace in traces]
        yield joined([*done, *waiting])
        problem, prover = read_problem(given.problem), Prover(deadline - time.monotonic())
        gold = given.gold_answer or problem.answer(prover)
        for trace in traces:
            done.append(self._check(trace, problem, prover, gold, record))
            del waiting[0]
            yield joined([*done, *waiting])

    def _check(
        self, trace: Trace, problem: Problem, prover: Prover, gold: str | None, record: dict[str, Any]
    ) -> Result:
        proof = Proof(problem, prover, gold=self.verdict == "gold", answer=gold)
        verdicts = [proof.check(step) for step in trace.steps]
        answer = stated_answer(["", *parts_of(trace.steps[-1])][-1])
        correct = trace.correct if answer is None or gold is None else answer == gold
        trace = replace(trace, answer=answer or trace.answer, gold_answer=gold, correct=correct)
        return labelled(trace, verdicts, **record)

    def _sample(self, policy: Policy, given: Trace, seed: int) -> tuple[list[Trace], list[Result]]:
        """The proofs, and the counts of the replies that are none."""
        prompt = Prompt(
            sampling.prompt(given.problem), prefix=sampling.OPENING, n=self.samples or 1, seed=seed, stop=sampling.STOP
        )
        traces, dropped = [], []
        for reply in policy.sample([prompt])[0]:
            if steps := sampling.read_reply(reply.text):
                traces.append(replace(given, steps=steps, labels=()))
            else:
                cause = "as_cut_off" if reply.finish == "length" else "with_no_proof_label"
                dropped.append(Result(counts={f"samples_dropped_{cause}": 1}))
        return traces, dropped
