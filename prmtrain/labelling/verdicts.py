"""What a verifier says of a step, and how that becomes a label. Unknown never does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prmtrain.labelling.runner import Result
from prmtrain.types import Trace


@dataclass(frozen=True, slots=True)
class Verdict:
    """`cause` is one of a few words, and is counted; `detail` is for the reader."""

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
    """A step of several parts is as good as its worst."""
    return min(parts, key=lambda part: ((False, None, True).index(part.valid), part.cause is None))


def labelled(trace: Trace, verdicts: Sequence[Verdict], **record: Any) -> Result:
    """The trace with the verdicts as its labels. Steps past the last verdict are unlabelled."""
    verdicts = [*verdicts, *[NOT_REACHED] * (len(trace.steps) - len(verdicts))]
    labels = [verdict.valid for verdict in verdicts]
    counts = Counter(
        f"steps_{'unknown_' if verdict.valid is None else ''}{verdict.cause}"
        for verdict in verdicts
        if verdict.cause is not None and verdict.valid is not False
    )
    record["steps"] = [verdict.to_dict() for verdict in verdicts]
    if changed := sum(old is not None and old != new for old, new in zip(trace.labels, labels, strict=True)):
        counts["input_labels_changed"] = changed
        record["input_labels"] = list(trace.labels)
    return Result([replace(trace, labels=labels, extra={**trace.extra, "labelling": record})], counts)


def joined(results: Sequence[Result]) -> Result:
    counts: Counter[str] = Counter()
    for result in results:
        counts.update(result.counts)
    return Result([trace for result in results for trace in result.traces], counts)
