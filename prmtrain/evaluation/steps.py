"""Step-level metrics. Every labelled step counts once, whatever its weight; an undefined metric is None."""

import numpy as np
from numpy.typing import NDArray

from prmtrain.config.spec import Side
from prmtrain.scoring.calibration import step_scores
from prmtrain.types import CLASSES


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
