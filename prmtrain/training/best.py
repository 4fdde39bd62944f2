"""Keeping the best checkpoint, and stopping early.

Both are decided from Trainer's saved state alone, so a resumed run decides as an uninterrupted one would.
"""

import logging
import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from prmtrain.training import checkpoints
from prmtrain.training.arguments import RunArguments

logger = logging.getLogger(__name__)


def out_of_patience(args: RunArguments, state: TrainerState) -> bool:
    """Return whether the last `early_stopping_patience` evaluations have all failed to improve the metric."""
    if args.early_stopping_patience is None:
        return False
    best, waited = -math.inf, 0
    for value in _merits(args, state):
        waited = 0 if value > best + args.early_stopping_threshold else waited + 1
        best = max(best, value)
    return waited >= args.early_stopping_patience


class KeepBest(TrainerCallback):
    """Asks for a checkpoint whenever the metric is the best so far, and stops the run when patience runs out."""

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.best_global_step:  # Trainer stores a path, which leads elsewhere once the run has been moved
            best = checkpoints.path_of(Path(args.output_dir), state.best_global_step)
            state.best_model_checkpoint = str(best) if best.is_dir() else None

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.metric_for_best_model is None or not state.global_step:
            return
        *earlier, latest = _merits(args, state)
        stop = out_of_patience(args, state)
        if stop and not control.should_training_stop:
            logger.info("Stopping early at step %d: no better %s.", state.global_step, args.metric_for_best_model)
        control.should_training_stop |= stop
        control.should_save |= args.save_strategy != "no" and (stop or latest > max(earlier, default=-math.inf))


def _merits(args: RunArguments, state: TrainerState) -> list[float]:
    """Return the metric at each evaluation after training began, negated if necessary so that higher is better."""
    name, sign = f"eval_{args.metric_for_best_model}", 1 if args.greater_is_better else -1
    by_step = {entry["step"]: sign * entry[name] for entry in state.log_history if name in entry and entry["step"]}
    return list(by_step.values())
