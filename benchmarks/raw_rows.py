"""Generated rows in the shape of PRM800K's phase 2: about 4.5 kB and 11 labels a row, and nine rows a problem."""

import json
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

_ROWS_PER_PROBLEM = 9


class Prose:
    """Endless distinct text that tokenises as the given text does: a chain over its pairs of words."""

    def __init__(self, texts: Iterable[str], rng: random.Random) -> None:
        words = [word for text in texts for word in text.split()]
        following = defaultdict(list)
        for word, after in pairwise([*words, words[0]]):
            following[word].append(after)
        chain = [words[0]]
        for _ in range(500_000):
            chain.append(rng.choice(following[chain[-1]]))
        self._text, self._rng = " ".join(chain), rng

    def __call__(self, usual: int) -> str:
        """Two pieces and a number, so that no text comes twice."""
        rng, half = self._rng, min(int(usual * self._rng.lognormvariate(-0.125, 0.5)), 8 * usual) // 2
        starts = (self._text.index(" ", rng.randrange(len(self._text) - 10 * usual)) + 1 for _ in range(2))
        first, second = (self._text[start : self._text.index(" ", start + half)] for start in starts)
        return f"{first} {rng.randrange(1000)} {second}"


def raw_rows(count: int, texts: Iterable[str]) -> Iterator[dict[str, Any]]:
    """A problem's rows are scattered through the file, and some problems have many times the usual number."""
    rng = random.Random(0)
    prose = Prose(texts, rng)
    problems = [(prose(210), prose(520)) for _ in range(max(count // _ROWS_PER_PROBLEM, 1))]
    for problem, solution in rng.choices(problems, [rng.expovariate(1) for _ in problems], k=count):
        steps = [prose(92) for _ in range(3 + int(rng.gammavariate(3, 3.6)))]
        steps[-1] += "\n\n# Answer\n\n7"
        error = None if rng.random() < 0.13 else int(len(steps) * rng.random() ** 1.1)
        rated = [
            _level([(step, rng.choices((1, 0), (12, 1))[0])], 0)
            for step in steps[: len(steps) if error is None else error]
        ]
        if error is not None:
            others = [(prose(110), rng.choice((-1, -1, 0, 1))) for _ in range(rng.choice((2, 3, 4, 4, 4, 4)))]
            rated.append(_level([(steps[error], -1), *others], None))
        question = {"problem": problem, "ground_truth_solution": solution, "ground_truth_answer": "7"}
        yield {
            "is_quality_control_question": False,
            "is_initial_screening_question": False,
            "question": {**question, "pre_generated_steps": steps},
            "label": {"steps": rated, "finish_reason": "solution" if error is None else "found_error"},
        }


def write_raw_rows(path: Path, count: int, texts: Iterable[str]) -> Path:
    with path.open("w") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in raw_rows(count, texts))
    return path


def _level(candidates: list[tuple[str, int]], chosen: int | None) -> dict[str, Any]:
    completions = [{"text": text, "rating": rating, "flagged": None} for text, rating in candidates]
    return {"completions": completions, "human_completion": None, "chosen_completion": chosen}
