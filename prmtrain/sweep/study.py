"""`sweep.json`: the complete state of a sweep, rewritten atomically at every change.

It is our own format and not one of Optuna's databases, whose schema changes between releases.
"""

import json
import logging
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from prmtrain.config.load import METRICS_FILE
from prmtrain.config.section import flatten
from prmtrain.errors import InputError
from prmtrain.runtime.files import write_json

logger = logging.getLogger(__name__)

STUDY_FILE = "sweep.json"
STUDY_FORMAT_VERSION = 1


@dataclass
class Trial:
    """One training run of a sweep. Its fields are stored under these names."""

    number: int
    parameters: dict[str, Any]  # by recipe key
    draws: dict[str, float]  # the parameters as the sampler sees them: an index in a list, or a number from 0 to 1
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    value: float | None = None
    history: list[float] = field(default_factory=list)  # the metric at each measurement during training
    error: str | None = None
    killed: bool = False  # it failed by a signal from outside, so it is run again when the sweep continues

    @property
    def name(self) -> str:
        return f"trial-{self.number}"


@dataclass
class Study:
    """A sweep's trials, and the `definition` that they share: the search, the base recipe and the seed."""

    folder: Path
    definition: dict[str, Any]
    trials: list[Trial]

    @classmethod
    def open(cls, folder: Path, definition: dict[str, Any]) -> Self:
        """Return the study in the folder, which must have the same definition, or a new one if the folder is empty."""
        path, definition = folder / STUDY_FILE, json.loads(json.dumps(definition))
        if not path.exists():
            if taken := [other.name for other in folder.iterdir() if not other.name.startswith(".")]:
                raise InputError(f"{folder} holds {taken[0]} and no sweep. Give an empty or a new --output-dir.")
            return cls(folder, definition, [])
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] > STUDY_FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer prmtrain. Upgrade prmtrain.")
            old, trials = _keys(stored["definition"]), [Trial(**trial) for trial in stored["trials"]]
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged.") from None
        new = _keys(definition)
        if changed := sorted(key for key in {*old, *new} if old.get(key) != new.get(key)):
            if all(trial.state == "failed" for trial in trials):  # nothing to lose, so this is the cause being mended
                for trial in trials:
                    shutil.rmtree(folder / trial.name, ignore_errors=True)
                return cls(folder, definition, [])
            raise InputError(f"{folder} holds another sweep: {' and '.join(changed)} changed. Give a new --output-dir.")
        finished = [path for trial in trials for path in (folder / trial.name).glob(METRICS_FILE)]
        if earlier := sum(b'"prior_loss"' not in path.read_bytes() for path in finished):
            logger.warning(
                "%d of the finished trials ran with an earlier release's fixed defaults and a random head. New trials "
                "get today's, so start a new sweep for a fair ranking.",
                earlier,
            )
        return cls(folder, definition, trials)

    def save(self) -> None:
        contents = {"definition": self.definition, "trials": [asdict(trial) for trial in self.trials]}
        write_json(self.folder / STUDY_FILE, {"format_version": STUDY_FORMAT_VERSION, **contents})


def _keys(definition: dict[str, Any]) -> dict[str, Any]:
    """Return a definition's settings under the names by which the user knows them."""
    return flatten(definition["search"]) | flatten(definition["recipe"]) | {"--seed": definition["seed"]}
