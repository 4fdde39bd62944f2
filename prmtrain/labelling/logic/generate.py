"""Random problems whose proof is a chain of a chosen length, with errors put into some of its steps.

An error changes a cited fact or the citation, never a conclusion, so the steps after it stay valid and a wrong step
looks like a right one. Every fact brings in an atom of its own, which keeps the facts consistent.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, product
from string import ascii_uppercase

from prmtrain.labelling.logic.problems import ANSWERS, write_problem
from prmtrain.types import Trace

_LINES_PER_RULE = {"ponens": 1, "tollens": 1, "either": 1, "both": 1, "split": 2, "instance": 2, "reductio": 4}


@dataclass
class _Step:
    cites: list[int | str]  # a fact's place among the facts, or a line's name
    name: str
    formula: str


@dataclass
class _Chain:
    """With a `subject`, atoms are predicates of it, and rules may be stated for all x."""

    rng: random.Random
    error_rate: float
    letters: Iterator[str]
    subject: str
    facts: list[str] = field(default_factory=list)
    steps: list[_Step] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)
    literals: list[str] = field(default_factory=list)

    def literal(self) -> str:
        self.literals.append(f"{self.rng.choice(['', '', '¬'])}{{{next(self.letters)}}}{self.subject}")
        return self.literals[-1]

    def fact(self, formula: str) -> int:
        self.facts.append(formula)
        return len(self.facts) - 1

    def step(self, cites: list[int | str], formula: str, kind: str = "int") -> str:
        name = f"{kind}{1 + sum(step.name.startswith(kind) for step in self.steps)}"
        self.steps.append(_Step(self.rng.sample(cites, len(cites)), name, formula))
        return name

    def apply(self, form: str, old: str, new: str, cites: list[int | str], result: str) -> str:
        """A step to `result` by a new fact, which is `form` with the two literals in it, unless it gets an error."""
        error = None
        if self.rng.random() < self.error_rate:
            kinds = ["negated_condition", "negated_result", "other_atom", "wrong_fact", "undefined_reference"]
            error = self.errors[len(self.steps)] = self.rng.choice(kinds + ["missing_premise"] * bool(cites))
        if error == "negated_condition":
            old = _opposite(old)
        elif error == "negated_result":
            new = _opposite(new)
        elif error == "other_atom":
            old = self.literal()
        formula = form.format(old=old, new=new, not_old=_opposite(old), not_new=_opposite(new))
        if self.subject and (not cites or self.rng.random() < 0.5):
            formula = "(x): " + formula.replace(self.subject, "x")
        source: int | str = self.fact(formula)
        if error == "wrong_fact":
            source = self.fact(f"{self.literal()} -> {new}")
        elif error == "undefined_reference":
            source = f"int{len(self.steps) + self.rng.randint(1, 3)}"
        return self.step([source] if error == "missing_premise" else [source, *cites], result)

    def extend(self, rule: str, known: int | str, old: str) -> tuple[str, str]:
        """From the literal `old`, cited as `known`, to a new literal and the name of its line."""
        new = self.literal()
        if rule == "ponens":
            return self.apply("{old} -> {new}", old, new, [known], new), new
        if rule == "tollens":
            return self.apply("{not_new} -> {not_old}", old, new, [known], new), new
        if rule == "either":
            return self.apply("({not_old} v {new})", old, new, [known], new), new
        if rule == "instance":
            line = self.apply("{old} -> {new}", old, new, [], f"{old} -> {new}")
            return self.step([line, known], new), new
        other = self.literal()
        escaped = other.replace("{", "{{").replace("}", "}}")
        if rule == "both":
            return self.apply(f"({{old}} & {escaped}) -> {{new}}", old, new, [known, self.fact(other)], new), new
        if rule == "split":
            line = self.apply(f"{{old}} -> ({{new}} & {escaped})", old, new, [known], f"({new} & {other})")
            return self.step([line], new), new
        assumption = self.step([], _opposite(new), "assump")
        line = self.apply("{old} -> {new}", _opposite(new), _opposite(old), [assumption], _opposite(old))
        return self.step([f"[{assumption}]", self.step([line, known], "#F#")], new), new


def generate(rng: random.Random, depth: int, error_rate: float, distractors: int) -> tuple[Trace, dict[int, str]]:
    """A proof of `depth` steps and a final answer, unlabelled, and the kind of each error by its step."""
    chain = _Chain(rng, error_rate, _letters(rng), rng.choice(["", "", "{a}", "{b}"]))
    reached = chain.literal()
    known: int | str = chain.fact(reached)
    while left := depth - len(chain.steps):
        rules = [rule for rule, lines in _LINES_PER_RULE.items() if lines <= left]
        rule = rng.choice([rule for rule in rules if chain.subject or rule != "instance"])
        known, reached = chain.extend(rule, known, reached)
    answer = rng.choice(ANSWERS)
    for _ in range(distractors):
        chain.fact(" -> ".join(rng.sample([rng.choice(chain.literals), chain.literal()], 2)))
    if answer == "UNKNOWN":
        hypothesis = chain.literal()
        chain.fact(f"{rng.choice([hypothesis, _opposite(hypothesis)])} -> {reached}")
    else:
        hypothesis = reached if answer == "PROVED" else _opposite(reached)
    order = rng.sample(range(len(chain.facts)), len(chain.facts))
    names: dict[int | str, str] = {place: f"fact{number}" for number, place in enumerate(order, 1)}
    # Sampled proofs end in both ways: with `hypothesis`, or with an `int` that spells it out.
    goal = {"PROVED": "hypothesis", "DISPROVED": "¬hypothesis"}.get(answer) if rng.random() < 0.5 else None
    steps = []
    for step in chain.steps:
        cites = " & ".join(names.get(cite, str(cite)) for cite in step.cites) or "void"
        steps.append(f"{cites} -> {goal if goal and step is chain.steps[-1] else f'{step.name}: {step.formula}'}")
    if rng.random() < error_rate:
        answer, chain.errors[depth] = rng.choice([other for other in ANSWERS if other != answer]), "wrong_answer"
    problem = write_problem(hypothesis, "\n".join(f"{names[place]}: {chain.facts[place]}" for place in order))
    return Trace(problem, [*steps, f"The final answer is {answer}"]), chain.errors


def _opposite(literal: str) -> str:
    return literal[1:] if literal.startswith("¬") else f"¬{literal}"


def _letters(rng: random.Random) -> Iterator[str]:
    for length in count(1):
        names = ["".join(letters) for letters in product(ascii_uppercase, repeat=length)]
        yield from rng.sample(names, len(names))
