"""The `Trainer` under both `train` and `sft`: the same steps on any ranks, and a run that may end at any moment."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import unwrap_peft_model

from prmtrain import ranks
from prmtrain.config.spec import SPEC_FILE
from prmtrain.errors import InputError, first_line
from prmtrain.model.saving import make_saveable
from prmtrain.training import backend, checkpoints
from prmtrain.training.arguments import RunArguments
from prmtrain.training.best import KeepBest, out_of_patience
from prmtrain.training.checkpoints import Checkpoint
from prmtrain.training.loader import Pass, StepLoader
from prmtrain.training.memory import state_bytes

_DRAFT, _REHEARSAL = ".saving", ".rehearsal"
_MOST_UNCHECKED_STEPS = 20


class Stopped(Exception):
    """The run was asked to stop, and is saved."""


class ResumableTrainer(Trainer):
    """A subclass passes each loss to `watch`, and says what the items of its data set are."""

    args: RunArguments

    def __init__(self, *, sizes: Sequence[int], **given: Any) -> None:
        super().__init__(**given)
        self.accelerator.ddp_handler.gradient_as_bucket_view = True  # else DDP keeps a second copy of them
        self.add_callback(KeepBest)
        self.add_callback(_WatchSteps(self))
        self.folder = Path(str(self.args.output_dir))
        self.seal: dict[str, Any] = {}  # what each checkpoint's seal holds
        self.saved_step = 0
        self.stop_requested = False
        self.has_started = False
        self.eval_metrics: dict[str, float | None] = {}  # of the latest evaluation
        self._sizes = sizes
        self._losses: list[tuple[Tensor, int, list[int]]] = []  # not yet checked; each with its step and items
        self._since_log = {"tokens": 0.0, "seconds": 0.0}
        self._step_began = 0.0
        self._steps, self._began = 0, time.perf_counter()
        self._earlier = {"steps": 0.0, "loss": 0.0, "seconds": 0.0}  # the totals of the processes before this one
        self._loss_sum = torch.zeros((), device=self.args.device)

    def collate(self, items: list[int]) -> dict[str, Any]:
        """The inputs of one pass. With no items, inputs that reach every weight and add nothing to the loss."""
        raise NotImplementedError

    def blame(self, items: list[int]) -> str:
        """Say which data gave a loss that is not finite. It is called on all ranks, before the weights are updated."""
        raise NotImplementedError

    def complete_model(self, folder: Path) -> None:
        """Called when a model's other files are in place."""

    def begin(self, checkpoint: Checkpoint | None) -> None:
        self._began = time.perf_counter()
        if checkpoint is not None:
            self.saved_step = checkpoint.step
            self._earlier = checkpoint.seal.get("totals", self._earlier)

    def rehearse_saving(self) -> None:
        """Save the untrained model once, so that what would stop a save shows before any work can be lost."""
        trial = self.folder / _REHEARSAL
        try:
            self.save_model(str(trial))
            ranks.on_main(lambda: self._check_rehearsal(trial))
        finally:
            if self.args.should_save:
                shutil.rmtree(trial, ignore_errors=True)

    def _check_rehearsal(self, trial: Path) -> None:
        """Refuse a disk that cannot hold one checkpoint beside the final model, which the rehearsal stands for."""
        args, model = self.args, cast(PreTrainedModel, self.model)
        if args.save_strategy == "no":
            return
        trained = sum(getattr(each, "ds_numel", each.numel()) for each in model.parameters() if each.requires_grad)
        plain = backend.is_plain(args)  # DeepSpeed and FSDP also save an fp32 copy of the weights
        state = state_bytes(args.optim, model.dtype.itemsize) if plain else 4 + state_bytes(args.optim, 4)
        needed = 0 if args.save_only_model else trained * state
        needed += sum(file.stat().st_size for file in trial.iterdir() if file.is_file())
        if needed > (free := shutil.disk_usage(trial).free):
            raise InputError(
                f"a checkpoint takes {needed / 2**20:,.0f} MiB, but beside the final model the disk of {self.folder} "
                f"has {free / 2**20:,.0f} MiB free. Change train.output_dir, or set train.save_strategy=no."
            )

    def totals(self) -> dict[str, float]:
        """The steps, their summed loss and the seconds, over all ranks and resumes. Every rank must call it."""
        loss = math.fsum(ranks.gather(self._loss_sum.item())) / ranks.count()
        own = {"steps": self._steps, "loss": loss, "seconds": time.perf_counter() - self._began}
        return {name: self._earlier[name] + value for name, value in own.items()}

    def training_step(self, *given: Any, **named: Any) -> Tensor:
        loss: Tensor = super().training_step(*given, **named)
        self._loss_sum += loss
        return loss

    def get_train_dataloader(self) -> Any:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        return StepLoader(self._sizes, self.collate, args.items_per_step, args.items_per_pass, seed)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return replace(dataloader, skipped=num_batches)

    @property
    def planned_steps(self) -> int:
        args, per_epoch = self.args, self.get_train_dataloader().steps
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Between two steps, after any evaluation: the one place where a run can stop and be continued exactly."""
        self.has_started = True
        if self.state.global_step >= self.state.max_steps or out_of_patience(self.args, self.state):
            self.control.should_training_stop = True  # resumed at the end, where Trainer would take one more step
            return [], None
        if any(ranks.gather(self.stop_requested)):
            with patch.object(self.args, "save_only_model", False):
                self._save_checkpoint(self.model_wrapped, None)
            ranks.wait()  # a scheduler may kill the first rank, and its seal, as soon as another has left
            raise Stopped
        self._step_began = time.perf_counter()
        samples, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._since_log["tokens"] += sum(self._sizes[item] for item in samples[0]["pass"].step)
        return samples, count

    def watch(self, loss: Tensor, own: Pass) -> None:
        self._losses.append((loss.detach(), self.state.global_step + 1, own.items))
        if self.is_deepspeed_enabled and self.accelerator.sync_gradients:  # it updates the weights inside `backward`
            self.check_losses()

    def guard_update(self) -> None:
        """Keep a loss that is not finite from the weights, if possible without waiting for the device.

        A fused optimiser skips its step while `found_inf` is set, so the losses can be looked at some steps later.
        """
        optimiser: Any = getattr(self.optimizer, "optimizer", None)
        whole = backend.is_plain(self.args) and not self.args.fp16  # fp16 sets the flag itself
        if not (whole and getattr(optimiser, "_step_supports_amp_scaling", False)):
            self.check_losses()
            return
        faulty = torch.stack([loss for loss, _, _ in self._losses]).isfinite().all().logical_not().float()
        if ranks.count() > 1:
            torch.distributed.all_reduce(faulty, torch.distributed.ReduceOp.MAX)
        optimiser.found_inf = faulty

    def check_losses(self) -> None:
        losses, self._losses = self._losses, []
        if not losses:
            return
        finite = torch.stack([loss for loss, _, _ in losses]).isfinite().tolist()
        own = [(step, items) for (_, step, items), fine in zip(losses, finite, strict=True) if not fine]
        if faulty := [each for share in ranks.gather(own) for each in share]:
            first = min(step for step, _ in faulty)
            items = sorted(item for step, items in faulty if step == first for item in items)
            raise InputError(f"the loss is not finite at step {first}{self.blame(items)} {self._what_is_left()}")

    def check_weights(self) -> None:
        """A gradient can overflow where the loss did not."""
        assert self.model is not None
        self.check_losses()
        if not all(ranks.gather(all(part.isfinite().all() for part in backend.local_weights(self.model)))):
            raise InputError(
                f"the weights are not finite after step {self.state.global_step}. Lower train.learning_rate. "
                + self._what_is_left()
            )

    def count_step(self) -> None:
        self._steps += 1
        self._since_log["seconds"] += time.perf_counter() - self._step_began

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # over all ranks, without the time for evaluating and saving
            logs["tokens_per_second"] = self._since_log["tokens"] / self._since_log["seconds"]
            self._since_log = dict.fromkeys(self._since_log, 0.0)
        if not math.isfinite(logs.get("eval_loss", 0.0)):
            raise InputError(f"eval_loss is not finite at step {self.state.global_step}. Lower train.learning_rate.")
        super().log(logs, start_time)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        step, args = self.state.global_step, self.args
        if step == self.saved_step:  # writing it again would unmake a whole checkpoint for a while
            return
        self.check_weights()
        folder = checkpoints.path_of(self.folder, step)
        if args.should_save:
            checkpoints.remove(folder)
        ranks.wait()
        with self._saving(folder, leftover=folder):
            super()._save_checkpoint(model, trial)
        totals = self.totals()  # which also waits for every rank's shard
        if args.should_save:
            if not args.save_only_model:
                with self._saving(folder, leftover=folder):
                    checkpoints.seal(folder, {**self.seal, "totals": totals})
            checkpoints.remove_old(self.folder, args.kept_checkpoints, newest=step, best=self.state.best_global_step)
        self.saved_step = self.saved_step if args.save_only_model else step

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save beside the folder's files and move into place, so that none is ever half written."""
        folder = Path(output_dir) if output_dir else self.folder
        draft, rehearsed = folder / _DRAFT, folder.name == _REHEARSAL
        if self.args.should_save:
            shutil.rmtree(draft, ignore_errors=True)
        model: Any = self.model
        make_saveable(unwrap_peft_model(model))
        with self._saving(self.folder if rehearsed else folder, leftover=draft):
            with patch.object(model, "save_pretrained", _saver(model, final=output_dir is None or rehearsed)):
                if self.is_fsdp_enabled:  # Trainer saves nothing if FSDP's state is sharded
                    self._save(str(draft), self.accelerator.get_state_dict(model))
                else:
                    super().save_model(str(draft), _internal_call=True)
            if self.args.should_save:
                self._move_into_place(draft, folder)

    def _move_into_place(self, draft: Path, folder: Path) -> None:
        assert any(draft.glob("*.safetensors")), "a sharded model was not gathered"
        for name in ("training_args.bin", "README.md"):  # a pickle that nothing reads, and peft's empty card
            (draft / name).unlink(missing_ok=True)
        (folder / SPEC_FILE).unlink(missing_ok=True)
        for file in [path for path in draft.rglob("*") if path.is_file()]:
            target = folder / file.relative_to(draft)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
        shutil.rmtree(draft)
        self.complete_model(folder)

    @contextmanager
    def _saving(self, folder: Path, *, leftover: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each writer reports a full disk in its own way, one as a bare Exception
            free = f"{shutil.disk_usage(self.folder).free / 2**20:,.0f} MiB"
            shutil.rmtree(leftover, ignore_errors=True)
            if isinstance(error, InputError):
                raise
            cause = f"{first_line(error).rstrip('.')}. Its disk had {free} free"
            raise InputError(f"cannot save {folder}: {cause}. {self._what_is_left()}") from error

    def _what_is_left(self) -> str:
        if not self.saved_step:
            return "No checkpoint has been saved."
        return f"{checkpoints.path_of(self.folder, self.saved_step)} is whole."


def _saver(model: Any, *, final: bool) -> Callable[..., None]:
    save_pretrained = model.save_pretrained

    def save(folder: str, state_dict: dict[str, Tensor] | None = None, **options: Any) -> None:
        if unwrap_peft_model(model) is not model:
            options["save_embedding_layers"] = False  # else peft asks the Hub about the base model at every save
        else:
            # Trainer reloads a checkpoint by the names in memory, and passes over the published names of some weights.
            options["save_original_format"] = final
            if state_dict is not None:  # in a gathered copy, tied weights are separate and would be saved twice
                state_dict = {name: t for name, t in state_dict.items() if name not in model.all_tied_weights_keys}
        save_pretrained(folder, state_dict=state_dict, **options)

    return save


class _WatchSteps(TrainerCallback):
    def __init__(self, trainer: ResumableTrainer) -> None:
        self._trainer = trainer
        self._save_is_due = False

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        model: Any = self._trainer.model_wrapped
        if isinstance(model, DistributedDataParallel) and not model.find_unused_parameters:
            # Gradients that were set to None would be made anew beside DDP's buckets, in all passes but a step's last.
            model.zero_grad = partial(model.zero_grad, set_to_none=False)  # type: ignore[method-assign]

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._trainer.guard_update()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Trainer gathers the loss over ranks only when it logs; a remainder would be this rank's share alone.
        control.should_log |= control.should_training_stop or control.should_evaluate
        if control.should_log or state.global_step % _MOST_UNCHECKED_STEPS == 0:
            self._trainer.check_losses()
        self._trainer.count_step()
        if args.eval_strategy == "epoch" and (control.should_training_stop or float(state.epoch or 0).is_integer()):
            # A checkpoint must hold its step's evaluation, which comes only at the epoch's end.
            self._save_is_due, control.should_save = control.should_save, False

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer.check_losses()
        control.should_log |= control.should_evaluate
        control.should_save, self._save_is_due = control.should_save or self._save_is_due, False
