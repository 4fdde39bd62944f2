"""From marker logits to class probabilities and to the loss, for all three heads.

The loss is a sum over markers, linear in `target_mass`. That is why merging traces leaves it unchanged.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from prmtrain.model.batch import Batch
from prmtrain.types import CORRECT, WRONG

if TYPE_CHECKING:
    from prmtrain.config.spec import PRMSpec


def head_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The parts of a model that have weights and are not its backbone."""
    parts = model.named_children()
    return {name: part for name, part in parts if part is not model.base_model and any(True for _ in part.parameters())}


def prior_logits(prior: Sequence[float], spec: PRMSpec) -> Tensor:
    """[outputs] logits that give each class its share of the labels, or at least a thousandth."""
    logs = torch.tensor(prior, dtype=torch.float64).clamp(min=1e-3).log()
    return logs[CORRECT, None] - logs[WRONG] if spec.head == "scalar" else logs - logs.mean()


def keep_logits_exact(model: PreTrainedModel, spec: PRMSpec) -> None:
    """Have a model in half precision compute the logits that we read in fp32. Rounded, half the scores would tie."""
    layers = [layer for part in head_modules(model).values() for layer in part.modules() if type(layer) is nn.Linear]
    for layer in layers[-1:]:
        rows = spec.label_token_ids if spec.head == "label_token" else range(layer.out_features)
        layer.register_forward_hook(partial(_unrounded, rows=tuple(rows)))


def _unrounded(layer: nn.Module, inputs: tuple[Tensor], logits: Tensor, rows: tuple[int, ...]) -> Tensor:
    """Only the values are replaced; the gradient takes its usual way."""
    if logits.dtype.itemsize > 2:
        return logits
    wide, linear = logits.float(), cast(nn.Linear, layer)
    with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
        states = inputs[0].float()
        for row in rows:
            wide[..., row] = states @ linear.weight[row].float() + (0 if linear.bias is None else linear.bias[row])
    return wide


def class_logits(logits: Tensor, spec: PRMSpec) -> Tensor:
    """[M, outputs] to [M, C]. A softmax over (0, z) is the sigmoid of z."""
    if spec.head == "scalar":
        return torch.cat([torch.zeros_like(logits), logits], dim=1)
    if spec.head == "label_token":  # indexing with a list would wait for the device
        return torch.stack([logits[:, token] for token in spec.label_token_ids], dim=1)
    return logits


def class_probabilities(logits: Tensor, spec: PRMSpec) -> NDArray[np.float64]:
    """In fp64, so that confident steps do not tie at exactly 1."""
    return class_logits(logits, spec).cpu().double().softmax(dim=1).numpy()


def summed_loss(logits: Tensor, batch: Batch, spec: PRMSpec) -> Tensor:
    mass = batch.target_mass
    if spec.loss == "squared_error":
        # (p - y)^2 = y (1 - p)^2 + (1 - y) p^2 - y (1 - y)
        p = logits[:, 0].sigmoid()
        return (mass[:, CORRECT] * (1 - p) ** 2 + mass[:, WRONG] * p**2 - batch.target_variance).sum()
    if spec.loss == "full_vocabulary":
        return -(mass * class_logits(logits.log_softmax(dim=1), spec)).sum()
    return -(mass * class_logits(logits, spec).log_softmax(dim=1)).sum()
