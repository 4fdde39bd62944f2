"""Running a trainer in its folder, for `train` and `sft`: resume, train, save the model and write the metrics."""

import logging
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any, TypeVar

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import prmtrain
from prmtrain import compat
from prmtrain.config.load import METRICS_FILE
from prmtrain.config.recipe import Recipe, SFTRecipe
from prmtrain.config.section import flatten
from prmtrain.data.rejects import Rejects
from prmtrain.errors import InputError, counted, first_line
from prmtrain.model.attention.kernels import without_cudnn
from prmtrain.runtime import ranks
from prmtrain.runtime.files import write_json
from prmtrain.runtime.hardware import device_name
from prmtrain.runtime.locks import locked
from prmtrain.training import distributed, hub, run_folder, tracking
from prmtrain.training.checkpoints import Checkpoint, Fingerprint
from prmtrain.training.progress import reporting_progress
from prmtrain.training.resumable import ResumableTrainer, Stopped

logger = logging.getLogger(__name__)

TrainerT = TypeVar("TrainerT", bound=ResumableTrainer)


def build(make: Callable[[], TrainerT]) -> TrainerT:
    """Construct a trainer, and report a failure as the user's to mend."""
    try:
        return make()
    except (ImportError, RuntimeError, ValueError, OSError) as error:  # such as a tracker that is not installed
        raise InputError(f"cannot start training: {first_line(error)}") from error


def fit(
    trainer: ResumableTrainer, recipe: Recipe | SFTRecipe, fingerprint: Fingerprint, rejects: Rejects
) -> dict[str, Any]:
    """Lock the run's folder, train from its newest checkpoint, save the model, and return `metrics.json`'s content."""
    args, folder = trainer.args, trainer.folder
    args.recipe = flatten(recipe.model_dump(mode="json"))
    with ExitStack() as stack:

        def begin() -> run_folder.Start:
            stack.enter_context(locked(folder, f"another run is writing to {folder}."))
            run_folder.check_free(folder, resume=recipe.train.resume)
            return run_folder.begin(folder, recipe, fingerprint, trainer.planned_steps, rejects)

        start = ranks.on_main(begin)
        if (metrics := start.finished) is None:
            earlier = start.checkpoint.manifest.get("wandb_run") if start.checkpoint else None
            wandb_run = stack.enter_context(tracking.wandb_run(args, earlier))
            trainer.manifest |= fingerprint.stored() | {"wandb_run": wandb_run}
            stack.enter_context(_stopping_on_sigterm(trainer))
            outcome = _train(
                trainer, start.checkpoint, show_bar=not (recipe.train.model_extra or {}).get("disable_tqdm")
            )
            trainer.save_model()
            metrics = {"format_version": run_folder.METRICS_FORMAT_VERSION, **trainer.summary, **outcome}
            metrics |= _environment(trainer)
            tracking.summarise(metrics, args)
            if args.should_save:
                write_json(folder / METRICS_FILE, metrics)
            tracking.upload_model(folder, hub.model_files(folder), args)
    metrics = ranks.on_main(lambda: metrics or {})  # the first rank's, once it has written everything
    if args.push_to_hub and ranks.index() == 0:
        hub.push(folder, str(trainer.hub_model_id), args.hub_revision, args.recipe, metrics)
    return metrics


def _train(trainer: ResumableTrainer, checkpoint: Checkpoint | None, *, show_bar: bool) -> dict[str, Any]:
    args = trainer.args
    trainer.begin(checkpoint)
    if checkpoint is not None:
        if not all(ranks.gather(checkpoint.folder.is_dir())):
            raise InputError(f"not every node sees {checkpoint.folder}. Put train.output_dir on a shared disk.")
        args.eval_on_start = False
    resumed_step = trainer.saved_step
    for name in ("logging_steps", "eval_steps", "save_steps"):  # else Trainer takes a fraction for a change on resuming
        if 0 < (share := getattr(args, name) or 0) < 1:
            setattr(args, name, max(math.ceil(share * trainer.planned_steps), 1))
    trainer.add_callback(tracking.WriteLog)
    ends = _Ends(trainer)
    compat.callbacks_of(trainer)[:0] = [ends, tracking.HoldBackModel(trainer)]
    place = device_name(args.device)
    place += f", with {args.world_size} processes ({distributed.strategy(args)})," if args.world_size > 1 else ""
    logger.info("Training for %s on %s in %s.", counted(trainer.planned_steps, "step"), place, _precision(trainer))
    try:
        with without_cudnn(), reporting_progress(trainer, show_bar=show_bar):
            trainer.train(resume_from_checkpoint=str(checkpoint.folder) if checkpoint else None)
    except Stopped:
        trainer.remove_callback(ends)
        compat.end_training(trainer)
        step = trainer.state.global_step
        logger.warning("Stopped after step %d%s. train.resume=true continues.", step, ", and saved" if step else "")
        raise
    except (ImportError, TypeError, ValueError) as error:
        if trainer.has_started or isinstance(error, InputError):
            raise
        raise InputError(f"cannot start training: {first_line(error)}") from error  # the optimiser or schedule
    state = trainer.state
    return {
        "steps": state.global_step,
        "planned_steps": trainer.planned_steps,
        "best_step": state.best_global_step,
        "resumed_from_step": resumed_step,
        "train_runtime": ends.totals["seconds"],
        "train_loss": ends.totals["loss"] / ends.totals["steps"] if ends.totals["steps"] else None,
        **trainer.eval_metrics,
    }


class _Ends(TrainerCallback):
    """Rehearses saving before the first step, and evaluates after the last.

    It is the first callback, so that the final evaluation comes before the trackers close.
    """

    def __init__(self, trainer: ResumableTrainer) -> None:
        self._trainer = trainer
        self._evaluated_step: int | None = None
        self.totals: dict[str, float] = {}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # the recipe's intervals, not the checkpoint's
        if self._trainer.planned_steps and not state.global_step:
            self._trainer.rehearse_saving()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._evaluated_step = state.global_step

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.totals = self._trainer.totals()
        self._trainer.check_weights()
        step = state.global_step
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            step = state.best_global_step or step
            logger.info("Keeping the model of step %d, the best by %s.", step, args.metric_for_best_model)
        elif args.load_best_model_at_end and state.best_global_step:
            logger.warning("The checkpoint of the best step, %d, is gone. Keeping the last.", state.best_global_step)
        if self._trainer.eval_dataset is not None and self._evaluated_step != step:
            self._trainer.evaluate()
        self._trainer.after_last_step()


@contextmanager
def _stopping_on_sigterm(trainer: ResumableTrainer) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(trainer, "stop_requested", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _precision(trainer: ResumableTrainer) -> str:
    model: Any = trainer.model
    return str(distributed.half_precision(trainer.args) or model.dtype).removeprefix("torch.")


def _environment(trainer: ResumableTrainer) -> dict[str, Any]:
    args = trainer.args
    libraries = {name: version(name) for name in ("torch", "transformers", "accelerate", "tokenizers")}
    return {
        "world_size": args.world_size,
        "strategy": distributed.strategy(args),
        "device": args.device.type,
        "precision": _precision(trainer),
        "peak_memory_bytes": _peak_memory(args.device),
        "versions": {"prmtrain": prmtrain.__version__, **libraries},
    }


def _peak_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
