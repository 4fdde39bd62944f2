"""Checks a proof one step at a time, each from the premises that it cites.

Labels are local: what a wrong step concludes may still be cited. Each line remembers the assumptions that it rests on.
"""

import re
from dataclasses import dataclass

from prmtrain.labelling.grammar import Unreadable
from prmtrain.labelling.logic.formulas import ABSURD, NAME, Formula, combine, entails, negated, read_formula
from prmtrain.labelling.logic.problems import ANSWERS, Problem
from prmtrain.labelling.smt import Prover
from prmtrain.labelling.verdicts import VALID, Verdict, together

_ANSWER = re.compile(rf"(?:the final answer is:?|\$proof_label\$:)\s*_*({'|'.join(ANSWERS)})_*\.?", re.IGNORECASE)
_ARROW = re.compile("->|\u2192")
_PREMISE = re.compile(rf"void|¬hypothesis|{NAME}|\[assump[0-9]+\]")
_DEFINITION = re.compile(r"((?:int|assump)[0-9]+)\s*:")
_BETWEEN_PARTS = re.compile(rf";|\n(?=[ \t]*\[?(?:void|{NAME}|the final|\$proof))", re.IGNORECASE)
_GOALS = ("hypothesis", "¬hypothesis")


@dataclass(frozen=True, slots=True)
class _Line:
    formula: Formula | None  # None if it could not be read
    rests_on: frozenset[int] = frozenset()  # places in `Proof._assumptions`


class _Undefined(Exception):
    pass


def stated_answer(text: str) -> str | None:
    return found[1].upper() if (found := _ANSWER.fullmatch(text.strip())) else None


def parts_of(step: str) -> list[str]:
    """FoVer merges some neighbouring steps into one."""
    return [part.strip() for part in _BETWEEN_PARTS.split(step) if part.strip()]


class Proof:
    """With `gold`, the final answer is held against the problem's answer, not against the steps before it."""

    def __init__(self, problem: Problem, prover: Prover, *, gold: bool = False, answer: str | None = None) -> None:
        self._problem, self._prover, self._gold, self._answer = problem, prover, gold, answer
        self._lines = {name: _Line(formula) for name, formula in problem.facts.items()}
        self._assumptions: list[tuple[str, Formula | None]] = []
        self._discharged: set[int] = set()
        self._shown: list[Formula | None] = []  # conclusions that rest on no assumption

    def check(self, step: str) -> Verdict:
        """Call it with each step in order."""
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
        """The formulas that a step may use, and the assumptions that it goes on resting on."""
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
