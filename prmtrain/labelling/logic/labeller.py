"""`prmtrain label logic`: proofs that are given, generated, or sampled from a policy.

The other modules of this folder need the `z3` extra, so they are imported on first use.
"""

import random
import re
import time
from argparse import ArgumentTypeError
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, Literal, Self

from prmtrain.errors import InputError
from prmtrain.labelling.base import Item, Labelled, require, setting
from prmtrain.labelling.rows import Inputs
from prmtrain.labelling.runner import RunOptions
from prmtrain.labelling.verdicts import ProofLabeller, as_checked
from prmtrain.policy import PolicySettings, Prompt
from prmtrain.types import Trace

_MOST_DEPTH = 1000


def _depth(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if found is None or not 1 <= int(found[1]) <= int(found[2] or found[1]) <= _MOST_DEPTH:
        raise ArgumentTypeError(f"{text!r} is not a depth from 1 to {_MOST_DEPTH}, such as 3 or 2-5")
    return int(found[1]), int(found[2] or found[1])


@dataclass(frozen=True)
class Generation:
    """How problems are generated. This is what a trace records of the three settings with these names."""

    depth: tuple[int, int] = (1, 4)
    error_rate: float = 0.3
    distractors: int = 3


@dataclass(frozen=True)
class Logic(ProofLabeller):
    """Check each step of formal-logic proofs with Z3. The proofs are given, generated, or sampled from a policy.

    INPUT holds FoVer's formal-logic rows or, with --policy, FLD's problems. In a generated proof, an error may be put
    into each step that cites a rule, and into the answer.
    """

    name = "logic"
    fields = ("steps", "hypothesis_formula", "facts_formula", "proof_label", "world_assump_label")
    time_limit = 300.0

    verdict: Literal["steps", "gold"] = setting(
        "steps", "the final answer must follow from the steps before it (default), or be the gold answer"
    )
    generation: Generation | None = None
    policy: PolicySettings | None = None
    samples: int | None = setting(None, "the policy's proofs a problem (default: 1)", least=1)
    seconds: float = field(default=time_limit, compare=False)
    generate: int | None = setting(None, "make N problems with proofs, in place of INPUT", compare=False, least=1)
    depth: tuple[int, int] | None = setting(
        None, "a generated proof's steps before its answer (default: 1-4)", compare=False, type=_depth, metavar="N[-M]"
    )
    error_rate: float | None = setting(
        None, "the chance of each generated error (default: 0.3)", compare=False, between=(0, 1), metavar="P"
    )
    distractors: int | None = setting(None, "generated facts that no step needs (default: 3)", compare=False, least=0)

    def describe(self) -> dict[str, Any]:
        last = "follows from the steps before it" if self.verdict == "steps" else "is the gold answer"
        meaning = f"true: the step follows from the premises that it cites, or the final answer {last}"
        return {"meaning": meaning, "z3": version("z3-solver")}

    def _prepared(self, options: RunOptions) -> Self:
        require("z3", "z3", "lark")
        given = {name: value for name in vars(Generation()) if (value := getattr(self, name)) is not None}
        if given and not self.generate:
            raise InputError(f"--{next(iter(given)).replace('_', '-')} has no effect without --generate.")
        if self.policy is not None:
            if "error_rate" in given:
                raise InputError("--error-rate has no effect with --policy, which writes the proofs.")
            given["error_rate"] = 0.0
        generation = Generation(**given) if self.generate else None
        return replace(super()._prepared(options), generation=generation)

    def _items(self, inputs: Inputs) -> Iterable[Item]:
        if bool(inputs.sources) == bool(self.generate):
            raise InputError("give either INPUT or --generate N.")
        if not self.generate:
            return super()._items(inputs)
        return [Item(f"logic-{inputs.options.seed}-{at}", at, f"problem {at}") for at in range(self.generate)]

    def read(self, row: dict[str, Any]) -> Trace:
        from prmtrain.labelling.logic.proofs import read_row

        return read_row(row, sampled=self.policy is not None)

    def start(self) -> None:
        from prmtrain.labelling.logic.formulas import read_formula

        read_formula("#F#")  # builds the parser
        super().start()

    def label(self, item: Any, seed: int) -> Iterator[Labelled]:
        """Check the proofs of one problem. The item is a trace, or the number of a problem to generate."""
        from prmtrain.labelling.logic import generate, proofs

        deadline = time.monotonic() + self.seconds
        record = {}
        if plan := self.generation:
            rng = random.Random(seed)
            item, errors = generate.generate(rng, rng.randint(*plan.depth), plan.error_rate, plan.distractors)
            if self.policy is None:
                record["injected_errors"] = [{"step": step, "kind": kind} for step, kind in errors.items()]
        traces, dropped = [item], Counter[str]()
        if self.policy is not None:
            prompt = Prompt(generate.prompt(item.problem), generate.OPENING, seed=seed, stop=generate.STOP)
            replies, dropped = self._sample(prompt, generate.read_reply, "samples_dropped_with_no_proof_label")
            traces = [replace(item, steps=steps, labels=()) for steps in replies]
        checked = proofs.check_proofs(item, traces, deadline, against_gold=self.verdict == "gold")
        return as_checked(traces, checked, dropped, **record)
