"""Label solutions of the quickstart's task up to their first error: python label.py SAMPLES > LABELLED

A step is correct when it carries out the next order. The task's own rows only have wrong sums; a policy also miscopies.
"""

import json
import re
import sys
from collections.abc import Iterator

from prmtrain import Trace, read_traces


def equations(problem: str) -> Iterator[str]:
    value = int(problem.split()[2].rstrip("."))
    for verb, number in re.findall(r"(Add|Subtract) (\d+)", problem):
        old, value = value, value + int(number) * (1 if verb == "Add" else -1)
        yield f"{old} {'+' if verb == 'Add' else '-'} {number} = {value}"


for trace in read_traces(sys.argv[1]):
    right, labels = equations(trace.problem), []
    for step in trace.steps:
        labels.append(step == next(right, None) if all(labels) else None)
    print(json.dumps(Trace(trace.problem, trace.steps, labels, id=trace.id).to_dict()))
