"""New proofs: generated at random, or written by a policy from a prompt whose examples are generated.

A generated proof is a chain of a chosen length, with errors put into some of its steps.
An error changes a cited fact or the citation, never a conclusion, so the steps after it stay valid and a wrong step
looks like a right one. Every fact brings in an atom of its own, which keeps the facts consistent.
"""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count, product
from string import ascii_uppercase

from prmtrain.labelling.logic.proofs import ANSWERS, parts_of, stated_answer, write_problem
from prmtrain.types import Trace

OPENING = "$proof$:\n"
STOP = ("$hypothesis$",)  # a base model goes on to a problem of its own

_TASK = """Decide whether the facts prove the hypothesis, disprove it, or leave it unknown.
{A} is a proposition, and {A}{a} says that the individual {a} is {A}. The operators are ¬ (not), & (and), v (or), \
-> (implies), (x): (for all x) and (Ex): (for some x). #F# is a contradiction.
Write one step on each line: the names of its premises, an arrow, and its conclusion. `void -> assump1: ...` makes an \
assumption, and citing `[assump1]` discharges it. End with the proof label: PROVED, DISPROVED or UNKNOWN."""
_LABEL = re.compile(rf"\$proof_label\$[\s:*_]*({'|'.join(ANSWERS)})(?![A-Z])", re.IGNORECASE)
_LINES_PER_RULE = {"ponens": 1, "tollens": 1, "either": 1, "both": 1, "split": 2, "instance": 2, "reductio": 4}


@dataclass
class _Inference:
    cites: list[int | str]  # a fact's place among the facts, or a line's name
    name: str
    formula: str


@dataclass
class _Chain:
    """A proof that is being built, with its facts. With a `subject`, atoms are predicates of that individual."""

    rng: random.Random
    error_rate: float
    letters: Iterator[str]
    subject: str
    facts: list[str] = field(default_factory=list)
    steps: list[_Inference] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)
    literals: list[str] = field(default_factory=list)

    def literal(self) -> str:
        """Return a new atom, perhaps negated."""
        self.literals.append(f"{self.rng.choice(['', '', '¬'])}{{{next(self.letters)}}}{self.subject}")
        return self.literals[-1]

    def fact(self, formula: str) -> int:
        """Add a fact, and return its place."""
        self.facts.append(formula)
        return len(self.facts) - 1

    def step(self, cites: list[int | str], formula: str, kind: str = "int") -> str:
        """Add a step, and return the name of its line."""
        name = f"{kind}{1 + sum(step.name.startswith(kind) for step in self.steps)}"
        self.steps.append(_Inference(self.rng.sample(cites, len(cites)), name, formula))
        return name

    def apply(self, form: str, old: str, new: str, cites: list[int | str], result: str) -> str:
        """Add a step to `result` and the fact that it cites, perhaps with an error, and return the step's name.

        The fact is `form` with the literals `old` and `new` filled in.
        """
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
        """Derive a new literal from `old`, which is cited as `known`. Return the name of its line, and the literal."""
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
    """Return an unlabelled proof of `depth` steps and a final answer, and the kind of each error by its step."""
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


def prompt(problem: str) -> str:
    """Return the question for a policy: the task, worked examples, and the problem without any text before it."""
    start = min(at for heading in ("$hypothesis$", "$context$", "$facts$") if (at := problem.rfind(heading)) >= 0)
    return f"{_TASK}\n\n{_examples()}\n\n{problem[start:].strip()}"


def read_reply(text: str) -> list[str] | None:
    """Return the steps of a policy's proof, with its answer as the last; None if it states no answer."""
    if (label := _LABEL.search(text)) is None:
        return None
    lines = parts_of(";".join(text[: label.start()].rpartition("$proof$:")[2].splitlines()))
    return [
        *(line for line in lines if not line.startswith("```") and line.strip("*")),
        f"The final answer is {label[1].upper()}",
    ]


@cache
def _examples() -> str:
    """Return a right proof for each of the three answers."""
    rng, examples = random.Random(0), dict[str | None, str]()
    while len(examples) < len(ANSWERS):
        trace, _ = generate(rng, depth=2 + len(examples), error_rate=0, distractors=1)
        answer, proof = stated_answer(trace.steps[-1]), "".join(f"{step};\n" for step in trace.steps[:-1])
        examples.setdefault(answer, f"{trace.problem}\n\n{OPENING}{proof}\n$proof_label$: {answer}")
    return "\n\n".join(examples.values())
