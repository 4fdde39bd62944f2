"""The default loss: cross-entropy over the classes. With a scalar head it is binary cross-entropy."""

from torch import Tensor

from prmtrain.objectives.base import StepLoss


class CrossEntropy(StepLoss):
    name = "cross_entropy"

    def by_class(self, logits: Tensor) -> Tensor:
        return -logits.log_softmax(dim=1)
