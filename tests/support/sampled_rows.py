"""Random best-of-N samples with scores and outcomes."""

import random


def generated(counts=(6, 6, 6, 6, 5, 2), seed=0):
    """Scores tie, some are 0, some samples have no answer, and some problems have too few samples."""
    rng, problems = random.Random(seed), []
    for number, count in enumerate(counts):
        answers = [rng.choice(["1", "1", "2", "3", None]) for _ in range(count)]
        scores = [[rng.randint(0, 4) / 4 for _ in range(rng.randint(1, 3))] for _ in answers]
        problems.append(
            [
                {
                    "problem": f"P{number}",
                    "steps": ["s"] * len(own),
                    "step_scores": own,
                    "answer": a,
                    "correct": a == "1",
                }
                for a, own in zip(answers, scores, strict=True)
            ]
        )
    return problems


def shuffled(problems):
    rows = [sample for samples in problems for sample in samples]
    return random.Random(0).sample(rows, len(rows))
