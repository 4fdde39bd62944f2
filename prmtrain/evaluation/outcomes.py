"""Each trace's answer and outcome, and which of a problem's answers vote together.

Shapes: N traces.
"""

import math
from array import array
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError, brief
from prmtrain.types import Trace
from prmtrain.verify.answers import Grader, spelling_of
from prmtrain.verify.extract import last_box, last_number, own_answer, stated_answer
from prmtrain.verify.votes import Ballots

_PRM800K_FIELDS = {"prm_score", "orm_score", "rating_probs"}


def outcome_of(trace: Trace, grader: Grader, ledger: Ledger) -> tuple[str | None, float]:
    """Return a trace's final answer, if it has one, and its outcome: 1, 0, or NaN if that is unknown.

    An outcome that the row states is used as it is. Otherwise the answer is graded, and having none is wrong.
    """
    extra, answer, gold, stated = trace.extra, trace.answer, _gold(trace), _stated_outcome(trace)
    if answer is None and extra.get("given_answer") is not None:
        answer = str(extra["given_answer"])
    if answer is not None and not stated:
        answer = own_answer(answer, gold, trace.steps[-1])
    elif answer is None and (extra.get("is_correct") is None or _PRM800K_FIELDS.isdisjoint(extra)):
        answer = stated_answer(text := "\n".join(trace.steps))
        # If it states none, a labelled trace is a prefix, and a sample with `is_correct` is answerless.
        if answer is None and gold is not None and not _is_labelled(trace) and extra.get("is_correct") is None:
            answer = last_number(text)
        if answer is not None and last_box(text) is None:
            ledger.count("answers_taken_from_unboxed_text")
    if stated is not None:
        return answer, stated
    if gold is None or (answer is None and _is_labelled(trace)):
        return answer, math.nan
    return answer, float(grader.is_right(answer, gold))


class Outcomes:
    """Collects the answers and outcomes of an input's traces. It keeps the text of each different answer once.

    Many files call the gold answer `answer`. That shows only over the whole input: the field never varies within a
    problem, though the solutions end differently. Until it does vary, what each solution itself says is kept as well.
    """

    def __init__(self, grader: Grader, ledger: Ledger) -> None:
        self._grader, self._ledger = grader, ledger
        self._texts: dict[str | None, int] = {None: 0}
        self._problems, self._answers, self._correct = array("q"), array("q"), array("d")
        self._fields: dict[int, str] | None = {}  # by problem, the `answer` field while it may be the gold answer
        self._written: list[tuple[int, int, bool, bool]] = []  # trace, its own answer, is that stated, is the outcome

    def add(self, trace: Trace, problem: int) -> str | None:
        """Add a trace of the problem with this number, and return its answer. A bad one raises `InputError`."""
        answer, correct = outcome_of(trace, self._grader, self._ledger)
        if self._fields is not None and (field := trace.answer) is not None:
            if self._fields.setdefault(problem, field) != field or _gold(trace) not in (None, field):
                self._fields, self._written = None, []
            else:
                stated = stated_answer(text := "\n".join(trace.steps))
                own = self._number(stated or (None if _is_labelled(trace) else last_number(text)))
                self._written.append((len(self._problems), own, stated is not None, _stated_outcome(trace) is not None))
        self._problems.append(problem)
        self._answers.append(self._number(answer))
        self._correct.append(correct)
        return answer

    def finish(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the [N] ballots, which are -1 without an answer, and the [N] outcomes."""
        texts = list(self._texts)
        if self._fields and self._field_is_gold(self._fields, texts):
            self._use_written(self._fields, texts)
        problems, correct = np.array(self._problems, dtype=np.int64), np.array(self._correct)
        # However a problem's votes fall, the result is the same unless some samples are right and some wrong.
        is_contested = np.isin(problems, np.intersect1d(problems[correct == 1], problems[correct == 0]))
        ballots = np.array(self._answers, dtype=np.int64) - 1
        voters = np.flatnonzero(is_contested & (ballots >= 0))
        voters = voters[np.argsort(problems[voters], kind="stable")]
        for own in np.split(voters, np.flatnonzero(np.diff(problems[voters])) + 1):
            answers, ballot_of, first = ballots[own].tolist(), Ballots(self._grader), dict[str, int]()
            joined = {each: first.setdefault(ballot_of(str(texts[each + 1])), each) for each in dict.fromkeys(answers)}
            ballots[own] = [joined[each] for each in answers]
        return ballots, correct

    def _number(self, answer: str | None) -> int:
        return self._texts.setdefault(answer, len(self._texts))

    def _field_is_gold(self, fields: dict[int, str], texts: list[str | None]) -> bool:
        """Return whether some problem's solutions end differently, and their outcomes or stated answers bear it out."""
        by_problem = defaultdict(list)
        for entry in self._written:
            by_problem[self._problems[entry[0]]].append(entry)
        for problem, entries in by_problem.items():
            if len({own for _, own, _, _ in entries}) < 2:
                continue
            if len({self._correct[at] for at, _, _, has_outcome in entries if has_outcome}) > 1:
                return True
            stated = {str(texts[own]) for _, own, is_stated, _ in entries if is_stated}
            if any(self._grader.equal(spelling_of(each), spelling_of(fields[problem])) is False for each in stated):
                return True
        return False

    def _use_written(self, fields: dict[int, str], texts: list[str | None]) -> None:
        self._ledger.warn(
            "The field 'answer' seems to hold the gold answer: it is the same for solutions that end differently. "
            "It is read as that, and each sample's answer is taken from its text. To say so, give "
            "--column gold_answer=answer."
        )
        self._ledger.count("answer_fields_read_as_gold", len(self._written))
        for at, own, _, has_outcome in self._written:
            self._answers[at] = own
            if not has_outcome:
                self._correct[at] = self._grader.is_right(texts[own], fields[self._problems[at]])


def _gold(trace: Trace) -> str | None:
    """Return the gold answer, also under PRM800K's name for it, or None if it is missing or blank."""
    gold = trace.gold_answer or trace.extra.get("ground_truth_answer")
    return str(gold) if gold is not None and str(gold).strip() else None


def _stated_outcome(trace: Trace) -> float | None:
    stated = trace.extra.get("is_correct") if trace.correct is None else trace.correct
    if stated not in (0, 1, None):
        raise InputError(f"'is_correct' must be true or false, not {brief(stated)}")
    return None if stated is None else float(stated)


def _is_labelled(trace: Trace) -> bool:
    return any(label is not None for label in trace.labels)
