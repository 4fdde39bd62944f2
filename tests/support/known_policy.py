"""A policy whose chance of success is written in the steps: after "... p=0.3" it answers 1 three times in ten."""

import random
import re
from dataclasses import dataclass

from prmtrain.labelling.rollouts import Rollouts
from prmtrain.policy import Completion, PolicySettings
from prmtrain.types import Trace


def reply(text, seed):
    chance = float(re.findall(r"p=(\d\.?\d*)", text)[-1])
    return f"\n\nThe answer is {int(random.Random(seed).random() < chance)}."


@dataclass(frozen=True)
class Known(PolicySettings):
    model: str = "known"

    def load(self):
        return self

    def sample(self, prompts):
        return [[Completion(reply(p.prefix, seed), "end", 5) for seed in p.seeds()] for p in prompts]


def solution(chances, problem="P"):
    """Its last chance, 0 or 1, is its outcome."""
    steps = [f"Step {place}: p={chance}" for place, chance in enumerate(chances)]
    return Trace(problem, steps, gold_answer="1", correct=bool(chances[-1]))


def label(*traces, policy=None, **settings):
    *_, result = Rollouts(policy or Known(), **settings).label(list(traces), 0)
    return result
