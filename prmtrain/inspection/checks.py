"""What `inspect` looks for in traces: repeats, conflicting ratings, and problems that an evaluation set has too.

Traces are compared by 64-bit hashes, so their text need not fit in memory.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from prmtrain.data.holdout import text_key
from prmtrain.types import CLASSES, Trace, class_of

_EXAMPLES = 3


def duplicates(traces: Sequence[Trace]) -> dict[str, Any]:
    """The traces with the problem, steps and labels of an earlier one."""
    keys = np.fromiter((hash((text_key(t.problem), t.steps, t.labels)) for t in traces), np.int64, len(traces))
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[kinds] != np.arange(len(keys))).tolist()
    examples = [
        {"row": traces[at].origin, "first": traces[int(firsts[kinds[at]])].origin} for at in repeats[:_EXAMPLES]
    ]
    return {"traces": len(repeats), "examples": examples}


def conflicts(traces: Sequence[Trace]) -> dict[str, Any]:
    """The steps that, with the same problem and history, are labelled with more than one class."""
    table = array("q")
    for index, trace in enumerate(traces):
        path = hash(trace.problem)
        for step, (text, label) in enumerate(zip(trace.steps, trace.labels, strict=True)):
            path = hash((path, text))
            if label is not None:
                table.extend((path, class_of(label), index, step))
    paths, classes, owners, steps = np.frombuffer(table, np.int64).reshape(-1, 4).T
    _, firsts, kinds = np.unique(paths, return_index=True, return_inverse=True)
    dissent = np.flatnonzero(classes != classes[firsts[kinds]])
    found = np.sort(dissent[np.unique(kinds[dissent], return_index=True)[1]])  # the first of each step
    examples = [
        {
            "step": int(steps[at]),
            "text": traces[int(owners[at])].steps[steps[at]],
            "rows": {CLASSES[classes[each]]: traces[int(owners[each])].origin for each in (firsts[kinds[at]], at)},
        }
        for at in found[:_EXAMPLES]
    ]
    return {"steps": len(found), "examples": examples}


def overlap(trained: Iterable[str], held: Iterable[str]) -> dict[str, Any]:
    """The problems of `held` that are among `trained`, but for spacing, letter case and dollar signs."""
    known, problems = set(map(_loose_key, trained)), {_loose_key(problem): problem for problem in held}
    shared = [problem for key, problem in problems.items() if key in known]
    return {"problems": len(problems), "shared": len(shared), "examples": shared[:_EXAMPLES]}


def _loose_key(problem: str) -> str:
    return "".join(problem.casefold().replace("$", "").split())
