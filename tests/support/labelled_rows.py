"""Random rows with step labels and scores."""

import random


def until(steps, error):
    return [True if error in (None, -1) or n < error else False if n == error else None for n in range(len(steps))]


def noisy(labels, rng):
    """To one decimal, so that scores tie with each other, with 0.5 and with the edges of bins."""
    return [round(min(max(rng.gauss(0.4 if label is False else 0.75, 0.2), 0), 1), 1) for label in labels]


def generated(count=120, seed=0):
    rng, rows = random.Random(seed), []
    for number in range(count):
        steps = list("abcdef"[: rng.randint(1, 6)])
        labels = until(steps, rng.randrange(-1, len(steps)))
        rows.append({"problem": f"P{number // 2}", "steps": steps, "labels": labels, "step_scores": noisy(labels, rng)})
    return [row | {"subject": "ab"[number % 2]} for number, row in enumerate(rows)]
