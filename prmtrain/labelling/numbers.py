"""Wrong-number data from worked solutions, such as GSM8K's.

A step whose calculation checks out is correct. Its siblings are the same step with another number as the result, of two
kinds in turn. A *slip* has one digit changed. A *swap* is the result of some other step in the data, so it looks as
likely as the right number, and only the arithmetic gives it away. Both keep the number's shape, so a step's length and
position say nothing about its label.
"""

import ast
import operator
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from prmtrain.data.fields import split_solution, with_problem
from prmtrain.data.ledger import Ledger
from prmtrain.data.problems import row_id
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief
from prmtrain.labelling.base import RECORD, Item, Labeller, setting
from prmtrain.labelling.rows import Inputs
from prmtrain.types import Trace

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NOTE = re.compile(r"<<([^<>=]*)=[^<>]*>>")  # GSM8K's note for a calculator, which stands just before the result
_RESULT = re.compile(rf"-?\$?({_NUMBER})")
_EQUATION = re.compile(
    rf"((?:[\s($]*(?:{_NUMBER})[\s)]*[-+*/x\u00d7\u00f7\u2212\u2013])+[\s($]*(?:{_NUMBER})[\s)]*)=\s*"
)
_SIGNS = str.maketrans({"x": "*", "\u00d7": "*", "\u00f7": "/", "\u2212": "-", "\u2013": "-", ",": "", "$": ""})
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_FINAL_ANSWER = re.compile(r"\s*^[ \t]*####(.*)\s*\Z", re.MULTILINE)
_LONGEST_LINE = 2000  # characters; the search for an equation is quadratic
_DRAWS = 64


@dataclass(frozen=True)
class WorkedStep:
    """A step of a given solution, without its calculator notes."""

    text: str
    result: tuple[int, int] | None = None  # where the number stands, if a calculation that checks out gives it
    decoys: tuple[str, ...] = ()  # results of other steps, of the same shape

    @property
    def number(self) -> str:
        return self.text[slice(*self.result)] if self.result else ""


@dataclass(frozen=True)
class WorkedSolution:
    problem: str
    steps: tuple[WorkedStep, ...]
    answer: str | None


@dataclass(frozen=True)
class Numbers(Labeller):
    """Give each calculating step of GSM8K-style solutions siblings with a wrong number.

    INPUT holds problems with worked solutions, one step a line.
    """

    name = "numbers"
    fields = ("problem", "solution", "answer", "id")
    time_limit = 60.0

    siblings: int = setting(2, "wrong steps for each correct one", least=1)

    def describe(self) -> dict[str, Any]:
        meaning = "true: a step of the given solution whose calculation checks out; false: it with another result"
        return {"meaning": meaning}

    def _items(self, inputs: Inputs) -> Iterator[Item]:
        items: list[Item] = []
        for source in inputs.sources:
            read = partial(_read_solution, separator=source.step_separator, ledger=inputs.ledger)
            items += inputs.rows(source, read, self.fields)
        return _with_decoys(items, inputs.options.seed)

    def label(self, solution: WorkedSolution, seed: int) -> Iterator[Trace]:
        rng = random.Random(seed)
        texts = [step.text for step in solution.steps]
        labels = [True if step.result else None for step in solution.steps]
        yield Trace(solution.problem, texts, labels, gold_answer=solution.answer)
        for at, step in enumerate(solution.steps):
            if step.result is None:
                continue
            for number, kind in islice(_wrong_numbers(step, rng).items(), self.siblings):
                changed = step.text[: step.result[0]] + number + step.text[step.result[1] :]
                record = {RECORD: {"from": step.number, "to": number, "kind": kind}}
                # The earlier steps stay unlabelled: the given solution has them, and each should count once.
                yield Trace(solution.problem, [*texts[:at], changed], [*[None] * at, False], extra=record)


def _read_solution(row: Row, separator: str | None, ledger: Ledger) -> Item:
    """Read a problem and its worked `solution`, or `answer` as GSM8K calls it: a text, or a list of steps."""
    fields = with_problem(row, ledger).fields
    worked = next((fields[key] for key in ("solution", "answer") if fields.get(key)), None)
    if isinstance(worked, list) and all(isinstance(step, str) for step in worked):
        worked = (separator := "\0").join(worked)
    if not isinstance(worked, str):
        raise InputError(f"there is no worked solution, as text in 'solution' or 'answer', among {brief(list(fields))}")
    final = _FINAL_ANSWER.search(worked)
    lines = split_solution(worked[: final.start()] if final else worked, separator or "\n", ledger)
    if not lines:
        raise InputError("the solution has no steps")
    solution = WorkedSolution(
        fields["problem"], tuple(_step(line, ledger) for line in lines), final and final[1].strip()
    )
    return Item(row_id(row), solution, row.origin)


def _with_decoys(items: Sequence[Item], seed: int) -> Iterator[Item]:
    """Give each calculating step the numbers that may replace its result, drawn as often as they are results."""
    results: dict[str, list[str]] = defaultdict(list)
    for number in (step.number for item in items for step in item.data.steps if step.result):
        results[_shape(number)].append(number)
    rng = random.Random(seed)

    def supplied(step: WorkedStep) -> WorkedStep:
        drawn = rng.choices(results[_shape(step.number)], k=_DRAWS) if step.result else ()
        return replace(step, decoys=tuple(number for number in dict.fromkeys(drawn) if number != step.number))

    for item in items:
        yield replace(item, data=replace(item.data, steps=tuple(map(supplied, item.data.steps))))


def _step(line: str, ledger: Ledger) -> WorkedStep:
    """Return the line without its calculator notes, and with the place of the last result that checks out."""
    text = _NOTE.sub("", line)
    claims = [(note[1], len(_NOTE.sub("", line[: note.start()]))) for note in _NOTE.finditer(line)]
    if not claims and len(text) <= _LONGEST_LINE:
        claims = [(equation[1], equation.end()) for equation in _EQUATION.finditer(text)]
    claims = [(sum_, at) for sum_, at in claims if re.search(r"\d[\s)]*[-+*/]", sum_.translate(_SIGNS))]
    for calculation, at in reversed(claims):
        if (result := _RESULT.match(text, at)) and _gives(calculation, result[0]):
            return WorkedStep(text, result.span(1))
    ledger.count("steps_whose_calculation_does_not_check_out" if claims else "steps_without_a_calculation")
    return WorkedStep(text)


def _gives(calculation: str, result: str) -> bool:
    """Return whether the calculation gives the result: exactly, or rounded to the decimals that the result shows."""
    try:
        value = _value(ast.parse(calculation.translate(_SIGNS).strip(), mode="eval").body)
        shown = Fraction(result.translate(_SIGNS))
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
        return False
    decimals = len(result.partition(".")[2])
    return value == shown or (decimals > 0 and abs(value - shown) * 10**decimals <= Fraction(1, 2))


def _value(node: ast.expr) -> Fraction:
    """Return the exact value of an expression of numbers and the four operators."""
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    return Fraction(ast.unparse(node))


def _shape(number: str) -> str:
    """Return the number with every digit as 0. Only a number of the same shape may replace it."""
    return re.sub(r"\d", "0", number)


def _wrong_numbers(step: WorkedStep, rng: random.Random) -> dict[str, str]:
    """Return wrong results for the step, each with its kind: slips and swaps in turn, for as long as both last."""
    number = step.number
    places = [at for at, character in enumerate(number) if character.isdigit()]
    changed = (number[:at] + digit + number[at + 1 :] for at in places for digit in "0123456789" if digit != number[at])
    slips = [each for each in changed if not re.match(r"0(?!\.)", each)]
    wrong: dict[str, str] = {}
    for pair in zip_longest(rng.sample(slips, len(slips)), step.decoys):
        for each, kind in zip(pair, ("slip", "swap"), strict=True):
            if each is not None:
                wrong.setdefault(each, kind)
    return wrong
