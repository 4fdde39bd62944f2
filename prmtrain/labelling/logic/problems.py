"""A problem as FoVer and FLD write it: a hypothesis and numbered facts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from prmtrain.errors import InputError, brief
from prmtrain.labelling.grammar import Unreadable
from prmtrain.labelling.logic.formulas import Formula, entails, negated, read_formula
from prmtrain.labelling.smt import Prover

ANSWERS = ("PROVED", "DISPROVED", "UNKNOWN")

_HEADING = re.compile(r"\$(hypothesis|context|facts)\$[ \t]*:")
_FACT = re.compile(r"((?:fact|sent)[0-9]+)\s*:")


@dataclass(frozen=True)
class Problem:
    hypothesis: Formula
    facts: Mapping[str, Formula]

    def answer(self, prover: Prover) -> str | None:
        """What the facts say of the hypothesis; None if they contradict each other, or Z3 cannot tell."""
        facts = list(self.facts.values())
        proved = entails(prover, facts, self.hypothesis, explain=False).valid
        disproved = entails(prover, facts, negated(self.hypothesis), explain=False).valid
        outcomes: dict[tuple[bool | None, bool | None], str] = {
            (True, False): "PROVED",
            (False, True): "DISPROVED",
            (False, False): "UNKNOWN",
        }
        return outcomes.get((proved, disproved))


def write_problem(hypothesis: str, facts: str) -> str:
    lines = _FACT.sub(r"\n\1:", facts).splitlines()
    return f"$hypothesis$: {hypothesis.strip()}\n\n$context$:\n" + "\n".join(filter(None, map(str.strip, lines)))


def read_problem(text: str) -> Problem:
    """Text before the headings, such as FoVer's definition of the task, is passed over."""
    _, *parts = _HEADING.split(text)
    sections = {name.replace("facts", "context"): body for name, body in zip(parts[::2], parts[1::2], strict=True)}
    if len(sections) != 2 or len(parts) != 4:
        raise InputError("the problem must have one `$hypothesis$:` and one `$context$:`, followed by formulas")
    stray, *numbered = _FACT.split(sections["context"])
    if stray.strip():
        raise InputError(f"each fact must start with a name such as `fact1:`, but there is {brief(stray.strip())}")
    facts: dict[str, Formula] = {}
    for name, formula in zip(numbered[::2], numbered[1::2], strict=True):
        if name in facts:
            raise InputError(f"the problem has {name} twice")
        facts[name] = _formula(formula, name)
    return Problem(_formula(sections["hypothesis"], "the hypothesis"), facts)


def _formula(text: str, name: str) -> Formula:
    try:
        return read_formula(text.strip())
    except Unreadable as error:
        raise InputError(f"{name}, {brief(text.strip())}, is not an FLD formula: {error}") from None
