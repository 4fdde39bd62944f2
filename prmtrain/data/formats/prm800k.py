"""PRM800K, as OpenAI released it, as one row per candidate step, and as one row per solution.

The first two give one trace for the path that the labeller followed, and one for each other candidate, in which the
shared earlier steps are unlabelled. So every rating is supervised exactly once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from prmtrain.config.recipe import PRM800KOptions
from prmtrain.data.formats.base import Format, answer_text, get, get_integer, member
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, counted
from prmtrain.types import Label, Trace

_RATINGS: dict[int | None, Label] = {1: True, 0: "neutral", -1: False, None: None}
_ANSWER_HEADING = "# Answer"
_GOLD = "ground_truth_answer"


@dataclass(frozen=True, slots=True)
class _Candidate:
    text: str
    label: Label
    flagged: bool = False


class RawFormat(Format):
    """OpenAI's release: a row has every rated candidate for each step of one solution."""

    name = "prm800k"
    precedence = 4
    fields = ("question", "label")
    optional = ("is_quality_control_question", "is_initial_screening_question")
    options = PRM800KOptions()  # the parser replaces them with the recipe's

    @classmethod
    def fits(cls, own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        return dict in own.values()

    def read(self, row: Row) -> list[Trace]:
        question, verdict = get(row.fields, "question", dict), get(row.fields, "label", dict)
        generated = get(question, "pre_generated_steps", list, optional=True, within="question") or []
        steps = get(verdict, "steps", list, within="label")
        levels = [_level(step, index, generated) for index, step in enumerate(steps)]
        if self._drops(row.fields, verdict):
            self.ledger.drop("labels_in_dropped_rows", sum(c.label is not None for level, _ in levels for c in level))
            return []
        while levels and not levels[-1][0]:
            levels.pop()
        if not levels:
            self.ledger.count("rows_without_steps")
            return []
        for index, (_, followed) in enumerate(levels[:-1]):
            if followed is None:
                raise InputError(f"label.steps[{index}] has no chosen completion, yet later steps follow it")
        # The release does not say what this field of a human-written step means.
        written = [human for step in steps if isinstance(human := member(step, "human_completion"), dict)]
        corrected = sum(member(human, "corrected_rating") is not None for human in written)
        self.ledger.count("corrected_ratings_not_used", corrected)

        path: list[_Candidate] = []
        history: list[_Candidate] = []  # the path without its labels
        alternatives = []
        for index, (candidates, followed) in enumerate(levels):
            candidates = [self._apply_flag(candidate) for candidate in candidates]
            for place, candidate in enumerate(candidates):
                if place == followed:
                    path.append(candidate)
                    history.append(_Candidate(candidate.text, None))
                else:
                    alternatives.append(_trace(row, [*history[:index], candidate], f"/{index}.{place}"))
        path += self._unrated_tail(path, generated)
        return self.scale.rated([_trace(row, path, ""), *alternatives] if path else alternatives)

    def _drops(self, fields: dict[str, Any], verdict: dict[str, Any]) -> bool:
        """Return whether the options leave this row out, and count the row under each kind that they name."""
        reason = get(verdict, "finish_reason", str, optional=True, within="label")
        applies = {
            "quality_control": get(fields, "is_quality_control_question", bool, optional=True),
            "screening": get(fields, "is_initial_screening_question", bool, optional=True),
            "bad_problem": reason == "bad_problem",
            "give_up": reason == "give_up",
        }
        kinds = [kind for kind in applies if applies[kind]]
        if dropping := [kind for kind in kinds if getattr(self.options, kind) == "drop"]:
            self.ledger.drop(f"{dropping[0]}_rows_dropped")
            return True
        for kind in kinds:
            self.ledger.count(f"{kind}_rows_kept")
        return False

    def _apply_flag(self, candidate: _Candidate) -> _Candidate:
        """Return the candidate, without its label if it was flagged and the options do not keep those."""
        if not candidate.flagged:
            return candidate
        keep = self.options.flagged == "keep"
        self.ledger.count("flagged_steps_kept" if keep else "flagged_steps_unlabelled")
        return candidate if keep else replace(candidate, label=None)

    def _unrated_tail(self, path: list[_Candidate], generated: list[str]) -> list[_Candidate]:
        """Return the generated steps after the last rated one, if the options keep them. Phase 2 stops at an error."""
        tail = generated[len(path) :]
        continues_path = [step.text for step in path] == generated[: len(path)]
        if self.options.unrated_tail != "keep" or not continues_path:
            self.ledger.drop("unrated_tail_steps_dropped", len(tail))
            return []
        self.ledger.count("unrated_tail_steps_kept", len(tail))
        return [_Candidate(text, None) for text in tail]


def _level(step: Any, index: int, generated: list[str]) -> tuple[list[_Candidate], int | None]:
    """Return the candidates for one step, and the index of the one that the solution continues from, if any."""
    within = f"label.steps[{index}]"
    completions = get(step, "completions", list, optional=True, within=within) or []
    candidates = [_candidate(item, f"{within}.completions[{place}]") for place, item in enumerate(completions)]
    followed = get_integer(step, "chosen_completion", optional=True, within=within)
    if followed is not None and not 0 <= followed < len(candidates):
        raise InputError(
            f"{within}.chosen_completion is {followed}, but it has {counted(len(candidates), 'completion')}"
        )
    if (human := member(step, "human_completion")) is not None:
        written = _candidate({"text": human} if isinstance(human, str) else human, f"{within}.human_completion")
        candidates.append(replace(written, label=True) if written.label is None else written)
        followed = len(candidates) - 1 if followed is None else followed
    if followed is None and index < len(generated):  # phase 2 chooses nothing at the error
        followed = next((place for place, item in enumerate(candidates) if item.text == generated[index]), None)
    return candidates, 0 if followed is None and len(candidates) == 1 else followed


def _candidate(fields: Any, within: str) -> _Candidate:
    flagged = get(fields, "flagged", bool, optional=True, within=within)
    return _Candidate(get(fields, "text", str, within=within), _rating(fields, within), bool(flagged))


def _rating(fields: dict[str, Any], within: str = "") -> Label:
    rating = get_integer(fields, "rating", optional=True, within=within)
    if rating not in _RATINGS:
        raise InputError(f"the rating{within and f' of {within}'} is {rating}; expected -1, 0, 1 or null")
    return _RATINGS[rating]


def _trace(row: Row, path: list[_Candidate], id_suffix: str) -> Trace:
    question = row.fields["question"]
    trace = Trace(
        get(question, "problem", str, within="question"),
        [step.text for step in path],
        [step.label for step in path],
        id=row.default_id + id_suffix,
        gold_answer=answer_text({_GOLD: member(question, _GOLD)}, _GOLD),
        origin=row.origin,
    )
    _, heading, answer = path[-1].text.rpartition(_ANSWER_HEADING)
    return _with_outcome(trace, answer.strip() if heading else None)


def _with_outcome(trace: Trace, answer: str | None) -> Trace:
    """Return the trace with its final answer and outcome.

    The answer is correct if it is the gold answer letter for letter. Otherwise the last rating decides.
    """
    if answer is None:
        return trace
    last = next((label for label in reversed(trace.labels) if label is not None), None)
    verdict = False if last is False else True if trace.labels[-1] is True else None
    return replace(trace, answer=answer, correct=answer == trace.gold_answer or verdict)


class CandidateFormat(Format):
    """One row for each candidate step, with the steps before it.

    Preferred rows that continue one another are joined into one trace. In any other order each label still counts once.
    """

    name = "prm800k_candidates"
    precedence = 5
    fields = ("instruction", "responses", "next_response", "rating")
    roles: ClassVar = {"instruction": "problem"}
    optional = ("is_human_response", "is_solution", "is_preferred_response")
    _path: Trace | None = None  # the preferred rows joined so far

    def read(self, row: Row) -> list[Trace]:
        fields = row.fields
        history = get(fields, "responses", list)
        steps = [*history, get(fields, "next_response", str)]
        label = _rating(fields)
        if label is None and get(fields, "is_human_response", bool, optional=True):
            label = True
        trace = self.trace(row, self.problem(row, "instruction"), steps, [None] * len(history) + [label])
        (trace,) = self.scale.rated([_with_outcome(trace, trace.answer)])
        if not get(fields, "is_preferred_response", bool, optional=True):
            return [trace]
        path = self._path
        if path is not None and (path.problem, path.steps) == (trace.problem, trace.steps[:-1]):
            self._path = replace(trace, labels=[*path.labels, trace.labels[-1]])
            return []
        finished, self._path = self.finish(), trace
        return finished

    def finish(self) -> list[Trace]:
        return [] if self._path is None else [self._path]


class FlatFormat(Format):
    """One row for each solution. Rating stops at `first_error`, counted from 1, and later steps are unlabelled."""

    name = "prm800k_flat"
    precedence = 13
    fields = ("problem", "steps", "ratings", "first_error")
    roles: ClassVar = {"problem": "problem"}
    optional = ("truth",)
    unless = ("labels", "label")

    def read(self, row: Row) -> list[Trace]:
        steps, ratings = self.steps(row, "steps"), get(row.fields, "ratings", list)
        labels = [_rating({"rating": rating}, f"ratings[{place}]") for place, rating in enumerate(ratings)]
        if labels and labels[-1] is False:
            labels += [None] * (len(steps) - len(labels))
        trace = self.trace(row, self.problem(row, "problem"), steps, labels)
        error = labels.index(False) + 1 if False in labels else None
        if (stated := get_integer(row.fields, "first_error", optional=True)) != error:
            raise InputError(f"'first_error' is {stated}, but the ratings give {error}, counting from 1")
        trace = replace(trace, gold_answer=answer_text(row.fields, "truth") or trace.gold_answer)
        return self.scale.rated([_with_outcome(trace, trace.answer) if trace.correct is None else trace])
