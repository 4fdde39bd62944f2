"""Step-level metrics. Every labelled step counts once, whatever its weight; an undefined metric is None."""

import numpy as np
from numpy.typing import NDArray

from prmtrain.config.spec import Side
from prmtrain.types import CLASSES, CORRECT, NEUTRAL


def step_scores(probabilities: NDArray[np.float64], neutral_as: Side) -> NDArray[np.float64]:
    """[N, C] class probabilities to the [N] probabilities that the steps are correct."""
    counted = probabilities[:, CORRECT:] if neutral_as == "positive" else probabilities[:, CORRECT:NEUTRAL]
    scores: NDArray[np.float64] = np.minimum(counted.sum(axis=1), 1.0)
    return scores


def auroc(scores: NDArray[np.float64], positive: NDArray[np.bool_]) -> float | None:
    """The chance that a positive outscores a negative, a tie counting half."""
    positives, negatives = scores[positive], np.sort(scores[~positive])
    if not len(positives) or not len(negatives):
        return None
    below, up_to = np.searchsorted(negatives, positives, "left"), np.searchsorted(negatives, positives, "right")
    return float((below + up_to).sum() / (2 * len(positives) * len(negatives)))


def step_metrics(
    probabilities: NDArray[np.float64], classes: NDArray[np.int64], neutral_as: Side
) -> dict[str, float | None]:
    """AUROC, and for each class the share of its steps for which it is the most probable class."""
    positive = step_scores(np.eye(probabilities.shape[1])[classes], neutral_as) > 0
    metrics = {"step_auroc": auroc(step_scores(probabilities, neutral_as), positive)}
    hits = probabilities.argmax(axis=1) == classes
    for index, name in enumerate(CLASSES[: probabilities.shape[1]]):
        own = hits[classes == index]
        metrics[f"accuracy_{name}"] = float(own.mean()) if len(own) else None
    return metrics


def tempered(scores: NDArray[np.float64], temperature: float) -> NDArray[np.float64]:
    """The scores with their logits divided by the temperature. Their order, and which are above 0.5, stay."""
    with np.errstate(divide="ignore", over="ignore"):
        scaled: NDArray[np.float64] = 1 / (1 + np.exp((np.log1p(-scores) - np.log(scores)) / temperature))
    return scaled


def calibrated(probabilities: NDArray[np.float64], neutral_as: Side, temperature: float) -> NDArray[np.float64]:
    """[N, C] class probabilities whose step scores are tempered. The classes on each side keep their proportions."""
    if temperature == 1:
        return probabilities
    positive = step_scores(np.eye(probabilities.shape[1]), neutral_as) > 0
    score = tempered(step_scores(probabilities, neutral_as), temperature)[:, None]
    sides = np.where(positive, probabilities @ positive[:, None], probabilities @ ~positive[:, None])
    return np.where(positive, score, 1 - score) * probabilities / np.maximum(sides, np.finfo(float).tiny)
