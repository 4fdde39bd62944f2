"""Final answers: finding them in a solution, comparing them cheaply, and grading them with math-verify.

Grading runs in a process of its own, which is killed when it takes too long: an alarm cannot interrupt 9^{9^{9}}.
Only math-verify's LaTeX grammar is used. Its parser of plain expressions evaluates text, so it is left out.
"""

import json
import logging
import queue
import re
import subprocess
import sys
import threading
from collections import Counter
from fractions import Fraction
from functools import lru_cache
from typing import IO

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


def boxed(text: str) -> str | None:
    """What the last `\\boxed{...}` holds."""
    if (start := text.rfind(r"\boxed{")) < 0:
        return None
    start, depth = start + len(r"\boxed{"), 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()].strip() or None
    return None


def unboxed(text: str) -> str | None:
    """The answer of a solution with no box: a formula right after its last "answer is", or else its last number."""
    stated = _STATED.findall(text)
    return next(reversed(stated or _ANY_NUMBER.findall(text)), None)


@lru_cache(maxsize=2**16)
def normal_form(answer: str) -> str:
    """Equal for answers that differ only in spacing, sizing commands or the way a number is written."""
    text = _SPACE.sub(lambda gap: "" if gap[1] is None else gap[1] + " ", _DECORATION.sub("", answer))
    if _NUMBER.fullmatch(text):
        return str(Fraction(text.replace(",", "")))
    if match := _FRACTION.fullmatch(text):
        return str(Fraction(int(match[2] or match[4]), int(match[3] or match[5])) * (-1 if match[1] else 1))
    return text


class Grader:
    """`counts` has the answers that were graded, and those that ran out of time and so count as wrong."""

    def __init__(self, seconds: float = _SECONDS) -> None:
        self.counts: Counter[str] = Counter()
        self._seconds = seconds
        self._verdicts: dict[tuple[str, str], bool | None] = {}
        self._process: subprocess.Popen[str] | None = None
        self._replies: queue.Queue[str] = queue.Queue()

    def is_right(self, answer: str, gold: str) -> bool:
        return bool(self.verdict(answer, gold))

    def verdict(self, answer: str, gold: str) -> bool | None:
        """None when time ran out."""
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
        process = self._process or self._start()
        assert process.stdin is not None
        process.stdin.write(json.dumps([answer, gold]) + "\n")
        process.stdin.flush()
        if reply := self._reply(self._seconds):
            return reply == "true\n"
        self.counts["distinct_answers_not_graded_in_time"] += 1
        self.close()
        return None

    def _start(self) -> "subprocess.Popen[str]":
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, text=True)
        self._replies = queue.Queue()
        threading.Thread(target=_forward, args=(self._process.stdout, self._replies), daemon=True).start()
        if not self._reply(_START_SECONDS):
            self.close()
            raise OSError("the grader's process did not start; is math-verify installed?")
        return self._process

    def _reply(self, seconds: float) -> str:
        try:
            return self._replies.get(timeout=seconds)
        except queue.Empty:
            return ""


def _forward(stream: IO[str], replies: "queue.Queue[str]") -> None:
    try:
        for line in stream:
            replies.put(line)
    except ValueError:  # closed under us
        pass
    replies.put("")


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))

    @lru_cache(maxsize=64)
    def parsed(text: str) -> object:
        return parse(rf"\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)

    parsed(r"\frac{x}{2}")  # the first one builds the grammar
    print("ready", flush=True)
    for line in sys.stdin:
        answer, gold = json.loads(line)
        print(json.dumps(bool(verify(parsed(gold), parsed(answer), timeout_seconds=None))), flush=True)


if __name__ == "__main__":
    _serve()
