"""A policy turns an informal solution into a theorem and its proof, mistakes included."""

import re

from prmtrain.errors import InputError
from prmtrain.labelling.isabelle.theory import Theorem, read_theory

OPENING = "theorem example:\n"
STOP = ("\nProblem:",)  # a base model goes on to a problem of its own

_PROMPT = """Translate each problem and its solution into Isabelle. The assumptions state the problem, and give every \
variable the type nat, int or real. The theorem shows the solution's answer. Each claim of the proof is one step of \
the solution, and is followed by `sledgehammer`. Translate faithfully: if the solution makes a mistake, keep it.

Problem: A crate holds 6 rows of 8 jars. 5 jars break. How many are left?
Solution: The crate holds 6 * 8 = 48 jars.
So 48 - 5 = 43 are left.

theorem example:
    assumes "(rows::nat) = 6"
        and "(per_row::nat) = 8"
        and "(broken::nat) = 5"
        and "(jars_left::nat) = rows * per_row - broken"
    shows "jars_left = 43"
proof -
    have "rows * per_row = 48"
        sledgehammer
    then have "jars_left = 48 - 5"
        sledgehammer
    thus ?thesis
        sledgehammer
qed

Problem: Ines cycles 9 km in 45 minutes. What is her speed in km per hour?
Solution: 45 minutes are 0.45 hours.
Her speed is 9 / 0.45 = 20 km per hour.

theorem example:
    assumes "(km::real) = 9"
        and "(minutes::real) = 45"
        and "(hours::real) = minutes / 60"
        and "(speed::real) = km / hours"
    shows "speed = 20"
proof -
    have "hours = 0.45"
        sledgehammer
    then have "speed = 9 / 0.45"
        sledgehammer
    thus ?thesis
        sledgehammer
qed

Problem: {problem}
Solution: {solution}"""
_THEOREM = re.compile(r"^[ \t]*(?:theorem|lemma)\b", re.MULTILINE)
_QED = re.compile(r"\bqed\b")


def prompt(problem: str, solution: str) -> str:
    return _PROMPT.format(problem=problem.strip(), solution=solution.strip())


def read_reply(text: str) -> Theorem | None:
    """Return the first theorem of a reply to `OPENING`, without the text around it; None without a complete proof."""
    first_end = _QED.search(text)
    if first_end is None:
        return None
    again = _THEOREM.search(text, 0, first_end.start())  # a chat model may start afresh
    start, opening = (again.start(), "") if again else (0, OPENING)
    for end in _QED.finditer(text):
        try:
            theorem = read_theory(opening + text[start : end.end()])[0]
        except InputError:  # this `qed` may end an inner proof
            continue
        return theorem if theorem.steps else None
    return None
