"""A labeller of your own: it checks the arithmetic of each step, and leaves steps without any unlabelled."""

import operator
import re
from dataclasses import dataclass, replace

from prmtrain import Labeller, Trace

NUMBER = r"(-?\d+(?:\.\d+)?)"
EQUATION = re.compile(rf"{NUMBER} ([-+*]) {NUMBER} = {NUMBER}")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


@dataclass(frozen=True)
class Arithmetic(Labeller):
    name = "arithmetic"

    tolerance: float = 1e-6  # a setting: each trace records it

    def label(self, item: Trace, seed: int) -> Trace:
        return replace(item, labels=[self.check(step) for step in item.steps])

    def check(self, step: str) -> bool | None:
        errors = [abs(OPERATORS[sign](float(a), float(b)) - float(c)) for a, sign, b, c in EQUATION.findall(step)]
        return max(errors) <= self.tolerance if errors else None


rows = [
    {"problem": "What is 3 * 4 + 5?", "steps": ["3 * 4 = 12", "12 + 5 = 17", "The answer is 17."]},
    {"problem": "What is 6 * 7 - 2?", "steps": ["6 * 7 = 48", "48 - 2 = 46", "The answer is 46."]},
]

# Any data that `train` takes will do. With output="labels.jsonl", a run that was stopped continues.
for trace in Arithmetic().run(rows, workers=1):
    print(trace.problem, trace.labels)
