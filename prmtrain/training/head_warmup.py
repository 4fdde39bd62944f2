"""Training only the head for a run's first steps, so that the backbone's first gradients come from a useful head.

The backbone is held still by a learning rate of zero. Freezing it would be quicker, but DDP, DeepSpeed and FSDP all fix
the set of trained weights when they start.
"""

from typing import Any

from torch.optim import Optimizer
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import unwrap_peft_model

from prmtrain.errors import InputError
from prmtrain.model.heads.base import head_modules

_HEAD = "is_head"  # a key of the optimiser's groups
_LOGITS_PER_STEP = 0.2  # Adam moves a logit by about the rate times the model's width


class HeadWarmup(TrainerCallback):
    """Replaces the learning rates during the first `steps` optimiser steps. Call `split_groups` before training."""

    def __init__(self, model: PreTrainedModel, steps: int) -> None:
        self._model, self._steps = model, steps
        self._rate = _LOGITS_PER_STEP / model.config.get_text_config().hidden_size
        self._replaced: list[tuple[dict[str, Any], float, float]] = []  # a group, its scheduled rate, and ours

    def split_groups(self, optimiser: Optimizer) -> None:
        """Move the head's weights into parameter groups of their own, so that they can have their own rate."""
        head = {
            id(each) for part in head_modules(unwrap_peft_model(self._model)).values() for each in part.parameters()
        }
        groups = [
            {**group, _HEAD: is_head, "params": [each for each in group["params"] if (id(each) in head) == is_head]}
            for is_head in (False, True)
            for group in optimiser.param_groups
        ]
        optimiser.param_groups[:] = [group for group in groups if group["params"]]

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **run: Any) -> None:
        if state.global_step >= self._steps:
            return
        groups = getattr(run["optimizer"], "param_groups", [{}])
        if not all(_HEAD in group for group in groups):
            raise InputError("train.head_warmup_steps cannot be used with an optimiser that DeepSpeed's file names.")
        self._replaced = [(group, group["lr"], self._rate * group[_HEAD]) for group in groups]
        for group, _, ours in self._replaced:
            group["lr"] = ours

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Restore each rate that the scheduler has not already replaced."""
        while self._replaced:
            group, own, ours = self._replaced.pop()
            if group["lr"] == ours and state.global_step < state.max_steps:  # this schedule does not set it every step
                group["lr"] = own
