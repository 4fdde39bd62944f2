"""`Grader`: whether an answer equals the gold answer. Evaluation, selection, rollouts and search all ask it.

Numbers and words are decided here. Formulas go to math-verify, in a process that starts when the first one comes.
"""

import json
import logging
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from prmtrain.errors import brief
from prmtrain.verify import compare
from prmtrain.verify.extract import stated_answer
from prmtrain.verify.spelling import Spelling, read

__all__ = ["GRADING_VERSION", "Grader", "spelling_of"]

logger = logging.getLogger(__name__)

GRADING_VERSION = 2  # stored with results, since a job that continues keeps the verdicts that it had
Failure = Literal["in_time", "as_unreadable"]  # why an answer was not graded; the names of counts end with these
_SECONDS = 5.0
_CAUSES = {"in_time": "it takes too much time or memory", "as_unreadable": "one of them cannot be read"}


@lru_cache(maxsize=2**16)
def spelling_of(text: str) -> Spelling:
    """Read an answer. It may come as a whole solution that states it, as the gold answers of GSM8K and MATH do."""
    text = text.rpartition("####")[2]
    return read(stated_answer(text) or text)


class Grader:
    """Decides whether answers equal gold answers, and remembers its verdicts. Close it to end its process.

    `counts` has the number of answers that it was asked to grade, and of those that it could not, by cause.
    """

    def __init__(self, seconds: float = _SECONDS) -> None:
        self.counts: Counter[str] = Counter()
        self._seconds = seconds
        self._replies: dict[tuple[str, ...], Any] = {}
        self._warned: set[str] = set()
        self._process: subprocess.Popen[str] | None = None

    def is_right(self, answer: str | None, gold: str) -> bool:
        """Return the verdict, with an answer that cannot be graded as wrong."""
        return bool(self.verdict(answer, gold))

    def verdict(self, answer: str | None, gold: str) -> bool | None:
        """Return whether the answer is right, or None if it cannot be graded. Having no answer is wrong."""
        return result if isinstance(result := self.grade(answer, gold), bool) else None

    def grade(self, answer: str | None, gold: str) -> bool | Failure:
        """Return whether the answer is right, or why it cannot be graded. The first failure of each kind is logged."""
        if answer is None:
            return False
        self.counts["answers_graded"] += 1
        if not isinstance(result := self.equal(spelling_of(answer), spelling_of(gold)), bool):
            self.counts[f"answers_not_graded_{result}"] += 1
            if result not in self._warned:
                self._warned.add(result)
                message = "Cannot grade %s against the gold answer %s: %s. Such answers are counted as not graded."
                logger.warning(message, brief(answer), brief(gold), _CAUSES[result])
        return result

    def equal(self, answer: Spelling, gold: Spelling) -> bool | Failure:
        """Compare two answers. A second meaning counts if only one of them has any, so 50% is 50 but not 5000%."""
        pairs = [(answer, gold)]
        if (answer.also is None) != (gold.also is None):
            pairs.append((answer.also or answer, gold.also or gold))
        if gold.kind == "number" and re.fullmatch(r"[\d.,]+[mgshL]", answer.key):  # 5m is a length if 5 is wanted
            pairs = [(read(f"{answer.key[:-1]} {answer.key[-1]}"), gold)]
        results = [self._same(*pair) for pair in pairs]
        return True in results or results[0]

    def landmarks(self, answer: Spelling) -> list[float]:
        """Return numbers of which equal answers share one, nearly. Words have none: they are equal by their keys."""
        own: Any = []
        if answer.number is not None:
            own = [float(answer.number) if 1e-100 < abs(answer.number) < 1e308 else 0.0]
        elif answer.kind in ("formula", "time"):
            own = self._ask(answer.latex)
        if answer.kind == "unreadable" or not isinstance(own, list):
            self.counts["distinct_answers_voting_by_their_text_alone"] += 1
            return []
        return own + (self.landmarks(answer.also) if answer.also else [])

    def close(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None

    def _same(self, answer: Spelling, gold: Spelling) -> bool | Failure:
        kinds = {answer.kind, gold.kind}
        if not gold.key:
            return "as_unreadable"
        if not answer.key or (answer.unit and gold.unit and answer.unit != gold.unit):
            return False
        if answer.key == gold.key or (answer.written and answer.written == gold.written):
            return True
        if answer.number is not None and gold.number is not None:
            return compare.same_number(answer.number, gold.number, (answer.is_decimal, gold.is_decimal))
        if "unreadable" in kinds:
            return "as_unreadable"
        is_word = any(each.kind == "word" and (len(each.key) > 1 or "formula" not in kinds) for each in (answer, gold))
        if is_word or kinds == {"time"}:
            return False
        if self._replies.get((gold.latex,)) == "in_time":
            return "in_time"
        result: bool | Failure = self._ask(answer.latex, gold.latex)
        if result == "in_time":
            self._ask(gold.latex)  # if the gold answer is to blame, no other answer need wait for it
        return result

    def _ask(self, *formulas: str) -> Any:
        """Return the process's reply about one formula or two, or the failure."""
        if formulas not in self._replies:
            if self._process is None or self._process.poll() is not None:
                self._start()
            assert self._process is not None
            print(json.dumps(formulas), file=self._process.stdin, flush=True)
            reply = json.loads(self._line() or '"in_time"')
            self._replies[formulas] = "as_unreadable" if reply is None else reply
            if reply == "in_time" and len(formulas) == 2:
                self.counts["distinct_answers_not_graded_in_time"] += 1
        return self._replies[formulas]

    def _start(self) -> None:
        self.close()
        command = [sys.executable, "-P", "-W", "ignore", compare.__file__, str(self._seconds)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if (line := self._line().strip()) != "ready":
            self.close()
            is_missing = line.startswith(("ImportError", "ModuleNotFoundError"))
            advice = "Is math-verify installed?" if is_missing else "Is memory short, or limited by ulimit?"
            raise OSError(f"the grader's process did not start ({line or 'it ended without a message'}). {advice}")

    def _line(self) -> str:
        """Wait for the process's next line. Return "" if it has ended, so that the next formula starts another."""
        assert self._process is not None and self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            self.close()
        return line
