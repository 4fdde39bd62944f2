"""Checkpoint folders, and what must stay the same for a run to resume from one.

A checkpoint's manifest is written last, with a checksum of each file. One without its manifest is incomplete, one that
does not match it is damaged, and both are passed over. An old checkpoint is removed only once a newer one is complete
on disk, so a kill at any moment leaves one to resume from.

Which checkpoint is best, and when to stop early, are decided from Trainer's saved state alone, so a resumed run decides
as an uninterrupted one would.
"""

import json
import logging
import math
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from prmtrain.encoding.pieces import tokenizer_digest
from prmtrain.errors import InputError
from prmtrain.model.source import ModelSource
from prmtrain.runtime import checksums, ranks
from prmtrain.runtime.checksums import MANIFEST_FILE
from prmtrain.runtime.digests import digest
from prmtrain.training import distributed
from prmtrain.training.arguments import RunArguments

logger = logging.getLogger(__name__)

FILLED, LAYOUT = "filled_packs", "layout"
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
# A manifest of format version 1 lists no files. DeepSpeed keeps the optimiser in `global_step*`.
_NEEDED = {
    "the weights": ("*.safetensors",),
    "the optimiser's state": ("optimizer*", "global_step*"),
    "the random state": ("rng_state*",),
    "trainer_state.json": ("trainer_state.json",),
}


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


def write_manifest(folder: Path, contents: Mapping[str, Any], resumable: bool = True) -> None:
    """Mark a checkpoint as complete, and store `contents` with it."""
    checksums.write_manifest(folder / (MANIFEST_FILE if resumable else checksums.MODEL_MANIFEST_FILE), contents)


def newest_complete(run: Path, *, saves: bool = True) -> Checkpoint | None:
    """Return the latest checkpoint that can be resumed, and name each later one. Every rank must call it.

    The files are read by each rank that `saves` checkpoints: the first or, with `save_on_each_node`, one on each node.
    """
    for step in reversed(ranks.on_main(lambda: _steps(run))):
        folder = path_of(run, step)
        if (fault := _agreed_fault(folder, resuming=True, saves=saves)) is not None:
            logger.warning("Passing over %s: %s.", folder, fault)
            continue
        manifest = ranks.on_main(partial(checksums.read_manifest, folder / MANIFEST_FILE))
        assert manifest is not None
        if "checksums" not in manifest:
            logger.info("%s is from before checksums, so damage inside its weights would go unnoticed.", folder)
        return Checkpoint(step, folder, manifest)
    return None


def best_undamaged(args: RunArguments, state: TrainerState) -> int:
    """Return the best evaluated step whose checkpoint is undamaged, or else the last step. Every rank must call it."""
    run, merits = Path(str(args.output_dir)), _merits(args, state)
    stored = ranks.on_main(lambda: _steps(run))
    for step in sorted(merits, key=lambda step: (step != state.best_global_step, -merits[step])):
        if step == state.global_step:  # these weights are in memory
            break
        if step in stored:
            if (fault := _agreed_fault(path_of(run, step), resuming=False, saves=args.should_save)) is None:
                return step
            logger.warning("Passing over %s as the best model: %s.", path_of(run, step), fault)
    return state.global_step


def _agreed_fault(folder: Path, *, resuming: bool, saves: bool) -> str | None:
    """Return why any rank that saves cannot use its copy of a checkpoint, on every rank."""
    fault = refusal = None
    try:
        fault = _fault(folder, resuming) if saves else None
    except InputError as error:
        refusal = str(error)
    if refusal := ranks.first_fault(refusal):
        raise InputError(refusal)
    return ranks.first_fault(fault and fault + f", on the disk of process {ranks.index()}" * (ranks.index() > 0))


def _fault(folder: Path, resuming: bool) -> str | None:
    if (path := checksums.manifest_path(folder)) is None:  # before format version 3, the model alone had none
        return f"it is incomplete, with no {MANIFEST_FILE}" if resuming else None
    if resuming and path.name != MANIFEST_FILE:
        return "it holds only the model, by train.save_only_model"
    if (manifest := checksums.read_manifest(path)) is None:
        return f"its {path.name} is damaged"
    for part, patterns in ({} if "files" in manifest else _NEEDED).items():
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            return f"it lacks {part}"
    return checksums.damage(folder, manifest)


def fills_packs(run: Path) -> bool:
    """Return whether the run's packs are filled evenly. Under format version 1 they were not, and it stays so."""
    return bool(_recorded(run, FILLED, new_run=True))


def began_without_trees(run: Path) -> bool:
    """Return whether the run has checkpoints that do not name the tree layout. Format version 2 names no layout."""
    return bool(_recorded(run, LAYOUT, new_run="tree") != "tree")


def _recorded(run: Path, key: str, *, new_run: Any) -> Any:
    """Return a value that all of a run's manifests share, None if they lack it, or `new_run` if there are none."""
    for step in complete_steps(run):
        with suppress(OSError, ValueError, AttributeError):  # `newest_complete` reports damage
            return json.loads((path_of(run, step) / MANIFEST_FILE).read_bytes()).get(key)
    return new_run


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
        # Before format version 3, the model alone had no manifest, and Trainer's state was the last file.
        if not (folder / MANIFEST_FILE).exists() and not (folder / "trainer_state.json").exists():
            remove(folder)


def steps_after(run: Path, step: int) -> set[int]:
    return {later for later in _steps(run) if later > step}


def remove_old(run: Path, limit: int | None, *, newest: int, best: int | None, unusable: Collection[int] = ()) -> None:
    """Keep `limit` checkpoints, among them always the newest and the best. An `unusable` one takes no place."""
    if not limit or limit < 0:
        return
    steps = [step for step in _steps(run) if step <= newest and step not in unusable]
    surplus = [step for step in steps if step not in (newest, best)][: max(len(steps) - limit, 0)]
    for step in [*(step for step in unusable if step < newest), *surplus]:
        remove(path_of(run, step))


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return the names whose values differ. An earlier release may have stored fewer names."""
    return [name for name, value in new.items() if name in old and old[name] != value]


def _steps(run: Path) -> list[int]:
    names = (folder.name.removeprefix("checkpoint-") for folder in run.glob("checkpoint-*/"))
    return sorted(int(name) for name in names if name.isdecimal())


def out_of_patience(args: RunArguments, state: TrainerState) -> bool:
    """Return whether the last `early_stopping_patience` evaluations have all failed to improve the metric."""
    if args.early_stopping_patience is None:
        return False
    best, waited = -math.inf, 0
    for value in _merits(args, state).values():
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
        *earlier, latest = _merits(args, state).values()
        stop = out_of_patience(args, state)
        if stop and not control.should_training_stop:
            logger.info("Stopping early at step %d: no better %s.", state.global_step, args.metric_for_best_model)
        control.should_training_stop |= stop
        control.should_save |= args.save_strategy != "no" and (stop or latest > max(earlier, default=-math.inf))


def _merits(args: RunArguments, state: TrainerState) -> dict[int, float]:
    """Return the metric by step, for each evaluation after training began, with its sign such that higher is better."""
    name, sign = f"eval_{args.metric_for_best_model}", 1 if args.greater_is_better else -1
    return {int(log["step"]): sign * log[name] for log in state.log_history if name in log and log["step"]}
