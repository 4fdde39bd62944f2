"""Soft labels against known success rates, and the cost of binary search against rollouts from every step.

The policy is simulated: each step states the chance that a rollout from it succeeds.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from prmtrain.labelling.base import Labelled
from prmtrain.labelling.rollouts import Rollouts
from prmtrain.policy import Completion, Policy, PolicySettings, Prompt
from prmtrain.types import Trace


@dataclass(frozen=True)
class Simulated(PolicySettings):
    model: str | None = "simulated"

    def load(self) -> Policy:
        return self

    def sample(self, prompts: Sequence[Prompt]) -> list[list[Completion]]:
        def rollout(prompt: Prompt, seed: int) -> Completion:
            succeeds = random.Random(seed).random() < float(prompt.prefix.split()[-1])
            return Completion(f"The answer is {int(succeeds)}.", "end", 1)

        return [[rollout(prompt, seed) for seed in prompt.seeds()] for prompt in prompts]


def label(problem: int, chances: list[float], **settings: Any) -> Labelled:
    """Label a wrong solution, whose last step follows steps with the given chances of success."""
    trace = Trace(f"Problem {problem}", [*map(str, chances), "0"], gold_answer="1", correct=False)
    *_, result = Rollouts(Simulated(), **settings).label([trace], 0)
    return result


def main() -> None:
    rng = random.Random(0)
    print("| Rollouts | RMS error | Expected of a binomial |")
    chances = [rng.random() for _ in range(500)]
    for rollouts in (8, 32, 128, 512):
        labels = [label(n, [p], labels="soft", rollouts=rollouts).traces[0].labels[0] for n, p in enumerate(chances)]
        error = math.sqrt(fmean((float(got) - p) ** 2 for got, p in zip(labels, chances, strict=True)))
        print(f"| {rollouts} | {error:.3f} | {math.sqrt(fmean(p * (1 - p) for p in chances) / rollouts):.3f} |")

    print("\n| Steps | Chance before the error | Same first error | True one: all, binary | Rollouts: all, binary |")
    for steps, chance in ((8, 0.7), (16, 0.7), (32, 0.7), (16, 0.3)):
        errors, found, cost = [rng.randrange(steps) for _ in range(300)], [], []
        for search in ("all", "binary"):
            results = [label(n, [chance] * e + [0] * (steps - 1 - e), search=search) for n, e in enumerate(errors)]
            found.append([result.traces[0].labels.index(False) for result in results])
            cost.append(f"{fmean(result.counts['rollouts'] for result in results):.0f}")
        same, *true = (sum(map(int.__eq__, *pair)) for pair in (found, (errors, found[0]), (errors, found[1])))
        print(f"| {steps} | {chance} | {same} | {true[0]}, {true[1]} | {', '.join(cost)} |")


if __name__ == "__main__":
    main()
