"""Proofs written by a policy: the prompt, whose worked examples are generated, and the reading of a reply."""

import random
import re
from functools import cache

from prmtrain.labelling.logic.generate import generate
from prmtrain.labelling.logic.problems import ANSWERS
from prmtrain.labelling.logic.proofs import parts_of, stated_answer

OPENING = "$proof$:\n"
STOP = ("$hypothesis$",)  # a base model goes on to a problem of its own

_TASK = """Decide whether the facts prove the hypothesis, disprove it, or leave it unknown.
{A} is a proposition, and {A}{a} says that the individual {a} is {A}. The operators are ¬ (not), & (and), v (or), \
-> (implies), (x): (for all x) and (Ex): (for some x). #F# is a contradiction.
Write one step on each line: the names of its premises, an arrow, and its conclusion. `void -> assump1: ...` makes an \
assumption, and citing `[assump1]` discharges it. End with the proof label: PROVED, DISPROVED or UNKNOWN."""
_LABEL = re.compile(rf"\$proof_label\$[\s:*_]*({'|'.join(ANSWERS)})(?![A-Z])", re.IGNORECASE)


def prompt(problem: str) -> str:
    start = min(at for heading in ("$hypothesis$", "$context$", "$facts$") if (at := problem.rfind(heading)) >= 0)
    return f"{_TASK}\n\n{_examples()}\n\n{problem[start:].strip()}"


def read_reply(text: str) -> list[str] | None:
    """The steps, with the label as the last; None for a reply with no label."""
    if (label := _LABEL.search(text)) is None:
        return None
    lines = parts_of(";".join(text[: label.start()].rpartition("$proof$:")[2].splitlines()))
    return [
        *(line for line in lines if not line.startswith("```") and line.strip("*")),
        f"The final answer is {label[1].upper()}",
    ]


@cache
def _examples() -> str:
    rng, examples = random.Random(0), dict[str | None, str]()
    while len(examples) < len(ANSWERS):
        trace, _ = generate(rng, depth=2 + len(examples), error_rate=0, distractors=1)
        answer, proof = stated_answer(trace.steps[-1]), "".join(f"{step};\n" for step in trace.steps[:-1])
        examples.setdefault(answer, f"{trace.problem}\n\n{OPENING}{proof}\n$proof_label$: {answer}")
    return "\n\n".join(examples.values())
