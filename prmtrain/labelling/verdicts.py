"""What the labellers of proofs share: a checker's verdict on a step, and how verdicts become labels.

A step that the checker cannot decide is left unlabelled, and never called wrong.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from prmtrain.errors import InputError
from prmtrain.labelling.base import RECORD, Labelled, PolicyLabeller
from prmtrain.labelling.runner import RunOptions
from prmtrain.policy import Prompt
from prmtrain.types import Trace

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether a step is valid, or None if that is unknown. `cause` is a word that is counted; `detail` is free text."""

    valid: bool | None
    cause: str | None = None
    detail: str | None = None
    counter_model: Mapping[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        name = {True: "valid", False: "invalid", None: "unknown"}[self.valid]
        fields = {"verdict": name, "cause": self.cause, "detail": self.detail, "counter_model": self.counter_model}
        return {key: value for key, value in fields.items() if value is not None}


VALID = Verdict(True)
NOT_REACHED = Verdict(None, "unfinished")


def together(parts: Sequence[Verdict]) -> Verdict:
    """Return the verdict on a step of several parts, which is that on its worst part."""
    return min(parts, key=lambda part: ((False, None, True).index(part.valid), part.cause is None))


class ProofLabeller(PolicyLabeller):
    """A labeller that checks proofs, which are given or sampled from a policy. It declares these two fields."""

    samples: int | None  # of proofs for each item, with a policy
    seconds: float  # the run's time limit, which the solver divides between the steps

    def _prepared(self, options: RunOptions) -> Self:
        if self.samples and self.policy is None:
            raise InputError("--samples has no effect without --policy.")
        samples = None if self.policy is None else self.samples or 1
        return replace(self, samples=samples, seconds=options.time_limit)  # type: ignore[type-var]

    def _sample(self, prompt: Prompt, read: Callable[[str], T | None], unreadable: str) -> tuple[list[T], Counter[str]]:
        """Return the proofs that `read` finds in the policy's replies, and the counts of the replies without one."""
        proofs = []
        dropped = Counter[str]()
        for reply in self.sampler.sample([replace(prompt, n=self.samples or 1)])[0]:
            if proof := read(reply.text):
                proofs.append(proof)
            else:
                dropped["samples_dropped_as_cut_off" if reply.finish == "length" else unreadable] += 1
        return proofs, dropped


def as_checked(
    traces: Sequence[Trace], checked: Iterable[tuple[Trace, Sequence[Verdict]]], counts: Counter[str], **record: Any
) -> Iterator[Labelled]:
    """Yield all the traces, first unlabelled and then again as `checked` gives the verdicts on each one.

    So a time-out keeps every proof, with the labels that were known by then. `record` goes into each trace's record.
    """

    def joined() -> Labelled:
        return Labelled([trace for trace, _ in results], sum((own for _, own in results), counts))

    results = [_with_verdicts(trace, [NOT_REACHED] * len(trace.steps), record) for trace in traces]
    yield joined()
    for at, (trace, verdicts) in enumerate(checked):
        results[at] = _with_verdicts(trace, verdicts, record)
        yield joined()


def _with_verdicts(trace: Trace, verdicts: Sequence[Verdict], record: dict[str, Any]) -> tuple[Trace, Counter[str]]:
    """Return the trace with the verdicts as its labels, and the counts of their causes."""
    labels = [verdict.valid for verdict in verdicts]
    counts = Counter(
        f"steps_{'unknown_' if verdict.valid is None else ''}{verdict.cause}"
        for verdict in verdicts
        if verdict.cause is not None and verdict.valid is not False
    )
    record = record | {"steps": [verdict.to_dict() for verdict in verdicts]}
    if changed := sum(old is not None and old != new for old, new in zip(trace.labels, labels, strict=True)):
        counts["input_labels_changed"] = changed
        record["input_labels"] = list(trace.labels)
    return replace(trace, labels=labels, extra={**trace.extra, RECORD: record}), counts
