"""The problems that a search solves, how their solutions split into steps, and how answers are checked."""

import ast
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from prmtrain.data import programs as code
from prmtrain.errors import InputError
from prmtrain.runtime.digests import digest
from prmtrain.verify.answers import Grader, boxed, normal_form
from prmtrain.verify.execute import run_tests
from prmtrain.verify.outcomes import final_answer, is_right, stated_answer

FENCE = "```"
_PROSE = re.compile(r"[=%]|\b[A-Za-z]{3,}\b(?!\()")  # "3 + 4 = 7 apples" votes for its last number, "sqrt(2)" does not
_MOST_WORDS = 3  # of an answer; "the answer is 3 times what she had" has more to come


@dataclass(frozen=True)
class Boundary:
    """Where one step of a solution ends and the next begins.

    Lines of code keep their indentation, and the fence that closes their block ends the solution.
    """

    separator: str
    code: bool = False

    def step(self, text: str) -> str:
        """Return what the PRM reads of a piece of the policy's text. It is empty for white space."""
        return text.rpartition("\n")[2].rstrip() if self.code else text.strip()

    def pieces(self, text: str) -> list[str]:
        """Split a text into a piece for each step, with any blanks before it. Without steps, return one blank piece."""
        pieces, blanks = [], ""
        for piece in text.split(self.separator):
            if piece.strip():
                pieces.append(blanks + piece)
            blanks = "" if piece.strip() else blanks + piece + self.separator
        return pieces or [""]


BOUNDARIES = {
    "blank-line": Boundary("\n\n"),
    "newline": Boundary("\n"),
    "code-line": Boundary("\n", code=True),
}


@dataclass(frozen=True)
class SearchProblem:
    """A problem, perhaps with a gold answer.

    The PRM reads `text`. The policy is asked `question`, and its reply is begun with `opening`. Only `answer`, which is
    for grading, may look at the gold answer: even its form would help a search to choose.
    """

    id: str | int
    text: str
    boundary: Boundary
    gold_answer: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    origin: str = field(default="", compare=False)

    @property
    def question(self) -> str:
        return self.text

    @property
    def opening(self) -> str:
        return f"{FENCE}python\n" if self.boundary.code else ""

    def is_answered(self, solution: str) -> bool:
        """Return whether the solution has stated its answer, and so is complete.

        Some servers do not tell the end of a reply from the end of a step, and would be asked to ramble on.
        """
        if self.boundary.code or (stated := stated_answer(solution, "")) is None:
            return False
        return boxed(solution) is not None or (len(stated.split()) <= _MOST_WORDS and any(map(str.isdigit, stated)))

    def answer(self, solution: str) -> str | None:
        """Return what is checked: the final answer, or the program."""
        return solution if self.boundary.code else final_answer(solution, self.gold_answer or "")

    def ballot(self, solution: str) -> str | None:
        """Return what a solution votes for. Programs agree when they differ only in layout and comments."""
        if not self.boundary.code:
            if (answer := final_answer(solution, "")) and _PROSE.search(answer):
                answer = stated_answer(solution, "0") or answer  # read as if a number were wanted
            return answer and normal_form(answer)
        try:
            return digest(ast.dump(code.parse(str(self.answer(solution)), "the program")))[:16]
        except InputError:
            return None


@dataclass(frozen=True, kw_only=True)
class CodeProblem(SearchProblem):
    """A program to write, with the tests that it must pass."""

    given: str  # HumanEval's signature and docstring, which the policy goes on from
    example: str  # one of MBPP's tests, without which the function's name is unknown
    imports: str
    tests: str

    def __post_init__(self) -> None:
        if sys.platform == "win32":
            raise InputError("tests are run under limits that Windows does not have. Use Linux, macOS or WSL")

    @property
    def question(self) -> str:
        if self.given:
            return f"Complete this function.\n\n{FENCE}python\n{self.given}{FENCE}"
        return f"{self.text}\nThe code must pass this test:\n{self.example}"

    @property
    def opening(self) -> str:
        return super().opening + self.given

    def answer(self, solution: str) -> str:
        return self.given + solution


@dataclass
class AnswerChecker:
    """Checks answers against gold answers, and programs against their tests. It is no security sandbox."""

    test_time_limit: float = 10.0
    memory_limit: int = 1024
    grader: Grader = field(default_factory=Grader, compare=False)

    def is_right(self, problem: SearchProblem, answer: str | None) -> bool | None:
        """Return None without a gold answer or tests. What is not decided in time is wrong, and is counted."""
        if not isinstance(problem, CodeProblem):
            return None if problem.gold_answer is None else bool(is_right(answer, problem.gold_answer, self.grader))
        if answer is None:
            return False
        seconds, megabytes = self.test_time_limit, self.memory_limit
        status = run_tests(problem.imports, answer, problem.tests, seconds=seconds, megabytes=megabytes).status
        if status not in ("passed", "failed"):
            self.grader.counts[f"programs_failed_by_{status}"] += 1
        return status == "passed"
