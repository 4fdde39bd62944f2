"""Showing training's progress on standard error.

Trainer's own callbacks print to standard output, which is for results.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from tqdm.auto import tqdm
from transformers import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from prmtrain.training.summaries import describe_evaluation


@contextmanager
def reporting_progress(trainer: Trainer, *, show_bar: bool) -> Iterator[None]:
    """Replace the trainer's progress output with a bar and a line for each evaluation. The bar closes on exit."""
    transformers.logging.disable_progress_bar()  # the bar of each save would break ours
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(progress := _Progress(show_bar=show_bar))
    try:
        yield
    finally:
        progress.close()  # before any last message


class _Progress(TrainerCallback):
    def __init__(self, *, show_bar: bool) -> None:
        self._show_bar = show_bar
        self._bar: tqdm[Any] | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.1 if sys.stderr.isatty() else 10,
            disable=not (self._show_bar and state.is_world_process_zero),
        )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        logs = given["logs"]
        if "loss" in logs and self._bar is not None:
            status = {"loss": f"{logs['loss']:.4f}", "tokens/s": f"{logs['tokens_per_second']:,.0f}"}
            if "sharing_ratio" in logs:
                status["sharing"] = f"{logs['sharing_ratio']:.1f}x"
            self._bar.set_postfix(status, refresh=False)
        if "eval_loss" in logs and state.is_world_process_zero:
            tqdm.write(f"Step {state.global_step}, held out: {describe_evaluation(logs)}", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
