"""A linear layer with one output, whose sigmoid is the probability that the step is correct."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prmtrain.config.spec import PRMSpec
from prmtrain.errors import InputError
from prmtrain.model.heads.base import Head
from prmtrain.types import CLASSES, CORRECT, WRONG


class ScalarHead(Head):
    name = "scalar"

    def __init__(self, spec: PRMSpec) -> None:
        if spec.classes == CLASSES:
            raise InputError(
                "a scalar head has no neutral class. Use prm.head=classifier or label_token, or another data.neutral."
            )
        super().__init__(spec)

    def class_logits(self, outputs: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(outputs), outputs], dim=1)  # the softmax of (0, z) is the sigmoid of z

    def output_names(self) -> list[str]:
        return ["correct"]

    def prior_outputs(self, prior: Sequence[float]) -> Tensor:
        logits = super().prior_outputs(prior)
        return logits[CORRECT, None] - logits[WRONG]
