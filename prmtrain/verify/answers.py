"""Final answers: finding them in a solution, comparing them cheaply, and grading them with math-verify.

Grading runs in a process of its own, which ends when an answer takes too long: an alarm cannot interrupt 9^{9^{9}}.
That process runs this file as a script. Unlike multiprocessing, it therefore never imports the caller's main module,
and works from a notebook or another worker.

Only math-verify's LaTeX grammar is used. Its parser of plain expressions evaluates text, so it is left out.
"""

import faulthandler
import json
import logging
import os
import re
import subprocess
import sys
from collections import Counter
from fractions import Fraction
from functools import lru_cache

_SECONDS = 5.0
_START_SECONDS = 120.0
_MEMORY_BYTES = 4 * 2**30
_BRACE = re.compile(r"\\.|[{}]")
_SPACE = re.compile(r"(?<=\d)(,(?=\s+\d{3})|)\s+(?=\d)|\s+")  # 7 3/4 is not 73/4, nor is 1, 100 1,100
_DECORATION = re.compile(r"\\left|\\right|\\[!,; ]|\\?\$|(?<=\\)[dt](?=frac)")
_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3}){1,9}|\d{1,30})(\.\d{0,30})?|-?\.\d{1,30}")
_STATED = re.compile(r"[Aa]nswer(?: is)?:?\s{0,9}(?:\$|\\\()([^$\n]{1,200}?)(?:\$(?!\d)|\\\))")
_ANY_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+|/\d+)?")
_FRACTION = re.compile(r"(-?)(?:\\frac\{(-?\d{1,30})\}\{([1-9]\d{0,30})\}|(\d{1,30})/([1-9]\d{0,30}))")
# The ways in which GSM8K, its model solutions, PRM800K and Math-Shepherd end a solution.
_CLOSING = re.compile(
    r"(?:[Aa]nswer is\b(?! not \W?\d):?|^(?:Final )?[Aa]nswer:|^# Answer|^####(?= *[-$]?\d[\d,.]*\Z)|^A:)", re.MULTILINE
)
_INTEGER = re.compile(r"-?\d+")
_RATIONAL = re.compile(r"-?\d+(/\d+)?")


def boxed(text: str) -> str | None:
    """Return the content of the last `\\boxed{...}`, or None."""
    if (start := text.rfind(r"\boxed{")) < 0:
        return None
    start, depth = start + len(r"\boxed{"), 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()].strip() or None
    return None


def unboxed(text: str) -> str | None:
    """Return the answer of a solution without a box: a formula after its last "answer is", or else its last number."""
    stated = _STATED.findall(text)
    return next(reversed(stated or _ANY_NUMBER.findall(text)), None)


@lru_cache(maxsize=2**16)
def normal_form(answer: str) -> str:
    """Return a text that is equal for answers that differ only in spacing, sizing or the way a number is written."""
    text = _SPACE.sub(lambda gap: "" if gap[1] is None else gap[1] + " ", _DECORATION.sub("", answer))
    if _NUMBER.fullmatch(text):
        return str(Fraction(text.replace(",", "")))
    if match := _FRACTION.fullmatch(text):
        return str(Fraction(int(match[2] or match[4]), int(match[3] or match[5])) * (-1 if match[1] else 1))
    return text


class Grader:
    """Decides whether answers equal gold answers, and remembers its verdicts. Close it to end its process.

    `counts` has the number of answers that were graded, and of those that ran out of time and so count as wrong.
    """

    def __init__(self, seconds: float = _SECONDS) -> None:
        self.counts: Counter[str] = Counter()
        self._seconds = seconds
        self._verdicts: dict[tuple[str, str], bool | None] = {}
        self._process: subprocess.Popen[str] | None = None

    def is_right(self, answer: str, gold: str) -> bool:
        return bool(self.verdict(answer, gold))

    def verdict(self, answer: str, gold: str) -> bool | None:
        """Return whether the answer is right, or None if grading ran out of time or memory."""
        key = normal_form(answer), normal_form(gold)
        if key[0] != key[1] and key not in self._verdicts:
            self._verdicts[key] = self._ask(answer, gold)
        self.counts["answers_graded"] += 1
        return key[0] == key[1] or self._verdicts[key]

    def close(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()
            self._process = None

    def _ask(self, answer: str, gold: str) -> bool | None:
        if self._process is None:
            command = [sys.executable, "-P", __file__, str(self._seconds)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            if not self._reply():
                raise OSError("the grader's process did not start; is math-verify installed?")
        print(json.dumps([answer, gold]), file=self._process.stdin, flush=True)
        if reply := self._reply():
            return reply == "true\n"
        self.counts["distinct_answers_not_graded_in_time"] += 1
        return None

    def _reply(self) -> str:
        """Wait for the process's next line. Return "" if it has ended, so that the next answer starts another."""
        assert self._process is not None and self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            self.close()
        return line


def _serve(seconds: float) -> None:
    """Be the grader's process: answer each line of [answer, gold] with true or false, or exit after `seconds`.

    faulthandler's watchdog is a C thread, so it ends the process even while one long C call holds the interpreter.
    """
    nowhere = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(_START_SECONDS, exit=True, file=nowhere)
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))

    @lru_cache(maxsize=64)
    def parsed(text: str) -> object:
        return parse(rf"\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)

    parsed(r"\frac{x}{2}")  # the first one builds the grammar
    faulthandler.cancel_dump_traceback_later()
    print("ready", flush=True)
    for line in sys.stdin:
        answer, gold = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
        right = bool(verify(parsed(gold), parsed(answer), timeout_seconds=None))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(right), flush=True)


def stated_answer(text: str, gold: str) -> str | None:
    """Return the answer that a solution declares: in its last box, or on its last line after a closing phrase.

    Only the form of `gold` is used: if it is a number, the answer's unit is left out.
    """
    if (answer := boxed(text)) is not None:
        return answer
    *before, rest = _CLOSING.split(text.rstrip())
    if not before or "\n" in (rest := rest.strip()):
        return None
    if _RATIONAL.fullmatch(normal_form(gold)) and "\\" not in rest and "^" not in rest:
        return unboxed(f"answer is {rest}")  # the number without its unit
    formula = re.search(r"\$([^$]+)\$|\\\((.+)\\\)", rest)
    return (formula[1] or formula[2] if formula else rest.strip("*. ")) or None


def final_answer(text: str, gold: str) -> str | None:
    """Return the declared answer or, failing that, a guess such as the solution's last number."""
    return stated_answer(text, gold) or unboxed(text)


def is_right(answer: str | None, gold: str, grader: Grader) -> bool | None:
    """Return whether the answer equals the gold answer, or None if the grader ran out of time."""
    if answer is None:
        return False
    forms = normal_form(answer), normal_form(gold)
    if all(map(_INTEGER.fullmatch, forms)):  # most answers, and then no grader needs to start
        return forms[0] == forms[1]
    return grader.verdict(answer, gold)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
