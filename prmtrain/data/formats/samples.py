"""Sampled solutions for best-of-N. They have outcomes or gold answers, often scores, and no step labels."""

from collections.abc import Iterable, Mapping
from typing import Any

from prmtrain.data.fields import fold
from prmtrain.data.formats.base import STEP_LISTS, Format, answer_text, get
from prmtrain.data.rows import Row
from prmtrain.errors import InputError, brief, counted
from prmtrain.types import Trace


def require_steps(traces: Iterable[Trace], name: str) -> None:
    """Raise `InputError` if any trace is one of PRM800K's samples that have scores but no steps."""
    if stepless := sum(trace.steps == ("",) and "is_correct" in trace.extra for trace in traces):
        raise InputError(f"{name} has {counted(stepless, 'sample')} without steps, which no model can score.")


class PRM800KScoredFormat(Format):
    """PRM800K's scored samples without their steps. Those that have steps are read in the trace format."""

    name = "prm800k_scored"
    precedence = 12
    fields = ("problem", "is_correct")
    unless = ("steps", "solution_steps")

    def read(self, row: Row) -> list[Trace]:
        if not (steps := get(row.fields, "steps", list, optional=True)):
            self.ledger.count("samples_without_steps")
        fields = row.fields
        extra = {key: value for key, value in fields.items() if key not in ("problem", "steps", "answer", "id")}
        name, answer = fields.get("id") or row.default_id, answer_text(fields, "answer")
        problem = get(fields, "problem", str)
        return [Trace(problem, steps or [""], id=name, answer=answer, extra=extra, origin=row.origin)]


class _ManyFormat(Format):
    """A format whose row holds a problem, in the first of its `fields`, and all the samples for it."""

    not_shared: tuple[str, ...] = ("solution", "gt_cot", "query", "system", "answer")  # with the samples, in `extra`

    def sample(self, row: Row, name: object, steps: list[str], extra: dict[str, Any], **known: Any) -> Trace:
        """Return one sample's trace. It has the row's single values beside its own `extra`, and the `known` fields."""
        keys = (key for key in row.fields if key not in self.fields + self.not_shared and not key.startswith("pred"))
        shared = {key: row.fields[key] for key in keys if isinstance(row.fields[key], str | int | float)}
        problem = self.problem(row, self.fields[0])
        return Trace(problem, steps, id=f"{row.default_id}/{name}", extra=shared | extra, origin=row.origin, **known)


class SearchAndLearnFormat(_ManyFormat):
    """Search and Learn's output. Steps end at blank lines, as they did for its scores, so a chat header is a step."""

    name = "search_and_learn"
    precedence = 9
    fields = ("problem", "completions", "scores")

    def read(self, row: Row) -> list[Trace]:
        texts, scores = _columns(row.fields, "completions", "scores")
        gold, traces = answer_text(row.fields, "answer"), []
        for place, (text, own) in enumerate(zip(texts, scores, strict=True)):
            steps = _text(text, f"completion {place}").split("\n\n")
            if not isinstance(own, list) or len(own) != len(steps):
                raise InputError(f"completion {place} has {len(steps)} steps, but its scores are {brief(own)}")
            traces.append(self.sample(row, place, steps, {"step_scores": own}, gold_answer=gold))
        return traces


class QwenSamplesFormat(_ManyFormat):
    """Qwen2.5-Math's evaluation output: `score` is each sample's outcome, and `pred_score` a reward model's logit."""

    name = "qwen_samples"
    precedence = 10
    fields = ("question", "response", "pred", "score")
    optional = ("pred_score", "gt")
    not_shared = (*_ManyFormat.not_shared, "gt")

    def read(self, row: Row) -> list[Trace]:
        rated = ["pred_score"] if "pred_score" in row.fields else []
        samples = zip(*_columns(row.fields, "response", "pred", "score", *rated), strict=True)
        traces, gold = [], answer_text(row.fields, "gt")
        for place, (text, pred, correct, *rewards) in enumerate(samples):
            if not isinstance(correct, bool):
                raise InputError(f"'score' must hold true or false for each sample, not {brief(correct)}")
            extra = {"pred_score": _unwrapped(rewards[0])} if rated else {}
            steps = _text(text, f"response {place}").split("\n\n")
            answer = None if pred in (None, "") else str(pred)
            traces.append(self.sample(row, place, steps, extra, answer=answer, gold_answer=gold, correct=correct))
        return traces


class GSM8KSolutionsFormat(_ManyFormat):
    """GSM8K's model solutions: one object for each generator. Every line is a step, and the last reads `A: ...`."""

    name = "gsm8k_solutions"
    precedence = 11
    fields = ("question", "ground_truth")

    @classmethod
    def fits(cls, own: Mapping[str, type], row: Mapping[str, type]) -> bool:
        return (
            own["ground_truth"] is not dict
            and dict in row.values()
            and not any(row[key] is list and fold(key) in STEP_LISTS for key in row)
        )

    def read(self, row: Row) -> list[Trace]:
        gold, traces = _after_a(get(row.fields, "ground_truth", str)), []
        for name, sample in row.fields.items():
            if isinstance(sample, dict):
                text, correct = get(sample, "solution", str, within=name), get(sample, "is_correct", bool, within=name)
                known = {"answer": _after_a(text), "gold_answer": gold, "correct": correct}
                scores = {key: value for key, value in sample.items() if fold(key) not in ("solution", "is_correct")}
                traces.append(self.sample(row, name, text.split("\n"), {"generator": name, **scores}, **known))
        if not traces:
            raise InputError("the row has no object with a 'solution' and 'is_correct'")
        return traces


def _unwrapped(score: Any) -> Any:
    return score[0] if isinstance(score, list) and len(score) == 1 else score


def _after_a(text: str) -> str | None:
    """Return the answer on a last line that reads `A: ...`, or None."""
    last = text.rpartition("\n")[2]
    return last.removeprefix("A:").strip() if last.startswith("A:") else None


def _columns(fields: Any, *keys: str) -> list[list[Any]]:
    """Return the lists under `keys`, which must all have one item for each sample."""
    columns = [get(fields, key, list) for key in keys]
    if len({len(column) for column in columns}) > 1 or not columns[0]:
        sizes = ", ".join(f"{len(column)} in {key!r}" for key, column in zip(keys, columns, strict=True))
        raise InputError(f"there must be one item for each sample, and at least one, but there are {sizes}")
    return columns


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {brief(value)}")
    return value
