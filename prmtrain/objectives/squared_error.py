"""Squared error between a step's score p and its label y, which may be soft.

(p - y)^2 = y (1 - p)^2 + (1 - y) p^2 - y (1 - y). The first two terms are linear in the target mass, and the last does
not depend on the model; it is subtracted so that the logged loss is the true one.
"""

import numpy as np
from torch import Tensor

from prmtrain.model.batch import send
from prmtrain.objectives.base import Markers, Objective
from prmtrain.types import CORRECT, WRONG


class SquaredError(Objective):
    name = "squared_error"
    scope = "step"
    head = "scalar"

    def loss(self, markers: Markers) -> Tensor:
        p, mass = (markers.logits[:, CORRECT] - markers.logits[:, WRONG]).sigmoid(), markers.targets
        wrong, correct = markers.pack.owner_mass.astype(np.float64).T
        by_label = np.divide(wrong * correct, wrong + correct, out=np.zeros(len(wrong)), where=wrong + correct > 0)
        variance = np.bincount(markers.pack.owners[:, 2], by_label, len(p)).astype(np.float32)
        return (mass[:, CORRECT] * (1 - p) ** 2 + mass[:, WRONG] * p**2 - send(variance, p.device)).sum()
