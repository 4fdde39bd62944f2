"""`prmtrain label isabelle`: formal proofs that are given, or that a policy makes of informal ones."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from typing import Any

from prmtrain.labelling.isabelle import formalise, program
from prmtrain.labelling.isabelle.read import Formal, from_theorem
from prmtrain.labelling.isabelle.theory import Theorem
from prmtrain.labelling.runner import Item, Labeller, Result
from prmtrain.labelling.verdicts import Verdict, joined, labelled, together
from prmtrain.policy import Policy, PolicySettings, Prompt
from prmtrain.types import Trace


@dataclass(frozen=True)
class Isabelle(Labeller):
    engine: str = "z3"
    vacuous: str = "valid"
    policy: PolicySettings | None = None
    samples: int | None = None
    seconds: float = field(default=60, compare=False)

    def describe(self) -> dict[str, Any]:
        meaning = "true: the claim follows from the theorem's assumptions and the claims before it, right or wrong"
        solver = version("z3-solver") if self.engine == "z3" else program.program_version(program.find_program())
        return {"method": "isabelle", "meaning": meaning, self.engine: solver}

    @cached_property
    def _policy(self) -> Policy | None:
        return None if self.policy is None else self.policy.load()

    def start(self) -> None:
        if self.engine == "z3":  # loads Z3 and builds the parser
            list(self._verdicts(Theorem("", (), (), ("True",)), 1))
        _ = self._policy

    def label(self, item: Item, seed: int) -> Iterator[Result]:
        deadline = time.monotonic() + self.seconds
        proofs, done = ([item.data], []) if self._policy is None else self._formalise(self._policy, item.data, seed)
        waiting = [labelled(proof.trace, []) for proof in proofs]
        yield joined([*done, *waiting])
        for proof in proofs:
            verdicts = self._verdicts(proof.theorem, deadline - time.monotonic())
            done.append(labelled(proof.trace, [together(list(islice(verdicts, size))) for size in proof.sizes]))
            del waiting[0]
            yield joined([*done, *waiting])

    def _verdicts(self, theorem: Theorem, seconds: float) -> Iterator[Verdict]:
        if self.engine == "isabelle":
            yield from program.check(theorem, program.find_program(), seconds)
            return
        from prmtrain.labelling.isabelle import z3_engine
        from prmtrain.labelling.smt import Prover

        for verdict in z3_engine.check(theorem, Prover(seconds, arithmetic=True)):
            withheld = verdict == z3_engine.VACUOUS and self.vacuous == "unknown"
            yield replace(verdict, valid=None) if withheld else verdict

    def _formalise(self, policy: Policy, informal: Trace, seed: int) -> tuple[list[Formal], list[Result]]:
        """The formal proofs, and the counts of the replies that are none."""
        text = formalise.prompt(informal.problem, informal.steps[0])
        prompt = Prompt(text, prefix=formalise.OPENING, n=self.samples or 1, seed=seed, stop=formalise.STOP)
        extra = {**informal.extra, "informal_problem": informal.problem, "informal_solution": informal.steps[0]}
        proofs, dropped = [], []
        for reply in policy.sample([prompt])[0]:
            if theorem := formalise.read_reply(reply.text):
                proof = from_theorem(theorem, extra)
                trace = replace(informal, problem=proof.trace.problem, steps=proof.trace.steps, labels=(), extra=extra)
                proofs.append(replace(proof, trace=trace))
            else:
                cause = "as_cut_off" if reply.finish == "length" else "as_no_proof"
                dropped.append(Result(counts={f"samples_dropped_{cause}": 1}))
        return proofs, dropped
