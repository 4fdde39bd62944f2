"""Train and use process reward models. The names in `__all__` are the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prmtrain.data.formats.base import Format as Format
    from prmtrain.data.read import read_traces as read_traces
    from prmtrain.errors import InputError as InputError
    from prmtrain.evaluation.run import evaluate as evaluate
    from prmtrain.labelling.base import Labeller as Labeller
    from prmtrain.model.heads.base import Head as Head
    from prmtrain.objectives.base import Objective as Objective
    from prmtrain.scoring.prm import PRM as PRM
    from prmtrain.training.train import train as train
    from prmtrain.types import ScoredTrace as ScoredTrace
    from prmtrain.types import Trace as Trace

__version__ = "0.1.0"

# Imported on first use, so that `prmtrain --help` does not wait for torch.
_MODULES = {
    "PRM": "scoring.prm",
    "Format": "data.formats.base",
    "Head": "model.heads.base",
    "InputError": "errors",
    "Labeller": "labelling.base",
    "Objective": "objectives.base",
    "ScoredTrace": "types",
    "Trace": "types",
    "evaluate": "evaluation.run",
    "read_traces": "data.read",
    "train": "training.train",
}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'prmtrain' has no attribute {name!r}")
    return getattr(import_module(f"prmtrain.{_MODULES[name]}"), name)
