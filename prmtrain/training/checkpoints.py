"""Checkpoint folders, and what must stay the same for a run to resume from one.

A checkpoint's manifest is written last and lists its files. Without the manifest, or one of those files, the checkpoint
is incomplete and is passed over. An old checkpoint is removed only once a newer one is complete on disk, so a kill at
any moment leaves one to resume from.

Which checkpoint is best, and when to stop early, are decided from Trainer's saved state alone, so a resumed run decides
as an uninterrupted one would.
"""

import json
import logging
import math
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from prmtrain.encoding.pieces import tokenizer_digest
from prmtrain.errors import InputError
from prmtrain.model.source import ModelSource
from prmtrain.runtime.digests import digest
from prmtrain.runtime.files import write_json
from prmtrain.training import distributed
from prmtrain.training.arguments import RunArguments

logger = logging.getLogger(__name__)

MANIFEST_FILE = "checkpoint.json"
FORMAT_VERSION = 2  # version 1 holds a fingerprint only
FILLED = "filled_packs"
# The names in a fingerprint are stored in checkpoints, so they must not change.
PACKS = "the packs (data, tokenizer, template or packing)"
ROWS = "the rows (data, tokenizer or template)"
HELD_OUT = "the evaluation data, which chooses the best model,"
# These set the order of the data, or are restored from a checkpoint whatever the recipe says.
_FIXED_ARGUMENTS = (
    *("seed", "data_seed", "optim", "learning_rate", "lr_scheduler_type", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "metric_for_best_model", "greater_is_better"),
)
_TRASH = ".removing"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    folder: Path
    manifest: dict[str, Any]


@dataclass(frozen=True)
class Fingerprint:
    """What a resumed run must share with the run that was stopped."""

    fixed: dict[str, Any]
    causes: dict[str, Any]  # what the packs or rows were made from; these may change as long as the result does not

    @classmethod
    def of(
        cls, arguments: TrainingArguments, source: ModelSource, fixed: Mapping[str, Any], causes: Mapping[str, Any]
    ) -> Self:
        """Add what every kind of run depends on."""
        tokenizer = source.tokenizer
        common = {
            "the base model": source.identity,
            "the tokenizer": digest(sorted(tokenizer.get_vocab().items())),
            "the number of processes": arguments.world_size,
            "the sharding": distributed.strategy(arguments),
            **{f"train.{key}": getattr(arguments, key) for key in _FIXED_ARGUMENTS},
        }
        return cls({**fixed, **common}, {**causes, "the tokenizer": tokenizer_digest(tokenizer)})

    def stored(self) -> dict[str, Any]:
        """Return it as a manifest holds it."""
        values: dict[str, Any] = json.loads(json.dumps({"fingerprint": self.fixed, "causes": self.causes}))
        return values

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuse to resume from a checkpoint with another fingerprint, and name the setting that changed."""
        changed, causes = (_changed(checkpoint.manifest.get(part, {}), now) for part, now in self.stored().items())
        if "causes" in checkpoint.manifest and {PACKS, ROWS} & set(changed):
            causes = causes or ["the training data"]  # since no setting explains it
            changed = [name for name in dict.fromkeys([*causes, *changed]) if name not in (PACKS, ROWS)]
        if changed:
            raise InputError(
                f"cannot resume from {checkpoint.folder}: {' and '.join(changed)} changed. "
                "Undo that, or set train.output_dir to a new folder."
            )


def path_of(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def complete_steps(run: Path) -> list[int]:
    return [step for step in _steps(run) if (path_of(run, step) / MANIFEST_FILE).exists()]


def write_manifest(folder: Path, contents: Mapping[str, Any]) -> None:
    """Mark a checkpoint as complete, and store `contents` with it."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for file in files:  # a power cut must not leave a manifest of files that never reached the disk
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
    write_json(folder / MANIFEST_FILE, {"format_version": FORMAT_VERSION, **contents, "files": sizes})


def newest_complete(run: Path) -> Checkpoint | None:
    """Return the latest checkpoint whose files match its manifest, warning of any later one that is damaged."""
    for step in reversed(complete_steps(run)):
        folder = path_of(run, step)
        try:
            contents = json.loads((folder / MANIFEST_FILE).read_bytes())
            version, _ = int(contents["format_version"]), contents["fingerprint"]
        except (ValueError, KeyError, TypeError):
            logger.warning("Passing over %s: its %s is damaged.", folder, MANIFEST_FILE)
            continue
        if version > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer prmtrain. Upgrade prmtrain.")
        damaged = [name for name, size in contents.get("files", {}).items() if _size(folder / name) != size]
        if not damaged:
            return Checkpoint(step, folder, contents)
        logger.warning("Passing over %s: %s is missing or cut short.", folder, damaged[0])
    return None


def fills_packs(run: Path) -> bool:
    """Return whether the run's packs are filled evenly. Under format version 1 they were not, and it stays so."""
    for step in complete_steps(run):
        with suppress(OSError, ValueError, AttributeError):  # `newest_complete` reports damage
            return bool(json.loads((path_of(run, step) / MANIFEST_FILE).read_bytes()).get(FILLED))
    return True


def remove(folder: Path) -> None:
    """Remove a checkpoint. It is renamed first, so that a kill cannot leave half of it under its name."""
    trash = folder.with_name(_TRASH)
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.replace(trash), ignore_errors=True)


def remove_cut_off(run: Path) -> None:
    """Remove the checkpoints that a kill left half written or half removed."""
    shutil.rmtree(run / _TRASH, ignore_errors=True)
    for folder in (path_of(run, step) for step in _steps(run)):
        # With save_only_model there is no manifest, and Trainer's state is the last file.
        if not (folder / MANIFEST_FILE).exists() and not (folder / "trainer_state.json").exists():
            remove(folder)


def remove_old(run: Path, limit: int | None, *, newest: int, best: int | None) -> None:
    """Keep `limit` checkpoints, among them always the newest and the best."""
    if not limit or limit < 0:
        return
    steps = [step for step in _steps(run) if step <= newest]
    for step in [step for step in steps if step not in (newest, best)][: max(len(steps) - limit, 0)]:
        remove(path_of(run, step))


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return the names whose values differ. An earlier release may have stored fewer names."""
    return [name for name, value in new.items() if name in old and old[name] != value]


def _steps(run: Path) -> list[int]:
    names = (folder.name.removeprefix("checkpoint-") for folder in run.glob("checkpoint-*/"))
    return sorted(int(name) for name in names if name.isdecimal())


def _size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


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
            best = path_of(Path(args.output_dir), state.best_global_step)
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
