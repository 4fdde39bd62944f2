"""The quickstart's data: short chains of sums and differences, with wrong alternatives branching off each step.

Labels are computed. A step is correct when its own equation holds, even if it follows a wrong one.
"""

import random
from collections.abc import Iterator
from itertools import accumulate, takewhile

from prmtrain.types import Trace

NAME = "demo:arithmetic"
PROBLEMS_PER_SPLIT = {"train": 3000, "test": 200, "search": 500}
_ORDER = ("test", "train", "search")  # in which the splits take their problems
LARGEST = 12
_WRONG_CANDIDATES = 3
WORDS = ("Start", " with", " Add", " Subtract", " What", " is", " the", " result", " +", " -", " =")

_Problem = tuple[int, tuple[int, ...]]  # the start and the signed changes


def generate(split: str) -> Iterator[Trace]:
    """Yield the traces of a split, which are the same on every call. No problem is in two splits."""
    first = sum(PROBLEMS_PER_SPLIT[name] for name in _ORDER[: _ORDER.index(split)])
    rng = random.Random(split)
    for index, problem in enumerate(_problems(first + PROBLEMS_PER_SPLIT[split])[first:]):
        yield from _tree(problem, f"{split}-{index}", rng)


def _problems(count: int) -> list[_Problem]:
    """Return the first `count` distinct problems whose values all stay between 0 and `LARGEST`."""
    rng = random.Random(0)
    problems: dict[_Problem, None] = {}
    while len(problems) < count:
        start = value = rng.randint(0, LARGEST)
        changes = []
        for _ in range(rng.randint(3, 4)):
            changes.append(rng.choice([c for c in range(-5, 6) if c and 0 <= value + c <= LARGEST]))
            value += changes[-1]
        problems[start, tuple(changes)] = None
    return list(problems)


def _tree(problem: _Problem, name: str, rng: random.Random) -> Iterator[Trace]:
    """Yield the correct solution, one that goes on after a mistake, and wrong candidates for each correct step."""
    start, changes = problem
    orders = " ".join(f"{'Add' if change > 0 else 'Subtract'} {abs(change)}." for change in changes)
    text = f"Start with {start}. {orders} What is the result?"
    values = list(accumulate(changes, initial=start))

    def solution(path: list[int], suffix: str, labelled_from: int = 0) -> Trace:
        moves = list(zip(path, changes, path[1:], strict=False))
        steps = [f"{old} {'+' if change > 0 else '-'} {abs(change)} = {new}" for old, change, new in moves]
        labels = [old + change == new if at >= labelled_from else None for at, (old, change, new) in enumerate(moves)]
        answer, correct = (str(path[-1]), path[-1] == values[-1]) if len(steps) == len(changes) else (None, None)
        return Trace(text, steps, labels, id=name + suffix, answer=answer, gold_answer=str(values[-1]), correct=correct)

    yield solution(values, "")
    slip = rng.randrange(len(changes))
    carried = accumulate(changes[slip + 1 :], initial=_wrong_results(values[slip + 1], 1, rng)[0])
    yield solution([*values[: slip + 1], *takewhile(lambda value: 0 <= value <= LARGEST, carried)], "/slip")
    for step in range(len(changes)):
        for place, wrong in enumerate(_wrong_results(values[step + 1], _WRONG_CANDIDATES, rng)):
            yield solution([*values[: step + 1], wrong], f"/{step}.{place}", labelled_from=step)


def _wrong_results(right: int, count: int, rng: random.Random) -> list[int]:
    return rng.sample([value for value in range(LARGEST + 1) if value != right], count)
