"""Problems as FoVer and FLD write them, and the check of a proof: each step from the premises that it cites.

Labels are local: what a wrong step concludes may still be cited. Each line remembers the assumptions that it rests on.
"""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prmtrain.data.formats.base import answer_text, get
from prmtrain.errors import InputError, brief
from prmtrain.labelling.logic.formulas import ABSURD, NAME, Formula, combine, entails, negated, read_formula
from prmtrain.labelling.rows import other_fields, row_trace
from prmtrain.labelling.solvers.grammar import Unreadable
from prmtrain.labelling.solvers.smt import Prover
from prmtrain.labelling.verdicts import VALID, Verdict, together
from prmtrain.types import Trace

ANSWERS = ("PROVED", "DISPROVED", "UNKNOWN")

_HEADING = re.compile(r"\$(hypothesis|context|facts)\$[ \t]*:")
_FACT = re.compile(r"((?:fact|sent)[0-9]+)\s*:")
_ANSWER = re.compile(rf"(?:the final answer is:?|\$proof_label\$:)\s*_*({'|'.join(ANSWERS)})_*\.?", re.IGNORECASE)
_ARROW = re.compile("->|\u2192")
_PREMISE = re.compile(rf"void|¬hypothesis|{NAME}|\[assump[0-9]+\]")
_DEFINITION = re.compile(r"((?:int|assump)[0-9]+)\s*:")
_BETWEEN_PARTS = re.compile(rf";|\n(?=[ \t]*\[?(?:void|{NAME}|the final|\$proof))", re.IGNORECASE)
_GOALS = ("hypothesis", "¬hypothesis")


@dataclass(frozen=True)
class LogicProblem:
    """A hypothesis, and the facts by their names."""

    hypothesis: Formula
    facts: Mapping[str, Formula]

    def answer(self, prover: Prover) -> str | None:
        """Return what the facts say of the hypothesis; None if they contradict each other, or Z3 cannot tell."""
        facts = list(self.facts.values())
        proved = entails(prover, facts, self.hypothesis, explain=False).valid
        disproved = entails(prover, facts, negated(self.hypothesis), explain=False).valid
        if proved is None or disproved is None or (proved and disproved):
            return None
        return "PROVED" if proved else "DISPROVED" if disproved else "UNKNOWN"


def write_problem(hypothesis: str, facts: str) -> str:
    """Return a problem's text as FoVer lays it out, with one fact a line."""
    lines = _FACT.sub(r"\n\1:", facts).splitlines()
    return f"$hypothesis$: {hypothesis.strip()}\n\n$context$:\n" + "\n".join(filter(None, map(str.strip, lines)))


def read_problem(text: str) -> LogicProblem:
    """Parse a problem. Text before the headings, such as FoVer's definition of the task, is passed over."""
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
    return LogicProblem(_formula(sections["hypothesis"], "the hypothesis"), facts)


def _formula(text: str, name: str) -> Formula:
    try:
        return read_formula(text.strip())
    except Unreadable as error:
        raise InputError(f"{name}, {brief(text.strip())}, is not an FLD formula: {error}") from None


def read_row(fields: dict[str, Any], *, sampled: bool) -> Trace:
    """Return one of FoVer's or FLD's rows as a trace. A row whose proof will be `sampled` needs no steps."""
    if fields.get("problem") is None and "hypothesis_formula" in fields:
        text = write_problem(get(fields, "hypothesis_formula", str), get(fields, "facts_formula", str))
    else:
        text = get(fields, "problem", str)
    read_problem(text)
    trace = Trace(text, ["(to be sampled)"], extra=other_fields(fields)) if sampled else row_trace(fields, text)
    if trace is None:
        raise InputError("the row has neither 'solution_steps' nor 'steps'. To sample proofs, give --policy")
    return replace(trace, gold_answer=_gold_answer(fields))


def _gold_answer(fields: dict[str, Any]) -> str | None:
    for key in ("gold_answer", "proof_label", "world_assump_label"):
        if (given := answer_text(fields, key)) is not None:
            if (answer := given.strip().strip("_").upper()) not in ANSWERS:
                raise InputError(f"{key!r} is {brief(given)}; it must be PROVED, DISPROVED or UNKNOWN")
            return answer
    return None


def check_proofs(
    given: Trace, traces: Sequence[Trace], deadline: float, *, against_gold: bool
) -> Iterator[tuple[Trace, list[Verdict]]]:
    """Yield each proof of the `given` problem, with its answer and outcome filled in, and its steps' verdicts."""
    problem = read_problem(given.problem)
    prover = Prover(deadline - time.monotonic())
    gold = given.gold_answer or problem.answer(prover)
    for trace in traces:
        proof = Proof(problem, prover, gold=against_gold, answer=gold)
        verdicts = [proof.check(step) for step in trace.steps]
        answer = stated_answer(["", *parts_of(trace.steps[-1])][-1])
        correct = trace.correct if answer is None or gold is None else answer == gold
        yield replace(trace, answer=answer or trace.answer, gold_answer=gold, correct=correct), verdicts


@dataclass(frozen=True, slots=True)
class _Line:
    """A fact, or the conclusion of a step, that later steps may cite."""

    formula: Formula | None  # None if it could not be read
    rests_on: frozenset[int] = frozenset()  # places in `Proof._assumptions`


class _Undefined(Exception):
    """A formula uses a name that no fact or earlier step has."""

    pass


def stated_answer(text: str) -> str | None:
    """Return PROVED, DISPROVED or UNKNOWN if the text is a final answer."""
    return found[1].upper() if (found := _ANSWER.fullmatch(text.strip())) else None


def parts_of(step: str) -> list[str]:
    """Return the inferences in a step. There may be several, since FoVer merges some neighbouring steps."""
    return [part.strip() for part in _BETWEEN_PARTS.split(step) if part.strip()]


class Proof:
    """Checks the steps of one proof, and remembers what they conclude.

    With `gold`, the final answer must equal `answer`. Otherwise it must follow from the steps before it.
    """

    def __init__(self, problem: LogicProblem, prover: Prover, *, gold: bool = False, answer: str | None = None) -> None:
        self._problem, self._prover = problem, prover
        self._gold, self._answer = gold, answer
        self._lines = {name: _Line(formula) for name, formula in problem.facts.items()}
        self._assumptions: list[tuple[str, Formula | None]] = []
        self._discharged: set[int] = set()
        self._shown: list[Formula | None] = []  # conclusions that rest on no assumption

    def check(self, step: str) -> Verdict:
        """Return the verdict on the next step."""
        return together([self._check_part(part) for part in parts_of(step) or [""]])

    def _check_part(self, text: str) -> Verdict:
        if answer := stated_answer(text):
            return self._against_gold(answer) if self._gold else self._against_steps(answer)
        sides = _ARROW.split(text, maxsplit=1)
        cited = ["".join(name.split()).replace("~", "¬") for name in sides[0].split("&")]
        if len(sides) == 2 and all(_PREMISE.fullmatch(name) for name in cited):
            return self._inference([name for name in cited if name != "void"], sides[1].strip())
        self._lines |= {name: _Line(None) for name in _DEFINITION.findall(text)}
        self._shown.append(None)
        return Verdict(None, "unreadable", "a step is `fact1 & int1 -> int2: FORMULA`, or the final answer")

    def _inference(self, cited: list[str], right: str) -> Verdict:
        """Check one inference and record its conclusion. `right` is the text after the arrow."""
        definition = _DEFINITION.match(right)
        text = right[definition.end() :].strip() if definition else right
        name = definition[1] if definition else "".join(right.split()).replace("~", "¬")
        conclusion, faults = None, []
        try:
            conclusion = read_formula(text, self._named)
        except _Undefined as error:
            faults.append(_undefined(str(error)))
        except Unreadable as error:
            faults.append(Verdict(None, "unreadable", f"the conclusion is no formula: {error}"))
        premises, rests_on = self._premises(cited, faults)
        if name in _GOALS and rests_on:
            faults.append(Verdict(False, "open_assumption", f"{self._names(rests_on)} was never discharged"))
        assumed = name.startswith("assump") and definition is not None
        if assumed:
            rests_on = frozenset({len(self._assumptions)})
            self._assumptions.append((name, conclusion))
        if definition or name in _GOALS:
            self._lines[name] = _Line(conclusion, rests_on)
        if name in _GOALS or not rests_on:
            self._shown.append(conclusion)
        if faults or conclusion is None:
            return together(faults)
        return VALID if assumed else entails(self._prover, premises, conclusion)

    def _premises(self, cited: list[str], faults: list[Verdict]) -> tuple[list[Formula], frozenset[int]]:
        """Return the formulas that a step may use, and the assumptions that it still rests on.

        Citing `[assump1]` discharges that assumption. A bad citation adds a verdict to `faults`.
        """
        faults += [_undefined(name) for name in (name.strip("[]") for name in cited) if name not in self._lines]
        ended = {name: self._lines[name[1:-1]] for name in cited if name[0] == "[" and name[1:-1] in self._lines}
        closing = frozenset(place for line in ended.values() for place in line.rests_on)
        for name in (name for name, line in ended.items() if not line.rests_on):  # its whole step was unreadable
            faults.append(Verdict(None, "unreadable_premise", f"{name[1:-1]} could not be read"))
        premises, rests_on = [], set[int]()
        for name in (name for name in cited if name in self._lines):
            line = self._lines[name]
            if gone := (line.rests_on - closing) & self._discharged:
                faults.append(Verdict(False, "closed_assumption", f"{name} needs {self._names(gone)}, now discharged"))
            rests_on |= line.rests_on - closing - self._discharged
            conditions = [self._assumptions[place][1] for place in sorted(line.rests_on & closing)]
            try:
                *known, formula = [_readable(formula, name) for formula in [*conditions, line.formula]]
                premises.append(combine("=>", *known, formula) if known else formula)
            except Unreadable as error:
                faults.append(Verdict(None, "unreadable_premise", str(error)))
        self._discharged |= closing
        return premises, frozenset(rests_on)

    def _named(self, name: str) -> Formula:
        if name == "hypothesis":
            return self._problem.hypothesis
        if name not in self._lines:
            raise _Undefined(name)
        return _readable(self._lines[name].formula, name)

    def _names(self, places: frozenset[int]) -> str:
        return " and ".join(self._assumptions[place][0] for place in sorted(places))

    def _against_gold(self, answer: str) -> Verdict:
        if self._answer is None:
            return Verdict(None, "no_gold_answer", "the row has none, and the facts do not settle it")
        return VALID if answer == self._answer else Verdict(False, "wrong_answer", f"the answer is {self._answer}")

    def _against_steps(self, answer: str) -> Verdict:
        """Return whether the final answer follows from the conclusions that rest on no assumption."""
        shown = [formula for formula in self._shown if formula is not None]
        # A wrong step may contradict an earlier one, and then any answer would follow. The later word stands.
        if len(shown) > 1 and entails(self._prover, shown, ABSURD, explain=False).valid is not False:
            earlier, shown = shown[:-1], shown[-1:]
            for formula in reversed(earlier):
                clash = entails(self._prover, [formula, *shown], ABSURD, explain=False)
                if clash.valid is None:
                    return clash
                if not clash.valid:
                    shown.append(formula)
        goals = {"PROVED": self._problem.hypothesis, "DISPROVED": negated(self._problem.hypothesis)}
        if answer in goals:
            verdict = entails(self._prover, shown, goals[answer])
            rests_on_absence = verdict.valid is False
        else:
            verdict = together([self._left_open(shown, name, goal) for name, goal in goals.items()])
            rests_on_absence = verdict.valid is True
        if rests_on_absence and None in self._shown:
            return Verdict(None, "unreadable_premise", "an earlier step could not be read, and may settle it")
        return verdict

    def _left_open(self, shown: list[Formula], name: str, goal: Formula) -> Verdict:
        """Return a valid verdict if the conclusions do not entail the goal."""
        verdict = entails(self._prover, shown, goal, explain=False)
        if verdict.valid is None:
            return verdict
        return Verdict(False, "wrong_answer", f"the steps give {name}") if verdict.valid else VALID


def _undefined(name: str) -> Verdict:
    return Verdict(False, "undefined_reference", f"{name} is neither a fact nor the conclusion of an earlier step")


def _readable(formula: Formula | None, name: str) -> Formula:
    if formula is None:
        raise Unreadable(f"{name} could not be read")
    return formula
