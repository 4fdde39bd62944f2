"""A run's folder: whether training may write there, and where a run starts or resumes.

`recipe.yaml` is written first, and marks the folder as a run. `metrics.json` is written last, and marks the run as
finished.
"""

import json
import logging
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar

from prmtrain.config.load import METRICS_FILE, RECIPE_FILE, read_yaml, write_yaml
from prmtrain.config.section import Section, flatten, validate
from prmtrain.data.rejects import IN_FOLDER, Rejects
from prmtrain.errors import InputError
from prmtrain.training import checkpoints
from prmtrain.training.checkpoints import Checkpoint, Fingerprint

logger = logging.getLogger(__name__)

SectionT = TypeVar("SectionT", bound=Section)

METRICS_FORMAT_VERSION = 1
_RECIPE_HEADING = "# The resolved recipe of this run, written by prmtrain.\n"
_ADVICE = "Set train.output_dir to a new folder"
_NOT_THE_EXPERIMENT = ("train.output_dir", "train.resume", "train.push_to_hub", "train.hub_", "data.cache")


@dataclass(frozen=True)
class Start:
    """Where a run starts: from a checkpoint, from the beginning if there is none, or not at all if it is finished."""

    checkpoint: Checkpoint | None = None
    finished: dict[str, Any] | None = None  # the metrics, if nothing is left to do


def first_unused(name: str) -> str:
    """Return `name`, or the first of `name-2`, `name-3` and so on that does not exist."""
    numbered = (f"{name}-{number}" for number in count(2))
    return next(each for each in chain([name], numbered) if not Path(each).exists())


def check_free(folder: Path, *, resume: bool) -> None:
    """Refuse a folder in which training would overwrite anything other than the run that it resumes."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. {_ADVICE}.")
    if (folder / METRICS_FILE).exists() and not (resume and _is_run(folder)):
        raise _finished(folder)
    taken = [name for name in (RECIPE_FILE, "config.json", "adapter_config.json") if (folder / name).exists()]
    if taken and not _is_run(folder):
        raise InputError(f"{folder} holds a {taken[0]} that training would overwrite. {_ADVICE}.")
    if not resume and checkpoints.complete_steps(folder):
        raise InputError(f"{folder} holds checkpoints of an unfinished run. {_ADVICE}, or set train.resume=true.")


def begun_recipe(folder: Path, kind: type[SectionT]) -> SectionT | None:
    """Return the recipe that the folder's run began with, or None if it has no checkpoint and has not finished."""
    if not _is_run(folder) or not (checkpoints.complete_steps(folder) or (folder / METRICS_FILE).exists()):
        return None
    return _stored_recipe(folder, kind)


def begin(folder: Path, recipe: Section, fingerprint: Fingerprint, planned_steps: int, rejects: Rejects) -> Start:
    """Return where the run starts. Unless it is already finished, prepare the folder for it.

    That removes incomplete checkpoints, temporary files and old metrics, and saves the recipe and the rejected rows. A
    checkpoint that does not match `fingerprint` is an error.
    """
    if (checkpoint := checkpoints.newest_complete(folder)) is not None:
        fingerprint.check(checkpoint)
    changed = _changed_keys(folder, recipe) if _is_run(folder) else []
    if (folder / METRICS_FILE).exists():
        metrics = _read_metrics(folder / METRICS_FILE)
        if checkpoint is None and changed:
            raise _finished(folder)
        if checkpoint is None or planned_steps <= metrics.get("planned_steps", metrics["steps"]):
            logger.warning("%s is already finished%s.", folder, _despite(changed))
            return Start(finished=metrics)
    if checkpoint is not None:
        note = f", with {' and '.join(changed)} changed" if changed else ""
        logger.info("Resuming from %s%s.", checkpoint.folder, note)
    if _is_run(folder):
        checkpoints.remove_cut_off(folder)
        for draft in folder.glob(".*.[0-9]*.tmp"):
            draft.unlink()
    (folder / METRICS_FILE).unlink(missing_ok=True)
    write_yaml(folder / RECIPE_FILE, recipe.model_dump(mode="json"), _RECIPE_HEADING)
    rejects.save(folder / IN_FOLDER)
    return Start(checkpoint)


def _is_run(folder: Path) -> bool:
    recipe = folder / RECIPE_FILE
    return recipe.is_file() and recipe.read_bytes().startswith(_RECIPE_HEADING.encode())


def _finished(folder: Path) -> InputError:
    return InputError(f"{folder} holds a finished run, which will not be overwritten. {_ADVICE}, or remove it.")


def _despite(changed: list[str]) -> str:
    return f"; the change to {' and '.join(changed)} has no effect" if changed else ""


def _stored_recipe(folder: Path, kind: type[SectionT]) -> SectionT:
    """Return the folder's recipe, with defaults for any keys that the release which wrote it did not have."""
    return validate(kind, read_yaml(folder / RECIPE_FILE), str(folder / RECIPE_FILE))


def _changed_keys(folder: Path, recipe: Section) -> list[str]:
    """Return the keys in which a recipe differs from the folder's, apart from those that cannot affect the result."""
    stored = _stored_recipe(folder, type(recipe))
    old, new = ({"train.warmup_steps": 0} | flatten(each.model_dump(mode="json")) for each in (stored, recipe))
    return sorted(
        key for key in {*old, *new} if old.get(key) != new.get(key) and not key.startswith(_NOT_THE_EXPERIMENT)
    )


def _read_metrics(path: Path) -> dict[str, Any]:
    try:
        metrics: dict[str, Any] = json.loads(path.read_bytes())
        int(metrics["steps"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Remove it, and the run finishes again.") from None
    return metrics
