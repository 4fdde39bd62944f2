"""Next-token loss on the label word, as in supervised tuning: the softmax is over the whole vocabulary."""

from torch import Tensor

from prmtrain.objectives.base import Markers, Objective


class FullVocabulary(Objective):
    name = "full_vocabulary"
    scope = "step"
    head = "label_token"

    def loss(self, markers: Markers) -> Tensor:
        return -(markers.targets * markers.to_class_logits(markers.outputs.log_softmax(dim=1))).sum()
