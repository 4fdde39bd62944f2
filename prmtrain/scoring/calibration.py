"""From a model's class probabilities to step scores, with or without a temperature."""

import numpy as np
from numpy.typing import NDArray

from prmtrain.config.spec import Side
from prmtrain.types import CORRECT, NEUTRAL


def step_scores(probabilities: NDArray[np.float64], neutral_as: Side) -> NDArray[np.float64]:
    """Map [N, C] class probabilities to the [N] probabilities that the steps are correct."""
    counted = probabilities[:, CORRECT:] if neutral_as == "positive" else probabilities[:, CORRECT:NEUTRAL]
    scores: NDArray[np.float64] = np.minimum(counted.sum(axis=1), 1.0)
    return scores


def tempered(scores: NDArray[np.float64], temperature: float) -> NDArray[np.float64]:
    """Divide the scores' logits by the temperature. Their order, and which are above 0.5, stay the same."""
    with np.errstate(divide="ignore", over="ignore"):
        scaled: NDArray[np.float64] = 1 / (1 + np.exp((np.log1p(-scores) - np.log(scores)) / temperature))
    return scaled


def calibrated(probabilities: NDArray[np.float64], neutral_as: Side, temperature: float) -> NDArray[np.float64]:
    """Temper the step scores of [N, C] class probabilities. The classes on each side keep their proportions."""
    if temperature == 1:
        return probabilities
    positive = step_scores(np.eye(probabilities.shape[1]), neutral_as) > 0
    score = tempered(step_scores(probabilities, neutral_as), temperature)[:, None]
    sides = np.where(positive, probabilities @ positive[:, None], probabilities @ ~positive[:, None])
    return np.where(positive, score, 1 - score) * probabilities / np.maximum(sides, np.finfo(float).tiny)
